package cephfs

import (
	"cmp"
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/backend"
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
	copyPoll = 250 * time.Millisecond
	// copyPatience is how long one call waits for a copy, so that long ones do not use up the provisioner's workers.
	// Each step of even an empty copy can wait for the MDS to flush its journal, which it does every 5 s.
	copyPatience = 30 * time.Second
)

// Create makes a subvolume that is empty or a copy, or a view of a snapshot.
// While the manager is still copying it gives ErrBusy, and any controller can answer the next call.
func (b *Backend) Create(s *ceph.Session, order backend.Order) (volume.ID, volume.Spec, error) {
	planner, err := b.newPlanner(s, order)
	if err != nil {
		return volume.ID{}, volume.Spec{}, err
	}
	v, rec, err := planner.findOrPlan()
	if err == nil {
		err = list(v)
	}
	if err == nil && rec.Phase == record.Creating {
		failpoint.Reach("create.planned")
		rec, err = b.build(v, rec)
	}
	if err == nil && rec.Parent != nil && !rec.Spec.IsView() {
		err = b.leaveParent(v, rec)
	}
	if err != nil {
		return volume.ID{}, volume.Spec{}, err
	}
	return v.ID, rec.Spec, nil
}

func list(v *state.Volume) error { return state.Volumes.Put(v.Session, v.ID.String(), state.Listed{}) }

// build makes what a record in the phase Creating stands for, and returns the record as it is then.
func (b *Backend) build(v *state.Volume, planned *record.Record) (*record.Record, error) {
	subvolume, err := SubvolumeOf(v, planned.Spec)
	if err != nil {
		return nil, err
	}
	made, err := b.fill(v, planned, subvolume)
	var rec *record.Record
	if err == nil {
		failpoint.Reach("create.image")
		rec, err = fencing.Update(v, func(rec *record.Record) error { return rec.FinishCreating(made) })
	}
	if err != nil {
		return nil, errors.Join(err, b.cleanUpAfter(err, v, planned))
	}
	failpoint.Reach("create.recorded")
	if planned.Spec.IsView() {
		return rec, nil
	}
	return rec, mendQuota(v, subvolume, planned.Spec.Size)
}

// fill makes the subvolume with its data and quota, or has the snapshot kept for a view.
func (b *Backend) fill(v *state.Volume, planned *record.Record, into cephfs.Subvolume) (volume.Subvolume, error) {
	made := planned.Spec.Subvolume
	var err error
	switch {
	case planned.Spec.IsView():
		return made, addView(v, *planned.Parent)
	case planned.Parent == nil:
		err = into.Create(planned.Spec.Size, planned.Spec.Layout.DataPool)
	default:
		if err = b.copyParent(v, planned, into); err == nil {
			err = into.SetQuota(planned.Spec.Size)
		}
	}
	if err != nil {
		return made, err
	}
	info, err := into.Info()
	made.Path, made.DataPool = info.Path, info.DataPool
	return made, err
}

func addView(v *state.Volume, shown volume.SnapshotID) error {
	parent, err := state.Open(v.Session, shown.Volume)
	if err != nil {
		return err
	}
	view := record.View{Volume: v.ID, Token: shown.Token}
	_, err = fencing.Update(parent, func(rec *record.Record) error { return rec.AddView(view) })
	return err
}

// copyParent returns once the subvolume has all the data of its parent snapshot.
func (b *Backend) copyParent(v *state.Volume, planned *record.Record, into cephfs.Subvolume) error {
	copied, err := into.Copied()
	if errors.Is(err, volume.ErrNotFound) {
		err = b.startCopy(v, planned)
	}
	for began := time.Now(); err == nil && !copied; copied, err = into.Copied() {
		if time.Since(began) > copyPatience {
			return volume.ErrBusy.Errorf(
				"Ceph's manager is still copying the files of volume %s, and goes on: try again", planned.Spec)
		}
		if err := v.Sleep(copyPoll, "Ceph's manager to copy the files of volume "+planned.Spec.String()); err != nil {
			return err
		}
	}
	return err
}

func (b *Backend) startCopy(v *state.Volume, planned *record.Record) error {
	source, rec, err := state.Lookup(v.Session, planned.Parent.Volume)
	if rec == nil {
		return cmp.Or(err, volume.ErrNotFound.Errorf("the source of volume %s has been deleted", planned.Spec))
	}
	snapshot := rec.Snapshot(planned.Parent.Token)
	if planned.Parent.Token == v.ID.Image {
		wanted := volume.Snapshot{Name: v.ID.Image, ForClone: true, RBDName: "clone"}
		taken, err := b.take(source, wanted, v.ID.Image)
		if err != nil {
			return err
		}
		snapshot = &taken
	}
	if snapshot == nil {
		return volume.ErrNotFound.Errorf("the source snapshot of volume %s has been deleted", planned.Spec)
	}
	from, err := SubvolumeOf(source, rec.Spec)
	if err != nil {
		return err
	}
	defer failpoint.Reach("clone.cloned")
	return from.StartCopy(snapshot.RBDName, planned.Spec.Image, planned.Spec.Layout.DataPool)
}

// leaveParent deletes the snapshot that was taken only for this copy.
func (b *Backend) leaveParent(v *state.Volume, rec *record.Record) error {
	if err := b.releaseParent(v, rec); err != nil {
		return err
	}
	_, err := fencing.Apply(v, func(rec *record.Record) { rec.EndFlatten(true) })
	return err
}

// releaseParent lets the parent snapshot go, as far as this volume is concerned.
func (b *Backend) releaseParent(v *state.Volume, rec *record.Record) error {
	if rec.Parent == nil {
		return nil
	}
	parent, _, err := state.Lookup(v.Session, rec.Parent.Volume)
	if parent == nil {
		return err
	}
	if rec.Parent.Token == v.ID.Image {
		if _, err := backend.MarkSnapshotDeleted(parent, rec.Parent.Token); volume.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return b.jobs.Schedule(v.Session, parent.ID)
}

// cleanUpAfter gives the volume up if its caller will not try again. It also covers a call that was so late that the
// volume was purged meanwhile, and that may have made the subvolume anew.
func (b *Backend) cleanUpAfter(failure error, v *state.Volume, planned *record.Record) error {
	// A missing cap counts too: a purge would lack it as well, and each try would leave a record.
	mayPass := errors.Is(failure, volume.ErrBusy) || errors.Is(failure, volume.ErrUnavailable) ||
		volume.KeyRefused(failure) || v.Session.Context().Err() != nil
	return v.Session.Regardless(backend.CleanUpTimeout, func(s *ceph.Session) error {
		v, err := state.Open(s, v.ID)
		if err != nil {
			return err
		}
		switch _, err := v.Load(); {
		case errors.Is(err, volume.ErrNotFound):
			again := record.NewSubvolume(planned.Spec, volume.NewToken(), planned.Parent)
			if err := volume.IgnoreConflict(v.Save(again)); err != nil {
				return err
			}
		case err != nil:
			return err
		case mayPass:
			if _, err := fencing.Apply(v, func(rec *record.Record) { rec.NoteTried(time.Now().UTC()) }); err != nil {
				return err
			}
			return jobs.Add(s, v.ID)
		}
		return b.abandon(v)
	})
}

// abandon has a volume purged, unless some call has made it ready.
func (b *Backend) abandon(v *state.Volume) error {
	if _, err := fencing.Apply(v, func(rec *record.Record) { rec.AbandonCreating(time.Now().UTC()) }); err != nil {
		return volume.IgnoreNotFound(err)
	}
	return b.jobs.Schedule(v.Session, v.ID)
}
