package rbd

import (
	"errors"
	"log/slog"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// reap moves a deleted volume to the trash and purges it once that is allowed. It reports whether the volume is gone.
func (t trash) reap(v *state.Volume, rec *record.Record) (gone bool, err error) {
	name, err := v.Image().Name()
	switch {
	case err != nil:
		return false, err
	case name != "" && name != borrowedName(v) && rec.Trashed:
		slog.Warn("a deleted volume's image was restored from the trash by hand: leaving it alone",
			"image", v.Pool.Name+"/"+name)
		return false, nil
	case name != "" || !rec.Trashed:
		if _, err := t.Fencer.ClearForMaintenance(v); unlessImageGone(v, err) != nil {
			return false, err
		}
		if err := t.moveIn(v, rec); err != nil {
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
	if free, err := t.clearInherited(v, rec); !free {
		return false, err
	}
	purge := func(maintenance *ceph.Pool) error { return t.purge(v, maintenance) }
	if err := t.Leases.AsOnlyWorker(v, purge); err != nil {
		return false, err
	}
	failpoint.Reach("purge.removed")
	if err := t.scheduleParent(v, rec); err != nil {
		return false, err
	}
	if rec, err = v.Load(); err != nil {
		return false, err
	}
	return true, v.Erase(rec)
}

func (t trash) purge(v *state.Volume, maintenance *ceph.Pool) error {
	if err := v.ImageOn(maintenance).Trash().Purge(); err == nil || errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	// The purge may have failed on what a dead controller left: its watch, or a half-done move to the trash.
	if _, err := t.Fencer.ClearForMaintenance(v); unlessImageGone(v, err) != nil {
		return err
	}
	if err := v.ImageOn(maintenance).Trash().Mend(); err != nil {
		return err
	}
	return v.ImageOn(maintenance).Trash().Purge()
}

// clearInherited reports whether an inherited image can be purged. Ceph-csi leaves its snapshots in RBD's own trash,
// where each keeps its image for as long as it has a clone. Purging that clone removes the snapshot, which takes the
// parent's lock, so the parent is cleared for maintenance first.
func (t trash) clearInherited(v *state.Volume, rec *record.Record) (bool, error) {
	if !rec.Spec.Inherited() {
		return true, nil
	}
	if cloned, err := v.Image().Snapshots().HasClones(); cloned || unlessImageGone(v, err) != nil {
		return false, err
	}
	if rec.Parent == nil {
		return true, nil
	}
	parent, _, err := state.Lookup(v.Session, rec.Parent.Volume)
	if parent != nil {
		_, err = t.Fencer.ClearForMaintenance(parent)
		err = unlessImageGone(parent, err)
	}
	return err == nil, err
}
