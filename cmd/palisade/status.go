package main

import (
	"context"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/volume"
)

const watchInterval = 2 * time.Second

type statusFlags struct {
	operatorFlags
	filter admin.StatusFilter
	watch  bool
}

func statusCommand() *cobra.Command {
	var f statusFlags
	cmd := &cobra.Command{
		Use:   "status",
		Short: "List the volumes with their holders, the pools with their room, and the nodes",
		Long: `List the volumes with their holders, the pools with their room, and the nodes.
It shows the volumes of every namespace, unless --namespace is given.`,
		Example: `  palisade status
  palisade status -n shop --unhealthy
  palisade status --node node-1 --watch`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.filter.Node, "node", "", "only this node, and the volumes that it holds")
	flags.BoolVar(&f.filter.Unhealthy, "unhealthy", false, "only volumes that have a condition, and silent nodes")
	flags.BoolVarP(&f.watch, "watch", "w", false, "print the status again whenever it changes")
	f.register(cmd)
	return cmd
}

func (f *statusFlags) run(cmd *cobra.Command) error {
	if cmd.Flags().Changed("node") && f.filter.Node == "" {
		return volume.ErrInvalid.Errorf("--node is empty")
	}
	f.filter.Namespace = f.namespace
	a, err := f.connect(cmd)
	if err != nil {
		return err
	}
	status, err := f.look(cmd.Context(), *a)
	if err == nil {
		a.Measure(cmd.Context(), status)
		err = f.print(cmd, a, status)
	}
	if err != nil || !f.watch {
		return err
	}
	return f.follow(cmd, a, status.Gist())
}

// look takes a copy of the Admin, which gives up on Kubernetes for good after one failure.
func (f *statusFlags) look(ctx context.Context, a admin.Admin) (*admin.Status, error) {
	status, err := a.Status(ctx)
	if err != nil {
		return nil, err
	}
	return status, status.Narrow(f.filter)
}

// follow prints each change until it is interrupted. It outlasts an outage, as that is when people watch.
func (f *statusFlags) follow(cmd *cobra.Command, a *admin.Admin, shown string) error {
	ctx := cmd.Context()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchInterval):
		}
		status, err := f.look(ctx, *a)
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil:
			a.Warn(err.Error())
			shown = ""
			continue
		case status.Gist() == shown:
			continue
		}
		shown = status.Gist()
		a.Measure(ctx, status)
		if f.output != "json" {
			_, _ = io.WriteString(cmd.OutOrStdout(), "\n--- "+time.Now().UTC().Format(time.RFC3339)+"\n")
		}
		if err := f.print(cmd, a, status); err != nil {
			return err
		}
	}
}
