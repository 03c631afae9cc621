package fencing

import (
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Lease says that one controller is working on an image. It never expires: its owner may be frozen in the middle of
// a step, so another controller gets the image only once the owner has dropped the lease or has been blocklisted.
type Lease struct {
	// Owner is the connection on which the controller changes images. It is empty where there is no lease.
	Owner entity.Address `json:"address"`
	// Since is by the owner's clock.
	Since time.Time `json:"since"`
}

// Leased is what a lease guards: an image's name, a purge or flatten, or an image that a controller has open.
type Leased interface {
	// Abandoned waits to see whether the owner has stopped work and left the lease.
	// It may take a live owner for dead, which costs that owner its connection and breaks no promise.
	Abandoned(Lease) (bool, error)
	// Eviction says on which image the owner is to be fenced, and why.
	Eviction() (Eviction, error)
}

// Eviction describes the fence of a lease's owner.
type Eviction struct {
	Image  Fenceable
	Spec   volume.Spec
	Reason string
}

// LeaseRow is a lease that is kept in a table, as one controller sees it.
type LeaseRow interface {
	Leased
	Load() (Lease, error)
	// Save returns volume.ErrConflict if the row has changed since it was loaded. Before a Load, it must be empty.
	Save(Lease) error
	// Ours reports whether the owner is a connection of this controller, whose work under the lease has ended.
	Ours(owner entity.Address) bool
	// AwaitLatestMap waits until the connection that is to do the work has the blocklist as it is now.
	AwaitLatestMap() error
}

// Acquire returns once that owner has the lease.
// From then on no step of an earlier owner can land after one of its own.
func (f *Fencer) Acquire(row LeaseRow, owner entity.Address) error {
	for {
		err := row.Save(Lease{Owner: owner, Since: f.now().UTC()})
		if err == nil {
			break
		}
		if !errors.Is(err, volume.ErrConflict) {
			return err
		}
		if err := f.awaitFree(row); err != nil {
			return err
		}
	}
	if failpoint.Without("latest-map") {
		return nil
	}
	// Wait even if the row was empty: somebody else may have fenced an earlier owner just now.
	// An OSD refuses that owner's steps for certain only after it has served a client whose map has the fence.
	return row.AwaitLatestMap()
}

// awaitFree returns once the lease that it last loaded may be replaced.
func (f *Fencer) awaitFree(row LeaseRow) error {
	for {
		lease, err := row.Load()
		if err != nil || lease.Owner == "" || row.Ours(lease.Owner) {
			return err
		}
		if evicted, err := f.EvictIfAbandoned(row, lease); evicted || err != nil {
			return err
		}
	}
}

// EvictIfAbandoned fences the owner of a lease if it has gone silent. No controller is fenced in any other way.
// A short blocklist entry will do: a controller never uses a connection again once it was blocklisted.
func (f *Fencer) EvictIfAbandoned(leased Leased, lease Lease) (evicted bool, _ error) {
	if abandoned, err := leased.Abandoned(lease); !abandoned {
		return false, err
	}
	eviction, err := leased.Eviction()
	if err != nil {
		return false, err
	}
	started := f.now()
	target := record.Target{Client: record.Client{Address: lease.Owner}, Reason: eviction.Reason}
	if _, err := block(eviction.Image, target, eviction.Spec.ImagePath()); err != nil {
		return false, err
	}
	if err := cutOff(eviction.Image, lease.Owner); err != nil {
		return false, err
	}
	f.reportFence(eviction.Spec, target, started)
	return true, nil
}

// openImage is an image that a controller watches or has locked. Ceph keeps that lease, and no table does.
type openImage struct {
	volume      Volume
	spec        volume.Spec
	blocklisted bool
}

func (o openImage) Abandoned(lease Lease) (bool, error) {
	if o.blocklisted {
		return true, nil
	}
	return o.volume.Abandoned(lease.Owner)
}

func (o openImage) Eviction() (Eviction, error) {
	return Eviction{Image: o.volume, Spec: o.spec, Reason: "a controller went silent with the image open"}, nil
}
