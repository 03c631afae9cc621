package rbd

import (
	"cmp"
	"slices"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// changesWindow is how much of an image one call to FindChanges looks at. It bounds that call's time and memory.
const changesWindow = 1 << 30

// Changes is one window of a comparison.
type Changes struct {
	Extents []rbd.Extent
	// Next is where the next window starts. It equals Size, the target's, after the last.
	Next, Size int64
}

// FindChanges compares two snapshots of a volume from an offset on. With the zero base it finds what holds data.
func FindChanges(base, target backend.Snapshot, offset int64) (_ Changes, err error) {
	if target.Volume.ID.OnCephFS() {
		return Changes{}, volume.ErrInvalid.Errorf(
			"snapshot %s is on CephFS, which has files and no blocks to compare: "+
				"restore it read-only, and back up its files", target.Handle())
	}
	if base.Volume != nil {
		if err := checkBase(base, target); err != nil {
			return Changes{}, err
		}
	}
	if offset < 0 || offset > target.Size {
		return Changes{}, volume.ErrOutOfRange.Errorf("starting_offset is %d: allowed are 0 to the snapshot's size, %d",
			offset, target.Size)
	}
	changes := Changes{Next: min(offset-offset%changesWindow+changesWindow, target.Size), Size: target.Size}
	if changes.Next > offset && base.Token != target.Token {
		window := rbd.Extent{Offset: offset, Length: changes.Next - offset}
		changes.Extents, err = compareData(target.Volume, base.Snapshot, target.Snapshot, window)
	}
	return changes, err
}

// compareData is compare with offsets as a pod has them, which start after an encrypted image's header.
func compareData(v *state.Volume, base, target volume.Snapshot, window rbd.Extent) ([]rbd.Extent, error) {
	rec, err := v.Load()
	if err != nil {
		return nil, err
	}
	header := rec.Spec.HeaderSize()
	window.Offset += header
	extents, err := compare(v, base, target, window)
	for i := range extents {
		extents[i].Offset -= header
	}
	return extents, err
}

// compare reads through an image that is open read-only, and so does not notice if what it reads is removed.
// So it checks afterwards that the snapshots and the image's parent were there all along.
func compare(v *state.Volume, base, target volume.Snapshot, window rbd.Extent) ([]rbd.Extent, error) {
	for {
		before, err := v.Image().Info()
		if err != nil {
			return nil, err
		}
		extents, compareErr := v.Image().Snapshots().Changes(base.RBDName, target.RBDName, window)
		failpoint.Reach("changes.compared")
		after, err := v.Load()
		if err != nil {
			return nil, err
		}
		for _, token := range []string{base.Token, target.Token} {
			if now := after.Snapshot(token); token != "" && (now == nil || now.State != volume.SnapshotReady) {
				return nil, volume.ErrNotFound.Errorf("a snapshot of volume %s was deleted while it was being compared",
					after.Spec)
			}
		}
		if before.Parent == nil {
			return extents, compareErr
		}
		if image, err := v.Image().Info(); err != nil || image.Parent != nil {
			return extents, cmp.Or(compareErr, err)
		}
	}
}

func checkBase(base, target backend.Snapshot) error {
	v, other := target.Volume, base.Volume
	switch {
	case other.ID != v.ID && (base.Token == volume.InheritedToken || target.Token == volume.InheritedToken):
		return volume.ErrRefused.Errorf("a snapshot that ceph-csi took is an image of its own, " +
			"and cannot be compared with another: take a full backup")
	case other.ID != v.ID:
		return volume.ErrInvalid.Errorf("base_snapshot_id is of volume %s: "+
			"allowed is a snapshot of the target's volume, %s", other.ID, v.ID)
	}
	all, err := v.Image().Snapshots().List()
	position := func(of backend.Snapshot) int {
		return slices.IndexFunc(all, func(each rbd.SnapshotEntry) bool { return each.Name == of.RBDName })
	}
	if err == nil && position(target) >= 0 && position(base) > position(target) {
		err = volume.ErrInvalid.Errorf("base_snapshot_id was taken after target_snapshot_id: " +
			"allowed is an earlier snapshot")
	}
	return err
}
