package cephfs

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// CreateSnapshot takes a snapshot of the subvolume. Its mounts need not answer.
func (b *Backend) CreateSnapshot(v *state.Volume, name string, class volume.SnapshotClass) (backend.Snapshot, error) {
	return b.book.Create(v, name, class, func(wanted volume.Snapshot) (volume.Snapshot, error) {
		return b.take(v, wanted, volume.NewToken())
	})
}

// take puts the snapshot in the record first, with that token unless an earlier try has given it one.
func (b *Backend) take(v *state.Volume, wanted volume.Snapshot, token string) (snapshot volume.Snapshot, _ error) {
	rec, err := v.Load()
	if err != nil {
		return snapshot, err
	}
	if known := rec.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil && known.State == volume.SnapshotReady {
		return *known, nil
	}
	if err := cmp.Or(rec.CheckReady(), checkOwnsSubvolume(rec.Spec, "have a snapshot")); err != nil {
		return snapshot, err
	}
	subvolume, err := SubvolumeOf(v, rec.Spec)
	if err != nil {
		return snapshot, err
	}
	wanted.RBDName = cephName(wanted.RBDName)
	_, err = fencing.Update(v, func(rec *record.Record) (err error) {
		if known := rec.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil {
			snapshot = *known
			return nil
		}
		snapshot, err = rec.PlanSnapshot(wanted, token)
		return err
	})
	if err != nil {
		return volume.Snapshot{}, err
	}
	failpoint.Reach("snapshot.planned")
	taken, err := finishSnapshot(v, snapshot, subvolume.TakeSnapshot(snapshot.RBDName))
	if err != nil {
		err = errors.Join(err, b.book.ReclaimIfDeleted(v, snapshot))
	}
	return taken, err
}

// finishSnapshot records how the taking of a planned snapshot ended.
func finishSnapshot(v *state.Volume, planned volume.Snapshot, failure error) (taken volume.Snapshot, err error) {
	switch volume.KindOf(failure) {
	case volume.ErrRefused, volume.ErrExhausted, volume.ErrDenied, volume.ErrNotFound:
		// This error is final, so delete the snapshot.
		_, err := backend.MarkSnapshotDeleted(v, planned.Token)
		return taken, errors.Join(failure, err)
	default:
		if failure != nil {
			return taken, failure
		}
	}
	failpoint.Reach("snapshot.taken")
	defer failpoint.Reach("snapshot.recorded")
	_, err = fencing.Update(v, func(rec *record.Record) (err error) {
		taken, err = rec.FinishSnapshot(planned.Token, rec.Spec.Size, time.Now().UTC())
		return err
	})
	return taken, err
}

// DeleteSnapshot removes the snapshot at once where it can, and otherwise leaves that to Reconcile.
func (b *Backend) DeleteSnapshot(v *state.Volume, token string) error {
	snapshot, err := backend.MarkSnapshotDeleted(v, token)
	if err != nil || snapshot == nil {
		return volume.IgnoreNotFound(err)
	}
	failpoint.Reach("deletesnapshot.marked")
	if _, err := sweep(v, *snapshot); err != nil {
		slog.Info("a deleted snapshot is left for the background", "volume", v.ID.String(), "cause", err)
	}
	b.jobs.Wake()
	return nil
}

// sweep removes a deleted snapshot from Ceph, unless a view shows it. It gives ErrBusy while that is being copied.
func sweep(v *state.Volume, snapshot volume.Snapshot) (gone bool, _ error) {
	if err := backend.UnlistSnapshot(v, snapshot); err != nil {
		return false, err
	}
	rec, err := dropEndedViews(v)
	if err != nil || rec.Viewed(snapshot.Token) {
		return false, err
	}
	subvolume, err := SubvolumeOf(v, rec.Spec)
	if err == nil {
		err = subvolume.RemoveSnapshot(snapshot.RBDName)
	}
	if err != nil {
		return false, err
	}
	failpoint.Reach("deletesnapshot.removed")
	_, err = fencing.Apply(v, func(rec *record.Record) { rec.ForgetSnapshot(snapshot) })
	return err == nil, err
}

// dropEndedViews goes by each view's own record, which is stored before the view is added here.
func dropEndedViews(v *state.Volume) (*record.Record, error) {
	return fencing.Update(v, func(rec *record.Record) error {
		for _, view := range slices.Clone(rec.Views) {
			place := view.Volume.Place
			place.Backing = v.ID.Backing // the view's own may ask for another key
			records, err := v.Pool.Link.Pool(place)
			if err != nil {
				return err
			}
			own, err := state.At(v.Session, records, view.Volume.Image).Load()
			switch {
			case errors.Is(err, volume.ErrNotFound), err == nil && own.Phase == record.Purging:
				rec.DropView(view)
			case err != nil:
				return err
			}
		}
		return nil
	})
}
