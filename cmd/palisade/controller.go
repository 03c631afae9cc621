package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/palisade-csi/palisade/controller"
	"github.com/palisade-csi/palisade/driver"
	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/kube/failover"
	"github.com/palisade-csi/palisade/internal/metrics"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
)

var errSteppedDown = errors.New("this controller cannot reach Ceph and another can: " +
	"exiting, so that the other's sidecars take the lead")

type controllerFlags struct {
	serverFlags
	takeoverAfter time.Duration
	failover      bool
	failoverAfter time.Duration
	pod           string
	filesystem    string
	limits        rbdbackend.Limits
}

func controllerCommand() *cobra.Command {
	var f controllerFlags
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Run the CSI controller service",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	f.register(flags)
	flags.DurationVar(&f.takeoverAfter, "takeover-after", 30*time.Second,
		"how long a holder may be silent, or have no client, before another node can take its volume")
	flags.BoolVar(&f.failover, "failover", true, "with --kubernetes, move pods off failed nodes")
	flags.DurationVar(&f.failoverAfter, "failover-after", failover.DefaultSilence,
		"the shortest silence of a node that can count as its failure")
	flags.StringVar(&f.pod, "pod", "",
		"with --kubernetes, this pod as NAMESPACE/NAME: it exits if it loses Ceph while another replica is ready")
	flags.StringVar(&f.filesystem, "shared-filesystem", "",
		"CephFS filesystem that serves the ReadWriteMany filesystem claims of block classes")
	flags.IntVar(&f.limits.MaxSnapshots, "max-snapshots", 450, "most snapshots of one volume")
	flags.IntVar(&f.limits.MaxCloneDepth, "max-clone-depth", 8, "number of ancestors at which a clone is flattened")
	return cmd
}

func (f *controllerFlags) check() error {
	switch {
	case f.takeoverAfter <= heartbeat.Interval:
		return fmt.Errorf("--takeover-after is %s: allowed is more than the heartbeat's interval, %s",
			f.takeoverAfter, heartbeat.Interval)
	case f.failoverAfter < failover.ShortestSilence:
		return fmt.Errorf("--failover-after is %s: allowed is %s, two heartbeats, or more",
			f.failoverAfter, failover.ShortestSilence)
	case f.filesystem != "" && !volume.IsWord(f.filesystem):
		return volume.CheckWord("--shared-filesystem", f.filesystem)
	case f.limits.MaxSnapshots < 1 || f.limits.MaxSnapshots >= rbdbackend.KernelMaxSnapshots:
		return fmt.Errorf("--max-snapshots is %d: allowed are 1 to %d",
			f.limits.MaxSnapshots, rbdbackend.KernelMaxSnapshots-1)
	case f.limits.MaxCloneDepth < 1 || f.limits.MaxCloneDepth >= rbdbackend.KernelMaxCloneDepth:
		return fmt.Errorf("--max-clone-depth is %d: allowed are 1 to %d",
			f.limits.MaxCloneDepth, rbdbackend.KernelMaxCloneDepth-1)
	}
	return nil
}

func (f *controllerFlags) run(ctx context.Context) error {
	if err := f.check(); err != nil {
		return err
	}
	client, err := f.start()
	if err != nil {
		return err
	}
	defer client.Close()
	client.NotesRefusals = true
	api, err := f.joinKubernetes(ctx)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	counts := metrics.New(version)
	service := f.newController(ctx, controller.Config{
		DriverName: f.driverName, Ceph: client, TakeoverAfter: f.takeoverAfter, Limits: f.limits,
		SharedFilesystem: f.filesystem, KMSFile: f.kmsFile,
		Observers: []func(fencing.Event){counts.Observe},
	}, api, counts, func() { stop(errSteppedDown) })
	counts.WatchReady("controller", service.Ready)
	counts.WatchHeartbeats(service.HeartbeatAges)
	counts.WatchRoom(service.Room)
	go service.Run(ctx)
	err = driver.Server{
		Name: f.driverName, Version: version, Ready: service.Ready, Controller: service, HTTPAddress: f.httpAddress,
		Interceptors: []grpc.UnaryServerInterceptor{counts.Intercept, f.namePlainly}, Metrics: counts.Handler(),
		Idle: ceph.ReturnMemory,
	}.Serve(ctx, f.endpoint)
	if errors.Is(context.Cause(ctx), errSteppedDown) {
		return errSteppedDown
	}
	return err
}
