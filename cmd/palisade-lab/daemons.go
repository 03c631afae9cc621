package main

import (
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
)

// The lab starts these itself.

func agentCommand() *cobra.Command {
	var address string
	cmd := &cobra.Command{
		Use:    "agent",
		Short:  "Serve file I/O and commands on a node",
		Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			listener, err := agent.Listen(cmd.Context(), address)
			if err != nil {
				return err
			}
			return agent.Serve(listener)
		},
	}
	cmd.Flags().StringVar(&address, "listen", "", "unix:PATH or tcp:HOST:PORT")
	return cmd
}

func watchdogCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:    "watchdog",
		Short:  "Take a lab down if standard input closes with nothing said",
		Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if said, err := io.ReadAll(os.Stdin); err != nil || len(said) > 0 {
				return err
			}
			return lab.Down(cmd.Context(), dir)
		},
	}
	dirFlag(cmd, &dir)
	return cmd
}
