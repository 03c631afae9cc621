// Package controller is the CSI controller service. It keeps no state of its
// own, so any number may run at once, and it needs no privilege or program.
package controller

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/backend"
	cephfsbackend "github.com/palisade-csi/palisade/internal/backend/cephfs"
	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/keys"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/state/lease"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	upkeepInterval = 5 * time.Second
	upkeepTimeout  = 30 * time.Second
	pruneInterval  = 10 * time.Minute
)

// Config is what a controller is built from.
type Config struct {
	DriverName    string
	Ceph          *ceph.Client
	TakeoverAfter time.Duration
	Limits        rbdbackend.Limits
	// SharedFilesystem, if set, serves the ReadWriteMany filesystem claims of block classes.
	SharedFilesystem string
	// KMSFile, which may be empty, has the entries that a class's encryptionKMSID can name.
	KMSFile string
	// Observers hear of each refusal and fence. They must not block.
	Observers []func(fencing.Event)
	// OnWarning, which may be nil, hears of what is amiss in a request that succeeds. It must not block.
	OnWarning func(Warning)
}

// Service is the CSI controller, group controller and snapshot metadata service.
// Its errors have a volume.Kind, which package driver maps to gRPC codes.
type Service struct {
	csi.UnimplementedControllerServer
	csi.UnimplementedGroupControllerServer
	csi.UnimplementedSnapshotMetadataServer
	driverName       string
	sharedFilesystem string
	kmsFile          keys.KMSFile
	ceph             *ceph.Client
	monitor          *heartbeat.Monitor
	fencer           *fencing.Fencer
	leases           *lease.Keeper
	jobs             *jobs.Queue
	backends         backend.Kinds
	groups           *rbdbackend.Groups
	onWarning        func(Warning)
	claims           claimSums
	// sizeChecks has the checks of new volumes run one at a time, so that they leave the sessions to fences.
	sizeChecks sync.Mutex
}

// New returns a controller. Run does its background work.
func New(config Config) *Service {
	monitor := heartbeat.NewMonitor(config.Ceph)
	fencer := &fencing.Fencer{
		TakeoverAfter: config.TakeoverAfter, Heartbeat: monitor.Heartbeat, Reported: monitor.Reported,
		Observers: config.Observers,
	}
	leases := &lease.Keeper{Client: config.Ceph, Fencer: fencer}
	queue := jobs.NewQueue(config.Ceph)
	block := rbdbackend.New(rbdbackend.Config{Fencer: fencer, Leases: leases, Jobs: queue, Limits: config.Limits})
	return &Service{
		driverName: config.DriverName, ceph: config.Ceph, monitor: monitor, fencer: fencer, leases: leases, jobs: queue,
		backends: backend.Kinds{RBD: block, CephFS: cephfsbackend.New(fencer, queue)}, groups: block.Groups,
		sharedFilesystem: config.SharedFilesystem, onWarning: config.OnWarning, kmsFile: keys.KMSFile(config.KMSFile),
	}
}

func (s *Service) deleter() cephcsi.Deleter {
	return cephcsi.Deleter{Fencer: s.fencer, Backends: s.backends}
}

// Run watches heartbeats, keeps fences on the blocklist until they are due, and reclaims space, until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var group sync.WaitGroup
	group.Go(func() { s.monitor.Run(ctx) })
	group.Go(func() { s.jobs.Run(ctx, s.backends.Reconcile) })
	group.Go(func() { s.leases.Sweep(ctx) })
	group.Go(func() { s.keepFences(ctx) })
	group.Go(func() { s.keepTablesBounded(ctx) })
	group.Go(func() { s.pruneFences(ctx) })
	group.Wait()
}

// Ready returns why the controller cannot work just now, or nil.
func (s *Service) Ready() error { return s.monitor.Check() }

// HeartbeatAges returns, by node id, how long ago each node was last heard.
func (s *Service) HeartbeatAges() map[string]time.Duration { return s.monitor.Ages() }

// inOutage reports whether err only repeats what the monitor logs: that Ceph is out of reach, or refuses the login.
// A controller is also not ready just after its start, and an error of another kind must be logged then too.
func (s *Service) inOutage(err error) bool {
	problem := s.Ready()
	return problem != nil && volume.KindOf(err) == volume.KindOf(problem)
}

func (s *Service) keepFences(ctx context.Context) {
	tablesMade := false
	var restorer state.FenceRestorer
	for {
		roundCtx, cancel := context.WithTimeout(ctx, upkeepTimeout)
		if !tablesMade {
			tablesMade = ceph.Do(roundCtx, s.ceph, nil, state.CreateTables) == nil
		}
		err := ceph.Do(roundCtx, s.ceph, nil, restorer.Restore)
		if err != nil && !s.inOutage(err) && ctx.Err() == nil {
			slog.Error("could not check the ledger against the blocklist", "error", err)
		}
		cancel()
		select {
		case <-ctx.Done():
			return
		case <-time.After(upkeepInterval):
		}
	}
}

func (s *Service) keepTablesBounded(ctx context.Context) {
	for {
		pause := pruneInterval
		if err := ceph.Do(ctx, s.ceph, nil, state.Prune); err != nil {
			slog.Debug("could not prune the tables", "error", err)
			pause = upkeepInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// pruneFences has a loop of its own, as it needs every cluster and a key that may remove blocklist entries.
func (s *Service) pruneFences(ctx context.Context) {
	for {
		roundCtx, cancel := context.WithTimeout(ctx, pruneInterval)
		err := ceph.Do(roundCtx, s.ceph, nil, state.PruneFences)
		cancel()
		pause := pruneInterval
		switch {
		case err == nil || ctx.Err() != nil:
		case s.inOutage(err):
			pause = time.Minute
		default:
			slog.Warn("could not prune every fence that is due", "error", err)
		}
		slog.Debug("looked for fences to prune", "error", err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// ControllerGetCapabilities lists what the controller does.
func (s *Service) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, capability := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_READONLY,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH,
	} {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: capability}},
		})
	}
	return response, nil
}
