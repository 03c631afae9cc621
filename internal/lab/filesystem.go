package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// Filesystem is the CephFS filesystem of a lab with Options.CephFS.
const Filesystem = "shared"

const (
	filesystem = cephdeploy.Filesystem(Filesystem)
	mdsPrefix  = "mds-"
	mdsPoll    = 200 * time.Millisecond
)

// MDSName names a metadata server, counting from 0: mds-a, mds-b…
func MDSName(n int) string { return mdsPrefix + string(rune('a'+n)) }

// MDSNames lists the metadata servers. One is active, and the others stand by.
func (l *Lab) MDSNames() []string { return names(0, l.Options.MDS, MDSName) }

func mdsID(name string) string { return strings.TrimPrefix(name, mdsPrefix) }

// addFilesystemCaps adds the least that a driver needs to use the filesystem. Only controllers command its daemons.
func addFilesystemCaps(caps cephdeploy.Caps, controller bool) {
	caps["mon"] += ", allow r"
	caps["osd"] += ", allow rw pool=" + filesystem.MetadataPool() + " namespace=csi"
	if controller {
		caps["mds"], caps["mgr"] = "allow *", "allow rw"
	} else {
		caps["mds"] = "allow rw"
		caps["osd"] += ", allow rw tag cephfs data=" + Filesystem
	}
}

func (l *Lab) createFilesystem(ctx context.Context) error {
	var steps errgroup.Group
	for _, name := range l.MDSNames() {
		steps.Go(func() error { return l.startMDS(ctx, name, nil) })
	}
	steps.Go(func() error { return l.ceph().CreateFilesystem(ctx, filesystem) })
	if err := steps.Wait(); err != nil {
		return err
	}
	_, err := l.ActiveMDS(ctx)
	return err
}

// ActiveMDS waits until a running metadata server is active, and returns its name.
func (l *Lab) ActiveMDS(ctx context.Context) (name string, _ error) {
	serves := func(server cephdeploy.MDS) bool {
		name = mdsPrefix + server.ID
		return server.Active() && l.running(name)
	}
	err := poll(ctx, "an active MDS", func() (bool, error) {
		servers, err := l.ceph().MetadataServers(ctx)
		if slices.ContainsFunc(servers, serves) {
			return true, nil
		}
		time.Sleep(mdsPoll)
		return false, err
	})
	return name, err
}

// ReviveMDS restarts a server that has exited. One that the monitors have replaced starts itself again, and can crash
// then. The lab has nothing that would restart it, as systemd or a kubelet does.
func (l *Lab) ReviveMDS(ctx context.Context, name string) error {
	if l.daemon(name).Alive() {
		return nil
	}
	return l.Fault(ctx, Restart, name)
}

// restartMDS returns once the monitors know the new process, as a standby or in any other state.
func (l *Lab) restartMDS(ctx context.Context, name string) error {
	if !l.quorumPossible() {
		return errors.New("an MDS cannot start without a quorum of monitors: thaw, heal or restart them first")
	}
	before, err := l.ceph().MetadataServers(ctx)
	if err != nil {
		return err
	}
	return l.startMDS(ctx, name, before)
}

// startMDS waits until the monitors know a server of that name which is not among those before.
// Ceph 16's can crash as it starts on a busy machine, so it gets several tries.
func (l *Lab) startMDS(ctx context.Context, name string, before []cephdeploy.MDS) error {
	const tries = 3
	isNew := func(server cephdeploy.MDS) bool {
		isOld := slices.ContainsFunc(before, func(old cephdeploy.MDS) bool { return old.GID == server.GID })
		return server.ID == mdsID(name) && !isOld
	}
	for range tries {
		if err := l.replaceCephDaemon(ctx, name); err != nil {
			return err
		}
		err := poll(ctx, name, func() (bool, error) {
			time.Sleep(mdsPoll)
			servers, err := l.ceph().MetadataServers(ctx)
			return slices.ContainsFunc(servers, isNew) || !l.daemon(name).Alive(), err
		})
		if err != nil || l.daemon(name).Alive() {
			return l.withLog(name, err)
		}
	}
	return l.withLog(name, fmt.Errorf("%s exited", name))
}

// awaitVolumesModule waits for the part of the manager that makes subvolumes.
func (l *Lab) awaitVolumesModule(ctx context.Context) error {
	if !l.Options.CephFS {
		return nil
	}
	return l.withLog(Manager, poll(ctx, "the manager's volumes module", func() (bool, error) {
		return l.ceph().ServesVolumes(ctx), nil
	}))
}
