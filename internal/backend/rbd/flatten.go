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
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// flattener makes clones independent of their parents.
type flattener struct{ Config }

// crowded reports whether a volume has so many snapshots that clones should be flattened to free the deleted ones.
func (c Config) crowded(rec *record.Record) bool {
	return len(rec.Snapshots) > c.Limits.MaxSnapshots/2
}

// askToFlatten marks the clones of one of v's snapshots to be flattened.
func (f flattener) askToFlatten(v *state.Volume, snapshot volume.Snapshot, clones []volume.ID) error {
	parent := snapshotID(v, snapshot)
	for _, id := range clones {
		clone, err := state.Open(v.Session, id)
		if err != nil {
			return err
		}
		rec, err := fencing.Apply(clone, func(rec *record.Record) { rec.AskToFlatten(parent) })
		if errors.Is(err, state.ErrOtherStatePool) {
			continue
		}
		if err == nil && rec.Flatten {
			err = f.Jobs.Schedule(clone.Session, clone.ID)
		}
		if err = volume.IgnoreNotFound(err); err != nil { // it has no record, so it is not ours
			return err
		}
	}
	return nil
}

// flatten flattens a clone, if that is safe and useful. The caller must hold the worker's lease while this decides:
// if one controller called the flatten off while another went on, the volume could be cloned in the middle of it.
func (f flattener) flatten(v *state.Volume, maintenance *ceph.Pool) error {
	rec, err := v.Load()
	if err != nil || !rec.Flatten {
		return err
	}
	wanted, err := prepareToFlatten(v, rec)
	if err = unlessImageGone(v, err); err != nil {
		return err
	}
	if wanted {
		if err := f.flattenImage(v, maintenance); err != nil {
			return err
		}
		if err := f.scheduleParent(v, rec); err != nil {
			return err
		}
		slog.Info("flattened", "volume", rec.Spec.ImagePath())
	}
	_, err = fencing.Apply(v, func(rec *record.Record) { rec.EndFlatten(wanted) })
	return err
}

// prepareToFlatten reports whether to flatten a clone. If so, it arranges for the parent snapshot to be kept.
func prepareToFlatten(v *state.Volume, rec *record.Record) (bool, error) {
	if rec.Phase == record.Purging {
		return false, nil
	}
	parent, token, hasParent, err := keepableParent(v)
	if err != nil || !hasParent {
		return err == nil, err // an earlier try got as far as flattening the image
	}
	if err := checkParentAtRest(v, rec); err != nil {
		return false, err
	}
	if parent != nil {
		// A flatten that has begun is never called off, as the lock's holder may still be copying.
		if begun, err := isFormerClone(parent, v.ID); begun || err != nil {
			return begun, err
		}
	}
	if worth, err := worthFlattening(v, rec); !worth {
		return false, err
	}
	if parent == nil {
		// The snapshot cannot be kept for a reader, so flatten only if there is none. CheckGrant refuses new ones.
		return len(rec.ReadersBefore(rec.Epoch+1)) == 0, nil
	}
	err = parent.PutFormerClone(state.FormerClone{Clone: v.ID, Token: token})
	return err == nil, err
}

// checkParentAtRest refuses while the parent is being flattened: a copy would read from a grandparent that may go.
func checkParentAtRest(v *state.Volume, rec *record.Record) error {
	if rec.Parent == nil {
		return nil
	}
	_, parent, err := state.Lookup(v.Session, rec.Parent.Volume)
	if parent != nil && parent.Flatten {
		return volume.ErrBusy.Errorf("volume %s is flattened after its parent, volume %s", rec.Spec, parent.Spec)
	}
	if errors.Is(err, state.ErrOtherStatePool) {
		return nil
	}
	return err
}

// worthFlattening is false for an image that is about to be purged,
// and for one that others read through: see awaitFlat.
func worthFlattening(v *state.Volume, rec *record.Record) (bool, error) {
	if rec.Phase == record.Deleting && rec.Retained(time.Now()) == 0 {
		if snapshots, err := v.Image().Snapshots().List(); len(snapshots) == 0 {
			return false, err
		}
	}
	if cloned, err := v.Image().Snapshots().HasClones(); cloned || err != nil {
		return false, err
	}
	kept, err := hasFormerClone(v, "")
	return !kept && err == nil, err
}

func (f flattener) flattenImage(v *state.Volume, maintenance *ceph.Pool) error {
	if err := v.ImageOn(maintenance).DistrustObjectMap(); err != nil {
		return err
	}
	// Each writer answers a ping here, and so rereads the image's header.
	if _, err := f.Fencer.ClearForMaintenance(v); err != nil {
		return err
	}
	failpoint.Reach("flatten.begun")
	if err := v.ImageOn(maintenance).Flatten(); err != nil {
		return err
	}
	failpoint.Reach("flatten.done")
	return v.ImageOn(maintenance).RebuildObjectMap()
}

// scheduleParent has the parent reconciled, as one of its snapshots has lost a clone.
func (c Config) scheduleParent(v *state.Volume, rec *record.Record) error {
	if rec.Parent == nil {
		return nil
	}
	if _, _, err := state.Lookup(v.Session, rec.Parent.Volume); errors.Is(err, state.ErrOtherStatePool) {
		return nil // its own driver reconciles it
	}
	defer c.Jobs.Wake()
	return jobs.Add(v.Session, rec.Parent.Volume)
}
