package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/internal/lab/demo"
)

func upCommand() *cobra.Command {
	var o lab.Options
	cmd := &cobra.Command{
		Use:   "up --dir DIR",
		Short: "Start Ceph, controllers and nodes, and return when all is ready",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.Flags().Changed("osds") {
				o.OSDs = o.Replicas
			}
			if slices.Contains([]int{o.Nodes, o.Controllers, o.Monitors, o.Replicas, o.OSDs}, 0) {
				return errors.New("--nodes, --controllers, --monitors, --replicas and --osds must each be at least 1")
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			began := time.Now()
			o.Progress = func(step string) { cmd.PrintErrln(step) }
			l, err := lab.Up(ctx, o)
			if err != nil {
				return err
			}
			fmt.Printf("ready in %.1f s; logs are in %s/logs\n", time.Since(began).Seconds(), l.Dir())
			for _, name := range slices.Concat(l.ControllerNames(), l.NodeNames()) {
				fmt.Printf("  %-13s %-11s %s/%s.sock\n", name, l.Address(name), l.Dir(), name)
			}
			return nil
		},
	}
	dirFlag(cmd, &o.Dir)
	flags := cmd.Flags()
	flags.IntVar(&o.Nodes, "nodes", 3, "number of nodes")
	flags.IntVar(&o.Controllers, "controllers", 1, "number of controllers")
	flags.IntVar(&o.Monitors, "monitors", 1, "number of monitors")
	flags.IntVar(&o.Replicas, "replicas", 1, "copies in each pool")
	flags.IntVar(&o.OSDs, "osds", 0, "number of OSDs (default: one for each replica)")
	flags.BoolVar(&o.CephFS, "cephfs", false, "add an MDS and the CephFS filesystem "+lab.Filesystem)
	flags.IntVar(&o.MDS, "mds", 0, "number of metadata servers, of which one is active; implies --cephfs (default: 1 with it)")
	flags.StringVar(&o.Mounter, "mounter", lab.Fuse, "data path: fuse or krbd")
	flags.BoolVar(&o.Guests, "guests", false, "make nodes QEMU guests (implied by krbd where the host has no rbd module, or with --cephfs)")
	flags.StringSliceVar(&o.Kernels, "kernel", nil,
		"make nodes guests with this Linux: 5.10, 6.1, 6.12 or 7; several go to the nodes in turn")
	flags.BoolVar(&o.IPv6Only, "ipv6-only", false, "bind Ceph to IPv6 alone")
	flags.BoolVar(&o.Msgr2Only, "msgr2-only", false, "bind Ceph to the msgr2 protocol alone")
	flags.BoolVar(&o.AESKeys, "aes-keys", false, "give the drivers aes keys, which Ceph 20 otherwise refuses")
	flags.DurationVar(&o.TakeoverAfter, "takeover-after", 0, "the controllers' --takeover-after (default: theirs)")
	flags.StringArrayVar(&o.DriverArgs, "driver-arg", nil, "an `argument` for every driver process; repeatable")
	flags.StringArrayVar(&o.ControllerArgs, "controller-arg", nil, "an `argument` for the controllers; repeatable")
	flags.StringArrayVar(&o.NodeArgs, "node-arg", nil, "an `argument` for the node plugins; repeatable")
	return cmd
}

func execCommand() *cobra.Command {
	var dir, node string
	cmd := &cobra.Command{
		Use:   "exec --dir DIR -- COMMAND...",
		Short: "Run a command on the lab's network, where ceph, rbd, rados and palisade need no flags",
		RunE: func(cmd *cobra.Command, argv []string) error {
			if len(argv) == 0 {
				return errors.New("exec needs a command, as in: palisade-lab exec --dir DIR -- ceph status")
			}
			l, err := lab.Open(dir)
			if err != nil {
				return err
			}
			if node != "" {
				return runOnNode(cmd.Context(), l, node, argv)
			}
			return runInForeground(l.Command(cmd.Context(), argv...))
		},
	}
	dirFlag(cmd, &dir)
	cmd.Flags().StringVar(&node, "node", "", "run it on this `node` instead, with no input and no Ceph settings")
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func runOnNode(ctx context.Context, l *lab.Lab, node string, argv []string) error {
	if !slices.Contains(l.NodeNames(), node) {
		return fmt.Errorf("unknown node %q: this lab has %s", node, strings.Join(l.NodeNames(), ", "))
	}
	stdout, err := l.Node(node).Run(ctx, argv...)
	fmt.Print(stdout)
	if exit := new(agent.ExitError); errors.As(err, &exit) {
		fmt.Fprint(os.Stderr, exit.Stderr)
		return exitStatus(exit.Code)
	}
	return err
}

// runInForeground passes signals on to the child, and its exit status back.
func runInForeground(child *exec.Cmd) error {
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	if err := child.Start(); err != nil {
		return err
	}
	go func() {
		for sig := range signals {
			_ = child.Process.Signal(sig)
		}
	}()
	err := child.Wait()
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			return exitStatus(128 + int(status.Signal()))
		}
		return exitStatus(exit.ExitCode())
	}
	return err
}

func faultCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:   "fault --dir DIR KIND TARGET",
		Short: "Break or mend a node, a controller or a Ceph daemon",
		Long: `Break or mend a TARGET: node-N, controller, controller-N, mon, mon-b, mon-c… or osd-N. KIND is one of:

  freeze, thaw   stop and resume the plugin and its mappings, or the daemon
  cut, heal      silently drop the packets of a node, a controller or one of several monitors, and pass them again
  kill           power loss: processes, mounts, devices and unsent packets all go
  restart        SIGKILL to the plugin or daemon alone, or boot after a kill; returns when it serves`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 2 {
				return errors.New("fault needs a kind and a target, as in: palisade-lab fault --dir DIR cut node-1")
			}
			l, err := lab.Open(dir)
			if err != nil {
				return err
			}
			return l.Fault(cmd.Context(), lab.FaultKind(args[0]), args[1])
		},
	}
	dirFlag(cmd, &dir)
	return cmd
}

func downCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:   "down --dir DIR",
		Short: "Remove the lab's processes, mounts, devices, namespaces and data; its logs stay",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible(cmd)
			defer stop()
			return lab.Down(ctx, dir)
		},
	}
	dirFlag(cmd, &dir)
	return cmd
}

func demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Show a hung node being fenced, on a lab of its own that it then removes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible(cmd)
			defer stop()
			err := demo.Run(ctx, os.Stdout)
			if errors.Is(err, context.Canceled) && ctx.Err() != nil {
				return exitStatus(128 + int(syscall.SIGINT))
			}
			return err
		},
	}
}
