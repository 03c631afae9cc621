package rbd

import (
	"cmp"
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// NameToRestore returns the name that Undelete can give a volume's image, and whether the image has it already.
// Wanted may be empty. An image that somebody has restored by hand keeps its name.
func NameToRestore(v *state.Volume, rec *record.Record, wanted string) (name string, inPlace bool, err error) {
	current, nameErr := v.Image().Name()
	inTrash, trashErr := v.Image().Trash().Exists()
	named := current != "" && current != borrowedName(v)
	switch err := errors.Join(nameErr, trashErr, rec.CheckRestorable()); {
	case err != nil:
		return "", false, err
	case current == "" && !inTrash:
		return "", false, volume.ErrNotFound.Errorf("the image of volume %s was removed behind Palisade's back, "+
			"so its data is gone", rec.Spec)
	case named && wanted != "" && wanted != current:
		return "", false, volume.ErrInvalid.Errorf("the image of volume %s is out of the trash as %s, "+
			"and keeps that name", rec.Spec, current)
	case named:
		return current, !inTrash, nil
	}
	name = cmp.Or(wanted, rec.Spec.Image)
	other, err := rbd.In(v.Pool).ImageID(name)
	if err == nil && other != "" {
		err = volume.ErrExists.Errorf("another image is called %s/%s now: give this one a new name with --image",
			v.Pool.Name, name)
	}
	return name, false, err
}

func (t trash) undelete(v *state.Volume, name string) error {
	// Take the two leases in the same order as a clone does, which avoids a deadlock.
	return t.Leases.WithName(v.Session, v.Pool, name, func(*ceph.Pool) error {
		return t.Leases.WithName(v.Session, v.Pool, borrowedName(v), func(maintenance *ceph.Pool) error {
			return t.restore(v, maintenance, name)
		})
	})
}

func (t trash) restore(v *state.Volume, maintenance *ceph.Pool, name string) error {
	// List the volume first, so that an interrupted Undelete can be found. Listings skip it while it is deleted.
	if err := list(v.Session, v.ID); err != nil {
		return err
	}
	// Change the record before the image: the purge decides by the record, so only one of the two can win.
	if _, err := fencing.Update(v, func(rec *record.Record) error { return revive(v, rec, name) }); err != nil {
		return err
	}
	failpoint.Reach("undelete.revived")
	current, err := v.ImageOn(maintenance).Name()
	if err == nil && current == borrowedName(v) { // a controller died while it cloned the image
		if err = borrow(v.ImageOn(maintenance), current); err == nil {
			err = rbd.In(maintenance).MoveToTrash(current, 0)
		}
	}
	if err != nil {
		return err
	}
	if err := borrow(v.ImageOn(maintenance), name); err != nil {
		return err
	}
	return t.Jobs.Schedule(v.Session, v.ID)
}

func revive(v *state.Volume, rec *record.Record, name string) error {
	_, inPlace, err := NameToRestore(v, rec, name)
	if err != nil {
		return err
	}
	// An image that was restored by hand may have been written to or grown since.
	if inPlace && rec.Trashed {
		if _, err := noteOutsideUse(v, rec); err != nil {
			return err
		}
	}
	return rec.Undelete(name)
}
