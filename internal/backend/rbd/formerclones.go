package rbd

import (
	"errors"
	"log/slog"
	"slices"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A read-only mapping has no watch, so it never hears that its image was flattened, and goes on reading from the
// parent snapshot. If that snapshot were removed, an OSD would answer with the parent's newer data. So the snapshot
// is kept until each mapping from before the flatten has ended.

// keepableParent returns the volume and token of the snapshot that an image reads through to. The volume is nil if
// there is none, or if Palisade cannot keep it: RBD removes a snapshot that is in its own trash with its last clone.
func keepableParent(v *state.Volume) (parent *state.Volume, token string, hasParent bool, _ error) {
	image, err := v.Image().Info()
	if err != nil || image.Parent == nil {
		return nil, "", false, err
	}
	parent, rec, err := state.Lookup(v.Session, image.Parent.Image)
	if rec == nil {
		if errors.Is(err, state.ErrOtherStatePool) {
			err = nil
		}
		return nil, "", true, err
	}
	for _, snapshot := range rec.Snapshots {
		if snapshot.RBDName == image.Parent.Snapshot {
			return parent, snapshot.Token, true, nil
		}
	}
	return nil, "", true, nil
}

// releaseFormerClones lets go of the snapshots that no mapping of a former clone can read any more.
// It reports whether it is waiting for such a mapping to end.
func (f flattener) releaseFormerClones(v *state.Volume) (waiting bool, _ error) {
	clones, err := v.FormerClones()
	if err != nil {
		return false, err
	}
	for _, former := range clones {
		held, err := f.releaseFormerClone(v, former)
		if err != nil {
			// The trouble is the clone's, and must not hold up this volume's other work.
			slog.Info("a snapshot is kept for a former clone",
				"volume", v.ID.String(), "clone", former.Clone.String(), "cause", err)
		}
		waiting = waiting || held || err != nil
	}
	return waiting, nil
}

func (f flattener) releaseFormerClone(v *state.Volume, former state.FormerClone) (waiting bool, _ error) {
	clone, _, err := state.Lookup(v.Session, former.Clone)
	if err != nil {
		return false, err
	}
	if clone == nil {
		return false, v.DropFormerClone(former)
	}
	// Read the image before the record: a holder that is granted after this opens an image with no parent.
	image, err := clone.Image().Info()
	err = unlessImageGone(clone, err)
	if err != nil || image.Parent != nil {
		return false, err // the flatten schedules this volume when it ends
	}
	// Each writer answers a ping here, and so rereads the image's header. Each fence is finished.
	rec, err := f.Fencer.ClearForMaintenance(clone)
	if err != nil {
		if err = unlessImageGone(clone, err); err != nil {
			return false, err
		}
		return false, v.DropFormerClone(former)
	}
	known := former.FlatFromEpoch != 0
	if !known {
		former.FlatFromEpoch = rec.Epoch + 1
	}
	switch {
	case len(rec.ReadersBefore(former.FlatFromEpoch)) == 0:
		return false, v.DropFormerClone(former)
	case known:
		return true, nil
	}
	return true, v.PutFormerClone(former)
}

// hasFormerClone reports whether a snapshot is kept for a former clone. An empty token means any snapshot.
// Call it after reading RBD's list of clones: a clone is entered here before it leaves that list.
func hasFormerClone(v *state.Volume, token string) (bool, error) {
	clones, err := v.FormerClones()
	matches := func(former state.FormerClone) bool { return token == "" || former.Token == token }
	return slices.ContainsFunc(clones, matches), err
}

// isFormerClone reports whether one of the parent's snapshots is kept for that clone.
func isFormerClone(parent *state.Volume, clone volume.ID) (bool, error) {
	clones, err := parent.FormerClones()
	return slices.ContainsFunc(clones, func(former state.FormerClone) bool { return former.Clone == clone }), err
}
