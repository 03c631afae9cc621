package rbd

import (
	"errors"
	"log/slog"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

func (n *snapshotter) remove(v *state.Volume, token string) error {
	snapshot, err := backend.MarkSnapshotDeleted(v, token)
	if err != nil || snapshot == nil {
		return volume.IgnoreNotFound(err)
	}
	failpoint.Reach("deletesnapshot.marked")
	if _, _, err := n.sweep(v, *snapshot, rbd.Clones{}); err != nil {
		slog.Info("a deleted snapshot is left for the background",
			"snapshot", snapshotID(v, *snapshot).String(), "cause", err)
	}
	return nil
}

// sweep removes a deleted snapshot from Ceph unless something may still read it. It also returns its clones.
// If the caller has already seen some, it does not look for them again.
func (n *snapshotter) sweep(
	v *state.Volume, snapshot volume.Snapshot, seen rbd.Clones,
) (gone bool, _ []volume.ID, _ error) {
	if err := backend.UnlistSnapshot(v, snapshot); err != nil || len(seen.Images) > 0 {
		return false, seen.Images, err
	}
	// RBD could keep it for the clones, but would then remove it later without checking the volume's holder.
	clones, err := v.Image().Snapshots().Clones(snapshot.RBDName)
	needed := clones.Any()
	if err == nil && !needed {
		needed, err = hasFormerClone(v, snapshot.Token)
	}
	if err == nil && !needed {
		var image rbd.Image
		if image, err = n.maintain(v); err == nil {
			err = image.Snapshots().Remove(snapshot.RBDName)
		}
	}
	err = unlessImageGone(v, err)
	if err != nil || needed {
		return false, clones.Images, err
	}
	failpoint.Reach("deletesnapshot.removed")
	_, err = fencing.Apply(v, func(rec *record.Record) { rec.ForgetSnapshot(snapshot) })
	n.Jobs.Wake()
	return err == nil, nil, err
}

// unlessImageGone drops an error that only says that the image no longer exists.
func unlessImageGone(v *state.Volume, err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		if header, headerErr := v.Image().Header(); headerErr == nil && !header.Exists {
			return nil
		}
	}
	return err
}
