// Command palisade-lab runs Palisade on a real Ceph on one machine, and breaks it on request.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

// exitStatus ends the program with a status and no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

func main() { os.Exit(run()) }

func run() int {
	root := &cobra.Command{
		Use:   "palisade-lab",
		Short: "Run Palisade on a real Ceph on this machine, and break it",
		Example: `  palisade-lab up    --dir /tmp/lab
  palisade-lab exec  --dir /tmp/lab -- ceph status
  palisade-lab fault --dir /tmp/lab cut node-1
  palisade-lab down  --dir /tmp/lab`,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(upCommand(), execCommand(), faultCommand(), downCommand(), demoCommand(), agentCommand(), watchdogCommand())

	err := root.ExecuteContext(context.Background())
	var status exitStatus
	switch {
	case err == nil:
		return 0
	case errors.As(err, &status):
		return int(status)
	default:
		fmt.Fprintln(os.Stderr, "palisade-lab:", err)
		return 1
	}
}

// interruptible turns the signals that would end the program into a done context, so that it can clean up.
func interruptible(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // a closed pipe on standard output must not end it either
	return signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}

func dirFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "dir", "", "the lab's `folder` (required)")
}
