package rbd

import (
	"cmp"
	"errors"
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

// trash moves images into and out of RBD's trash, and purges them there.
type trash struct{ Config }

func (t trash) remove(v *state.Volume) error {
	defer t.Jobs.GiveWay()()
	rec, err := t.Fencer.Delete(v)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	failpoint.Reach("delete.marked")
	defer t.Jobs.Wake()
	queued := v.Session.Beside(func(s *ceph.Session) error {
		defer failpoint.Reach("delete.queued")
		return jobs.Add(s, v.ID)
	})
	if !rec.Trashed {
		err = t.moveIn(v, rec)
	}
	if errors.Is(err, volume.ErrBusy) {
		// Somebody has locked the image, or died with its lock, since the volume was marked.
		if _, err = t.Fencer.ClearForMaintenance(v); err == nil {
			err = t.moveIn(v, rec)
		}
		err = volume.IgnoreNotFound(err)
	}
	return cmp.Or(queued(), err)
}

// borrowedName is what a deleted image is called while it is out of the trash to be cloned.
func borrowedName(v *state.Volume) string { return "palisade-deleted-" + v.ID.Image }

// moveIn makes sure that a deleted volume's image is in the trash.
func (t trash) moveIn(v *state.Volume, rec *record.Record) error {
	name, err := v.Image().Name()
	if err != nil {
		return err
	}
	if name == "" {
		name = rec.Spec.Image
	}
	return t.Leases.WithName(v.Session, v.Pool, name, func(maintenance *ceph.Pool) error {
		return t.moveInLeased(v, maintenance, name)
	})
}

// moveInLeased is moveIn for a caller that has the lease on the image's name.
func (t trash) moveInLeased(v *state.Volume, maintenance *ceph.Pool, name string) error {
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
func (t trash) withImageName(v *state.Volume, work func(maintenance *ceph.Pool, name string) error) error {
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
	return t.Leases.WithName(v.Session, v.Pool, borrowed, func(maintenance *ceph.Pool) error {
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
		return errors.Join(work(maintenance, borrowed), t.moveInLeased(v, maintenance, borrowed))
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
