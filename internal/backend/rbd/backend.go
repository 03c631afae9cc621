// Package rbd is the backend of block volumes. It creates, grows, snapshots and deletes RBD images, and does in the
// background what need not hold up a call.
package rbd

import (
	"cmp"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/state/lease"
	"github.com/palisade-csi/palisade/internal/volume"
)

// The kernel maps an image with at most 16 ancestors and about 510 snapshots.
const (
	KernelMaxCloneDepth = 16
	KernelMaxSnapshots  = 510
)

// Limits keep images within what the kernel can map.
type Limits struct {
	// MaxSnapshots counts deleted ones too, while clones still depend on them.
	MaxSnapshots int
	// MaxCloneDepth is the number of ancestors at which a clone is flattened.
	MaxCloneDepth int
}

// Config is what a backend, and each of its parts, works with.
type Config struct {
	Fencer *fencing.Fencer
	Leases *lease.Keeper
	Jobs   *jobs.Queue
	Limits Limits
}

// maintain returns the volume's image on the maintenance connection, once a change cannot harm its holders.
func (c Config) maintain(v *state.Volume) (rbd.Image, error) {
	if _, err := c.Fencer.ClearForMaintenance(v); err != nil {
		return rbd.Image{}, err
	}
	maintenance, err := v.Maintenance()
	return v.ImageOn(maintenance), err
}

// Backend is a backend.Backend. Only block volumes have Groups.
type Backend struct {
	Groups *Groups

	config    Config
	creator   creator
	snapshots *snapshotter
	flattener flattener
	trash     trash
}

// New returns a backend. It needs config.Jobs to run its Reconcile, here or in another controller.
func New(config Config) *Backend {
	snapshots := &snapshotter{Config: config, book: &backend.SnapshotBook{Jobs: config.Jobs}}
	trash := trash{config}
	return &Backend{
		Groups:    &Groups{config: config, snapshots: snapshots},
		config:    config,
		creator:   creator{Config: config, snapshots: snapshots, trash: trash},
		snapshots: snapshots,
		flattener: flattener{config},
		trash:     trash,
	}
}

// Capacity returns the free space, within its quota, of the pool that would hold the data.
func (*Backend) Capacity(s *ceph.Session, class volume.Class, placement volume.Placement) (int64, error) {
	link, err := s.Link(class.ClusterID)
	if err != nil {
		return 0, err
	}
	pool, err := link.PoolNamed("pool", cmp.Or(placement.DataPool, placement.Pool), "")
	if err != nil {
		return 0, class.ExplainMissingPool(placement, err)
	}
	usage, err := pool.Usage()
	return usage.Available, err
}

// Create makes an image that is empty, or a clone.
func (b *Backend) Create(s *ceph.Session, order backend.Order) (volume.ID, volume.Spec, error) {
	return b.creator.create(s, order)
}

// Delete moves the image to RBD's trash.
func (b *Backend) Delete(v *state.Volume) error { return b.trash.remove(v) }

// Undelete brings a deleted volume back, with its id, as the image of that name. It finishes an earlier try too.
func (b *Backend) Undelete(v *state.Volume, name string) error { return b.trash.undelete(v, name) }

// CreateSnapshot takes an RBD snapshot.
func (b *Backend) CreateSnapshot(v *state.Volume, name string, class volume.SnapshotClass) (backend.Snapshot, error) {
	return b.snapshots.book.Create(v, name, class, func(wanted volume.Snapshot) (volume.Snapshot, error) {
		return b.snapshots.take(v, wanted)
	})
}

// DeleteSnapshot removes the RBD snapshot at once where it can, and otherwise leaves that to Reconcile.
func (b *Backend) DeleteSnapshot(v *state.Volume, token string) error {
	return b.snapshots.remove(v, token)
}
