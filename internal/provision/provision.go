// Package provision creates, grows, snapshots and deletes images, and does in
// the background what need not hold up a call. Every step can be repeated, so
// a controller may die between any two.
package provision

import (
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/keyed"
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

// Provisioner changes images.
type Provisioner struct {
	client *ceph.Client
	fencer *fencing.Fencer
	limits Limits
	names  keyed.Mutex
	leases *lease.Keeper
	jobs   *jobs.Queue
}

// New returns a provisioner. Its background work is done by Run.
func New(client *ceph.Client, fencer *fencing.Fencer, limits Limits) *Provisioner {
	return &Provisioner{client: client, fencer: fencer, limits: limits, leases: &lease.Keeper{Client: client, Fencer: fencer}, jobs: jobs.NewQueue(client)}
}

// Volume is a volume's id and what it was created with.
type Volume struct {
	ID   volume.ID
	Spec volume.Spec
}

// maintain returns the volume's pool for a change to its image, once that can do its holders no harm.
func (p *Provisioner) maintain(v *state.Volume) (*ceph.Pool, error) {
	if _, err := p.fencer.ClearForMaintenance(v); err != nil {
		return nil, err
	}
	return v.Maintenance()
}

// Expand grows a volume and returns its size.
func (p *Provisioner) Expand(s *ceph.Session, handle string, sizes volume.SizeRange) (int64, error) {
	v, rec, err := state.Read(s, handle)
	if err != nil {
		return 0, err
	}
	size, err := sizes.Pick(rec.Spec.Size, rec.Spec.Size)
	if err != nil || size == rec.Spec.Size {
		return size, err
	}
	pool, err := p.maintain(v)
	if err != nil {
		return 0, err
	}
	if size, err = v.ImageOn(pool).Grow(size); err != nil {
		return 0, err
	}
	failpoint.Reach("expand.grown")
	_, err = fencing.Apply(v, func(rec *record.Record) { rec.Grow(size) })
	return size, err
}

// EnsureLock turns on the RBD lock of a single-node volume that lacks it.
func (p *Provisioner) EnsureLock(v *state.Volume) error {
	header, err := v.Image().Header()
	if err != nil || header.HasLock {
		return err
	}
	rec, err := v.Load()
	if err != nil || rec.Spec.Shared {
		return err
	}
	pool, err := p.maintain(v)
	if err != nil {
		return err
	}
	return v.ImageOn(pool).EnableLock()
}
