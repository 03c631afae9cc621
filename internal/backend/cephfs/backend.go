// Package cephfs is the backend of shared volumes: subvolumes that Ceph's manager makes, copies and removes.
//
// It needs no lease. Each subvolume and snapshot has a token in its name that is never used again, so a late call
// cannot hit a later one. The record comes before anything in Ceph, so nothing exists that it does not account for.
package cephfs

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Backend is a backend.Backend.
type Backend struct {
	fencer *fencing.Fencer
	jobs   *jobs.Queue
	book   *backend.SnapshotBook
}

// New returns a backend. It needs the queue to run its Reconcile, here or in another controller.
func New(fencer *fencing.Fencer, queue *jobs.Queue) *Backend {
	return &Backend{fencer: fencer, jobs: queue, book: &backend.SnapshotBook{Jobs: queue}}
}

func openFilesystem(s *ceph.Session, class volume.Class) (*cephfs.Filesystem, error) {
	link, err := s.LinkFor(class.Backing, class.ClusterID)
	if err != nil {
		return nil, err
	}
	field := "fsName"
	if class.Backing == volume.SharedFilesystem {
		field = "the Helm value ceph.filesystem (--shared-filesystem)"
	}
	return cephfs.Named(link, field, class.FSName)
}

// SubvolumeOf returns a volume's subvolume, or why the daemons cannot be asked about it just now.
func SubvolumeOf(v *state.Volume, spec volume.Spec) (cephfs.Subvolume, error) {
	fs, err := v.Filesystem()
	if err != nil {
		return cephfs.Subvolume{}, err
	}
	manager, err := fs.Manager()
	return manager.Subvolume(spec.Subvolume.Group, spec.Image), err
}

// ownsSubvolume is false for a view, and for the folder of a static PV.
func ownsSubvolume(spec volume.Spec) bool { return !spec.IsView() && spec.Subvolume.Group != "" }

// checkOwnsSubvolume refuses what only a subvolume can do, such as "grow".
func checkOwnsSubvolume(spec volume.Spec, action string) error {
	switch {
	case spec.IsView():
		return volume.ErrInvalid.Errorf("volume %s only shows a snapshot, so it cannot %s: "+
			"restore the snapshot to a writable claim", spec, action)
	case !ownsSubvolume(spec):
		return volume.ErrInvalid.Errorf("volume %s is the folder of a static PV, so it cannot %s: "+
			"do that with Ceph's own tools", spec, action)
	}
	return nil
}

// cephName is the name of a subvolume or snapshot. CephFS keeps names that start with _ for itself.
func cephName(name string) string {
	if strings.HasPrefix(name, "_") {
		return "csi" + name
	}
	return name
}

// Capacity returns the free space of the data pool.
func (*Backend) Capacity(s *ceph.Session, class volume.Class, placement volume.Placement) (int64, error) {
	fs, err := openFilesystem(s, class)
	if err != nil {
		return 0, err
	}
	pool, err := fs.DataPool(placement.Pool)
	if err != nil {
		return 0, err
	}
	usage, err := pool.Usage()
	return usage.Available, err
}

// CheckGrant refuses a holder that could not mount the volume now, or that could not be fenced later.
func (*Backend) CheckGrant(v *state.Volume, _ *record.Record, _ volume.Access) error {
	if err := v.CheckServing(); err != nil {
		return err
	}
	if err := cephfs.ProbeFencing(v.Pool); err != nil {
		return err
	}
	place := v.ID.Place
	return ceph.Do(v.Session.Context(), v.Session.Client(), nil, func(s *ceph.Session) error {
		records, err := s.Pool(place)
		if err == nil {
			err = cephfs.ProbeFencing(records)
		}
		if volume.KeyRefused(err) {
			return fmt.Errorf("failover and purges use the driver's own key, whatever Secrets the class has: %w", err)
		}
		return err
	})
}

// PrepareGrant has nothing to do: a subvolume has no lock.
func (*Backend) PrepareGrant(*state.Volume, record.Holder) error { return nil }

// Modify stores the parameters. They are never limits, so no node need be told.
func (*Backend) Modify(v *state.Volume, parameters map[string]string) error {
	_, err := fencing.Update(v, func(rec *record.Record) error { return rec.Modify(parameters) })
	return err
}

// Examine reports a subvolume that is gone. It says nothing where the manager cannot be asked: pods do not need that.
func Examine(v *state.Volume) volume.Health {
	const patience = 2 * time.Second // a listing asks about one volume after the other
	rec, err := v.LoadReady()
	if err != nil {
		return nil
	}
	id := v.ID
	err = v.Session.Regardless(patience, func(s *ceph.Session) error {
		v, err := state.Open(s, id)
		if err != nil {
			return err
		}
		return checkExists(v, rec.Spec)
	})
	if !errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return fencing.Removed(rec.Spec)
}

func checkExists(v *state.Volume, spec volume.Spec) error {
	if !ownsSubvolume(spec) {
		return nil
	}
	subvolume, err := SubvolumeOf(v, spec)
	if err == nil {
		_, err = subvolume.Path()
	}
	return err
}
