package lab

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

const osdSize = 100 << 30

// cephSettings ends in the section of client.admin.
//
//go:embed ceph.conf
var cephSettings string

// Monitors returns the monitor addresses as the cluster file has them.
func (l *Lab) Monitors() []string { return l.ceph().MonitorAddresses() }

// ceph returns the cluster as CephHost sees it.
func (l *Lab) ceph() cephdeploy.Host {
	cluster := cephdeploy.Cluster{
		FSID: l.FSID, Msgr2Only: l.Options.Msgr2Only, Replicas: l.Options.Replicas, OneHost: true,
		AllowAES: l.Options.AESKeys,
		Conf:     inside("ceph.conf"), Keyring: inside("ceph", "keyring"), Dir: inside("ceph"),
	}
	for _, name := range l.MonitorNames() {
		monitor := cephdeploy.Monitor{ID: monitorID(name), Address: l.Address(l.cephHostOf(name))}
		cluster.Monitors = append(cluster.Monitors, monitor)
	}
	return cephdeploy.Host{Cluster: cluster, Address: l.Address(CephHost), Run: l.runOnCephHost}
}

func (l *Lab) runOnCephHost(ctx context.Context, argv ...string) (string, error) {
	cmd := l.commandOn(ctx, CephHost, argv...)
	cmd.Dir = l.path()
	return output(cmd, argv)
}

// configureCeph writes every key and configuration file.
func (l *Lab) configureCeph(ctx context.Context) error {
	adminKey, err := l.createKeys(ctx)
	if err != nil {
		return err
	}
	conf, err := l.ceph().Config()
	if err != nil {
		return err
	}
	monitors, err := json.Marshal(l.Monitors())
	if err != nil {
		return err
	}
	clusters := fmt.Appendf(nil, "[{\"clusterID\": %q, \"monitors\": %s}]\n", ClusterID, monitors)
	return errors.Join(
		os.WriteFile(l.path("ceph.conf"), fmt.Appendf(nil, "%s%skey = %s\n", conf, cephSettings, adminKey), 0o600),
		os.WriteFile(l.ClusterFile(), clusters, 0o644),
		os.Chmod(l.ClusterFile(), 0o644))
}

// startCeph returns once the pools take writes.
func (l *Lab) startCeph(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go l.watchCeph(ctx, cancel)

	steps, stepCtx := errgroup.WithContext(ctx)
	quorum := make(chan struct{})
	steps.Go(func() error {
		if err := l.createMonitors(stepCtx); err != nil {
			return err
		}
		close(quorum)
		return l.createPools(stepCtx)
	})
	for id := range l.Options.OSDs {
		steps.Go(func() error { return l.createOSD(stepCtx, id, quorum) })
	}
	err := steps.Wait()
	if ctx.Err() != nil {
		return fmt.Errorf("starting Ceph: %w", context.Cause(ctx))
	}
	return err
}

// createOSD makes an OSD's store while the monitors start, and starts it once they have a quorum.
func (l *Lab) createOSD(ctx context.Context, id int, quorum <-chan struct{}) error {
	osd, err := l.ceph().CreateOSD(ctx, id, osdSize)
	if err != nil {
		return err
	}
	select {
	case <-quorum:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := l.ceph().RegisterOSD(ctx, osd); err != nil {
		return err
	}
	return l.startCephDaemon(ctx, OSDName(id))
}

// createPools starts the manager and makes the pools.
func (l *Lab) createPools(ctx context.Context) error {
	if err := l.awaitOSDsIfSeveral(ctx); err != nil {
		return err
	}
	if err := l.startCephDaemon(ctx, Manager); err != nil {
		return err
	}
	inits, initCtx := errgroup.WithContext(ctx)
	// In order, so that the pools have the same ids in every lab.
	for _, pool := range Pools() {
		if err := l.ceph().CreatePool(ctx, pool); err != nil {
			return err
		}
		inits.Go(func() error { return l.ceph().InitRBDPool(initCtx, pool) })
	}
	if l.Options.CephFS {
		inits.Go(func() error { return l.createFilesystem(initCtx) })
	}
	return inits.Wait()
}

// awaitOSDsIfSeveral keeps placement groups from moving as OSDs come up. With one
// replica, Ceph 16 can leave one that has moved without a read lease for ever.
func (l *Lab) awaitOSDsIfSeveral(ctx context.Context) error {
	if l.Options.OSDs == 1 {
		return nil
	}
	return poll(ctx, "the OSDs", func() (bool, error) {
		serving, err := l.ceph().ServingOSDs(ctx)
		return serving == l.Options.OSDs, err
	})
}

// watchCeph reports a daemon that exits, since the commands that wait for it would wait for ever.
// An MDS is left to startMDS.
func (l *Lab) watchCeph(ctx context.Context, fail func(error)) {
	for ctx.Err() == nil {
		for _, name := range l.cephDaemons() {
			if p := l.daemon(name); p.Started != 0 && !p.Alive() && !slices.Contains(l.MDSNames(), name) {
				fail(l.withLog(name, fmt.Errorf("%s exited", name)))
			}
		}
		time.Sleep(200 * time.Millisecond)
	}
}

func (l *Lab) cephDaemons() []string {
	return slices.Concat(l.MonitorNames(), l.OSDNames(), l.MDSNames(), []string{Manager})
}

func (l *Lab) startCephDaemon(ctx context.Context, name string) error {
	argv := l.ceph().ManagerCommand(cephdeploy.ManagerID)
	if l.isMonitor(name) {
		argv = l.ceph().MonitorCommand(monitorID(name))
	} else if id := slices.Index(l.OSDNames(), name); id >= 0 {
		argv = l.ceph().OSDCommand(l.ceph().OSD(id))
	} else if slices.Contains(l.MDSNames(), name) {
		argv = l.ceph().MDSCommand(mdsID(name))
	}
	return l.startDaemon(ctx, l.cephHostOf(name), name, argv...)
}

// awaitHealthy waits until the manager has seen every placement group active, which takes every daemon.
func (l *Lab) awaitHealthy(ctx context.Context) error {
	return poll(ctx, "Ceph's manager and OSDs", func() (bool, error) {
		active, err := l.ceph().Active(ctx, l.Options.OSDs)
		if !active {
			time.Sleep(300 * time.Millisecond)
		}
		return active, err
	})
}

// running reports whether a Ceph daemon is alive, and neither frozen nor cut off.
func (l *Lab) running(name string) bool {
	return l.daemon(name).Alive() && !l.marked(name, Freeze) && !l.marked(name, Cut)
}

func (l *Lab) countRunning(names []string) (count int) {
	for _, name := range names {
		if l.running(name) {
			count++
		}
	}
	return count
}

// cephCanServe reports whether enough daemons run for a quorum, and for every placement group's min_size.
func (l *Lab) cephCanServe() bool {
	return l.quorumPossible() && l.Options.OSDs-l.countRunning(l.OSDNames()) <= l.Options.Replicas/2
}
