// Package backend says what a kind of volume must be able to do. Packages rbd and cephfs are the two kinds.
package backend

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Backend makes, changes and removes one kind of volume. It gets volumes that are open, and never reads a handle.
// Every call can be repeated, so a controller may die in the middle of any.
type Backend interface {
	// Capacity returns how many more bytes fit in that place.
	Capacity(s *ceph.Session, class volume.Class, placement volume.Placement) (int64, error)
	// Create makes the volume, or returns the one that the same order made before.
	Create(*ceph.Session, Order) (volume.ID, volume.Spec, error)
	// Expand grows a volume, and returns its size.
	Expand(*state.Volume, volume.SizeRange) (int64, error)
	// Modify applies a VolumeAttributesClass, and returns once each mapping of the volume enforces it.
	Modify(v *state.Volume, parameters map[string]string) error
	// Delete takes away a volume that nobody uses. Reconcile reclaims its space.
	Delete(*state.Volume) error

	// CheckGrant may refuse a new holder, before any other holder is disturbed.
	CheckGrant(*state.Volume, *record.Record, volume.Access) error
	// PrepareGrant makes the volume ready for the node that has just been granted it.
	PrepareGrant(*state.Volume, record.Holder) error

	// CreateSnapshot takes the snapshot, or returns the one that the same call took before.
	CreateSnapshot(v *state.Volume, name string, class volume.SnapshotClass) (Snapshot, error)
	// DeleteSnapshot deletes a snapshot. Its data goes once no clone needs it.
	DeleteSnapshot(v *state.Volume, token string) error

	// Reconcile does a volume's background work, as jobs.Reconcile describes.
	Reconcile(s *ceph.Session, id volume.ID, polling bool) (again time.Duration, err error)
}
