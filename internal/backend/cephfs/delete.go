package cephfs

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A waiting volume is scheduled again when its obstacle goes. This is for an obstacle that was removed by hand.
	lookAgainAfter = 10 * time.Minute
	// Nothing tells us that a snapshot which somebody else took has gone, or that the manager has ended a copy.
	keeperPoll, busyPoll = time.Minute, 2 * time.Second
)

// Delete closes the volume's record. The subvolume stays as it is until Reconcile purges it, so no MDS is needed.
func (b *Backend) Delete(v *state.Volume) error {
	rec, err := b.fencer.Delete(v)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	failpoint.Reach("delete.marked")
	defer b.jobs.Wake()
	if err := jobs.Add(v.Session, v.ID); err != nil {
		return err
	}
	failpoint.Reach("delete.queued")
	return volume.IgnoreNotFound(unlist(v, rec))
}

// unlist frees a deleted volume's name and takes it out of the listing.
func unlist(v *state.Volume, rec *record.Record) error {
	if rec.Phase == record.Creating {
		return nil
	}
	if err := errors.Join(freeName(v, rec.Spec), state.Volumes.Remove(v.Session, v.ID.String())); err != nil {
		return err
	}
	rec, err := fencing.Apply(v, (*record.Record).NoteTrashed)
	if err == nil && rec.Phase == record.Ready { // it was brought back meanwhile
		return list(v)
	}
	return err
}

// CheckRestorable returns why Undelete would refuse, or nil.
func CheckRestorable(v *state.Volume, rec *record.Record) error {
	if err := rec.CheckRestorable(); err != nil {
		return err
	}
	return checkExists(v, rec.Spec)
}

// Undelete brings a deleted volume back, with its id. It finishes an earlier try too.
func Undelete(v *state.Volume) error {
	// List the volume first, so that an interrupted Undelete can be found. Listings skip it while it is deleted.
	if err := list(v); err != nil {
		return err
	}
	_, err := fencing.Update(v, func(rec *record.Record) error {
		return cmp.Or(CheckRestorable(v, rec), rec.Undelete(rec.Spec.Image))
	})
	if err != nil {
		return err
	}
	failpoint.Reach("undelete.revived")
	return list(v) // a late Delete may have unlisted it in between
}

// Reconcile finishes the fences that a node has asked for, sweeps snapshots and purges.
func (b *Backend) Reconcile(s *ceph.Session, id volume.ID, _ bool) (time.Duration, error) {
	v, rec, err := state.Lookup(s, id)
	if rec == nil {
		return 0, err
	}
	if !rec.Settled() {
		if err := b.fencer.Settle(v); err != nil {
			return 0, err
		}
	}
	wait, err := b.advance(v, rec)
	if errors.Is(err, volume.ErrBusy) {
		return busyPoll, nil
	}
	return wait, err
}

func (b *Backend) advance(v *state.Volume, rec *record.Record) (wait time.Duration, _ error) {
	var errs []error
	for _, snapshot := range rec.Snapshots {
		if snapshot.State != volume.SnapshotDeleted {
			continue
		}
		gone, err := sweep(v, snapshot)
		if errs = append(errs, err); !gone {
			wait = lookAgainAfter
		}
	}
	if err := errors.Join(errs...); err != nil || rec.Phase == record.Ready {
		return wait, err
	}
	rec, err := fencing.Apply(v, func(rec *record.Record) { rec.AbandonIfUnwanted(time.Now().UTC()) })
	if err != nil || rec.Phase == record.Creating {
		return lookAgainAfter, err
	}
	return b.reap(v, rec)
}

// reap purges a deleted volume once that is allowed, or returns when to look again.
func (b *Backend) reap(v *state.Volume, rec *record.Record) (time.Duration, error) {
	if err := unlist(v, rec); err != nil {
		return 0, err
	}
	rec, err := fencing.Update(v, func(rec *record.Record) error {
		if err := forgetVanished(v, rec); err != nil || !rec.Purgeable(time.Now()) {
			return err
		}
		keepers, err := Keepers(v, rec)
		if len(keepers) == 0 {
			rec.BeginPurge(time.Now())
		}
		return err
	})
	switch {
	case err != nil || rec.Phase == record.Ready:
		return 0, err
	case rec.Phase == record.Purging:
		return 0, b.purge(v, rec)
	case rec.Retained(time.Now()) > 0:
		return min(rec.Retained(time.Now()), lookAgainAfter), nil
	case len(rec.Snapshots) == 0:
		return keeperPoll, nil
	}
	return lookAgainAfter, nil
}

// Keepers returns the snapshots of a volume that are not in its record. They keep a deleted volume from being purged.
func Keepers(v *state.Volume, rec *record.Record) ([]string, error) {
	if !ownsSubvolume(rec.Spec) {
		return nil, nil
	}
	subvolume, err := SubvolumeOf(v, rec.Spec)
	if err != nil {
		return nil, err
	}
	names, err := subvolume.Snapshots()
	return slices.DeleteFunc(names, func(name string) bool {
		ofFolderAbove := strings.HasPrefix(name, "_")
		recorded := slices.ContainsFunc(rec.Snapshots, func(s volume.Snapshot) bool { return s.RBDName == name })
		return ofFolderAbove || recorded
	}), volume.IgnoreNotFound(err)
}

func (b *Backend) purge(v *state.Volume, rec *record.Record) error {
	failpoint.Reach("purge.marked")
	if ownsSubvolume(rec.Spec) {
		subvolume, err := SubvolumeOf(v, rec.Spec)
		if err == nil {
			err = remove(subvolume)
		}
		if err != nil {
			return err
		}
	}
	failpoint.Reach("purge.removed")
	if err := errors.Join(b.releaseParent(v, rec), state.Volumes.Remove(v.Session, v.ID.String())); err != nil {
		return err
	}
	rec, err := v.Load()
	if err == nil && rec.Phase == record.Purging {
		err = v.Erase(rec)
	}
	return volume.IgnoreNotFound(err)
}

// remove also stops the copy into a subvolume that was given up.
func remove(subvolume cephfs.Subvolume) error {
	err := subvolume.Remove()
	if errors.Is(err, volume.ErrBusy) {
		_ = subvolume.CancelCopy() // if this fails the copy has ended, or the next try cancels it
	}
	return err
}
