package provision

import (
	"cmp"
	"errors"
	"log/slog"
	"syscall"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// remove is Delete for a volume that is open.
func (p *Provisioner) remove(v *state.Volume) error {
	rec, err := p.fencer.Delete(v)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	failpoint.Reach("delete.marked")
	defer p.jobs.Wake()
	queued := v.Session.Beside(func(s *ceph.Session) error {
		defer failpoint.Reach("delete.queued")
		return jobs.Add(s, v.ID)
	})
	if !rec.Trashed {
		err = p.trash(v, rec)
	}
	if errors.Is(err, volume.ErrBusy) {
		// Somebody has locked the image, or died with its lock, since the volume was marked.
		if _, err = p.fencer.ClearForMaintenance(v); err == nil {
			err = p.trash(v, rec)
		}
		err = volume.IgnoreNotFound(err)
	}
	return cmp.Or(queued(), err)
}

// borrowedName is what a deleted image is called while it is out of the trash to be cloned.
func borrowedName(v *state.Volume) string { return "palisade-deleted-" + v.ID.Image }

// trash makes sure that a deleted volume's image is in the trash.
func (p *Provisioner) trash(v *state.Volume, rec *record.Record) error {
	name, err := v.Image().Name()
	if err != nil {
		return err
	}
	if name == "" {
		name = rec.Spec.Image
	}
	return p.leases.WithName(v.Session, v.Pool, name, func(maintenance *ceph.Pool) error { return p.trashClaimed(v, maintenance, name) })
}

// trashClaimed is trash for a caller that has claimed the image's name.
func (p *Provisioner) trashClaimed(v *state.Volume, maintenance *ceph.Pool, name string) error {
	id, err := rbd.In(maintenance).ImageID(name)
	if err != nil {
		return err
	}
	var rec *record.Record
	if id == v.ID.Image {
		// The volume may have been brought back while this call waited for the name.
		if rec, err = v.Load(); err != nil || rec.Phase == record.Ready {
			return err
		}
	}
	unlisted := v.Session.Beside(func(s *ceph.Session) error { return state.Volumes.Remove(s, v.ID.String()) })
	if rec != nil {
		err = rbd.In(maintenance).MoveToTrash(name, rec.Retained(time.Now()))
		failpoint.Reach("delete.trashed")
	}
	if err := cmp.Or(err, unlisted()); err != nil {
		return err
	}
	_, err = fencing.Apply(v, (*record.Record).NoteTrashed)
	return volume.IgnoreNotFound(err)
}

// withImageName runs work while a volume's image has a name. Librbd clones only
// by name, so a deleted volume's image is borrowed from the trash for that long.
func (p *Provisioner) withImageName(v *state.Volume, work func(maintenance *ceph.Pool, name string) error) error {
	maintenance, err := v.Maintenance()
	if err != nil {
		return err
	}
	borrowed := borrowedName(v)
	name, err := v.Image().Name()
	if err != nil {
		return err
	}
	if name != "" && name != borrowed {
		if err := work(maintenance, name); !errors.Is(err, syscall.ENOENT) { // else it has just been deleted
			return err
		}
	}
	return p.leases.WithName(v.Session, v.Pool, borrowed, func(maintenance *ceph.Pool) error {
		rec, err := v.Load()
		if err != nil {
			return err
		}
		if rec.Phase != record.Deleting {
			return volume.ErrNotFound.Errorf("the image of volume %s, or its snapshot, is gone", rec.Spec)
		}
		if !rec.Trashed {
			return volume.ErrBusy.Errorf("the source, volume %s, is being moved to the trash: try again", rec.Spec)
		}
		if err := errors.Join(jobs.Add(v.Session, v.ID), borrow(v.ImageOn(maintenance), borrowed)); err != nil {
			return err
		}
		failpoint.Reach("clone.borrowed")
		return errors.Join(work(maintenance, borrowed), p.trashClaimed(v, maintenance, borrowed))
	})
}

func borrow(image rbd.Image, name string) error {
	inTrash, err := image.Trash().Exists()
	if err != nil || !inTrash {
		return err
	}
	if err := image.Trash().Mend(); err != nil {
		return err
	}
	return image.Trash().Restore(name)
}

// reap takes a deleted volume as far towards its end as it can go, and reports whether it is gone.
func (p *Provisioner) reap(v *state.Volume, rec *record.Record) (gone bool, err error) {
	name, err := v.Image().Name()
	switch {
	case err != nil:
		return false, err
	case name != "" && name != borrowedName(v) && rec.Trashed:
		slog.Warn("a deleted volume's image was restored from the trash by hand: leaving it alone", "image", v.Pool.Name+"/"+name)
		return false, nil
	case name != "" || !rec.Trashed:
		if _, err := p.fencer.ClearForMaintenance(v); unlessImageGone(v, err) != nil {
			return false, err
		}
		if err := p.trash(v, rec); err != nil {
			return false, err
		}
	}
	rec, err = fencing.Update(v, func(rec *record.Record) error {
		if !rec.Purgeable(time.Now()) {
			return nil
		}
		// Somebody else's snapshot or clone keeps the image in the trash, where undelete can reach it.
		keepers, err := Keepers(v, rec)
		if len(keepers) == 0 {
			rec.BeginPurge(time.Now())
		}
		return err
	})
	if err != nil || rec.Phase != record.Purging {
		return false, err
	}
	failpoint.Reach("purge.marked")
	if free, err := p.clearInherited(v, rec); !free {
		return false, err
	}
	if err := p.leases.AsOnlyWorker(v, func(maintenance *ceph.Pool) error { return p.purge(v, maintenance) }); err != nil {
		return false, err
	}
	failpoint.Reach("purge.removed")
	if err := p.scheduleParent(v, rec); err != nil {
		return false, err
	}
	if rec, err = v.Load(); err != nil {
		return false, err
	}
	return true, v.Erase(rec)
}

func (p *Provisioner) purge(v *state.Volume, maintenance *ceph.Pool) error {
	if err := v.ImageOn(maintenance).Trash().Purge(); err == nil || errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	// What gets in the way may be what a dead controller left: its watch, or a torn move.
	if _, err := p.fencer.ClearForMaintenance(v); unlessImageGone(v, err) != nil {
		return err
	}
	if err := v.ImageOn(maintenance).Trash().Mend(); err != nil {
		return err
	}
	return v.ImageOn(maintenance).Trash().Purge()
}
