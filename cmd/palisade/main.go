// Command palisade is a CSI driver for Ceph RBD that enforces one writer for each volume.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/datapath/fuse"
	"github.com/palisade-csi/palisade/internal/release"
)

// version can be replaced by the linker.
var version = release.Version

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// "kubectl palisade" cannot send a signal to the pod, so it interrupts a command by closing its input.
	if os.Getenv("PALISADE_STOP_AT_EOF") != "" {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			stop()
		}()
	}
	root := rootCommand()
	root.SetContext(ctx)
	err := execute(root)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "palisade:", err)
		os.Exit(exitCode(err))
	}
	// With the race detector, any other way out runs C++ destructors while librados's threads still use their objects.
	syscall.Exit(0)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "palisade",
		Short:         "A CSI driver for Ceph RBD that enforces one writer for each volume",
		Long:          "A CSI driver for Ceph RBD that enforces one writer for each volume.\n\n" + exitCodesHelp,
		Version:       version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(controllerCommand(), nodeCommand(), mapperCommand(), preUninstallCommand(), selfTestCommand(),
		versionCommand())
	root.AddGroup(&cobra.Group{ID: operatorGroup, Title: "Commands for operators:"})
	root.AddCommand(statusCommand(), whoCommand(), releaseCommand(), fenceCommand(), fencesCommand(),
		forgetCommand(), undeleteCommand(), adoptCommand(), doctorCommand(), setupCommand(), moveStateCommand())
	return root
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print this program's version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "palisade version", version)
			return err
		},
	}
}

func mapperCommand() *cobra.Command {
	return &cobra.Command{
		Use:    fuse.Command + " DIR",
		Short:  "Serve one volume of the fuse data path; the node plugin starts this",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE:   func(_ *cobra.Command, args []string) error { return fuse.Serve(args[0], os.Stdin, os.Stdout) },
	}
}
