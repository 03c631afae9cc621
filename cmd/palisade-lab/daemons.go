package main

import (
	"errors"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
)

// The lab starts these itself.

func agentCommand() *cobra.Command {
	var address string
	var forwards []string
	cmd := &cobra.Command{
		Use:    "agent",
		Short:  "Serve file I/O and commands on a node, and carry sockets into and out of a guest",
		Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if address == "" && len(forwards) == 0 {
				return errors.New("agent needs --listen or --forward")
			}
			failed := make(chan error)
			for _, forward := range forwards {
				from, to, _ := strings.Cut(forward, "=")
				listener, err := agent.Listen(cmd.Context(), from)
				if err != nil {
					return err
				}
				go func() { failed <- agent.Forward(cmd.Context(), listener, to) }()
			}
			if address != "" {
				listener, err := agent.Listen(cmd.Context(), address)
				if err != nil {
					return err
				}
				go func() { failed <- agent.Serve(listener) }()
			}
			return <-failed
		},
	}
	cmd.Flags().StringVar(&address, "listen", "", "unix:PATH or tcp:HOST:PORT")
	cmd.Flags().StringArrayVar(&forwards, "forward", nil, "FROM=TO, each like --listen")
	return cmd
}

func watchdogCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:    "watchdog",
		Short:  "Take a lab down when standard input closes",
		Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := io.ReadAll(os.Stdin); err != nil {
				return err
			}
			return lab.Down(cmd.Context(), dir)
		},
	}
	dirFlag(cmd, &dir)
	return cmd
}
