package lease

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Most leases on a name end before their owner's next heartbeat, so poll for this long before checking the owner.
	briefName = time.Second
	namePoll  = 50 * time.Millisecond
	// BriefWork is how long most purges and flattens take, so another controller's is left alone for that long.
	BriefWork = 5 * time.Second
)

// ErrOtherWorker says to try again after BriefWork.
var ErrOtherWorker = errors.New("another controller is purging or flattening the image")

type storedLease = state.Row[fencing.Lease]

// row is one key of the table of leases, as a fencing.LeaseRow.
type row struct {
	session           *ceph.Session
	pool, maintenance *ceph.Pool
	name              string
	// workedOn is set for a purge or flatten. Those can take long, so nobody waits for one.
	workedOn *state.Volume
	// asked is when the caller began to wait for a name.
	asked time.Time

	loaded storedLease
	// saved is this controller's lease, if that may have been stored.
	saved storedLease
}

func (r *row) Load() (_ fencing.Lease, err error) {
	r.loaded, err = state.Leases.Get(r.session, r.loaded.Key)
	return r.loaded.Value, err
}

func (r *row) Save(lease fencing.Lease) error {
	saved, err := state.Leases.Replace(r.session, r.loaded, lease)
	if !errors.Is(err, volume.ErrConflict) {
		r.saved = saved
	}
	return err
}

func (r *row) Ours(owner entity.Address) bool { return r.session.Client().Owns(owner) }

func (r *row) AwaitLatestMap() error { return r.maintenance.Link.AwaitLatestMap() }

func (r *row) Abandoned(lease fencing.Lease) (bool, error) {
	if r.workedOn != nil {
		abandoned, err := r.workAbandoned(lease)
		if !abandoned {
			return false, cmp.Or(err, ErrOtherWorker)
		}
		return true, nil
	}
	if time.Since(r.asked) < briefName {
		return false, r.session.Sleep(namePoll, r.awaiting(lease))
	}
	return r.ownerSilent(lease)
}

// workAbandoned leaves a live worker alone however long it takes, as a large image takes long.
func (r *row) workAbandoned(lease fencing.Lease) (bool, error) {
	if time.Since(lease.Since).Abs() < BriefWork {
		return false, nil
	}
	// A controller of release 0.1 has no heartbeat here, so its answer to a ping is the only sign that it is alive.
	_, answers, err := r.workedOn.PingClient(lease.Owner)
	if answers || volume.IgnoreNotFound(err) != nil {
		return false, err
	}
	return r.ownerSilent(lease)
}

// ownerSilent waits to see whether the owner has stopped its heartbeat, and the lease still stands after that.
func (r *row) ownerSilent(lease fencing.Lease) (bool, error) {
	silent, err := state.ControllerSilent(r.session, r.pool.Place.Cluster, lease.Owner, r.awaiting(lease))
	if !silent {
		return false, err
	}
	current, err := state.Leases.Get(r.session, r.loaded.Key)
	return err == nil && current == r.loaded, err
}

func (r *row) Eviction() (fencing.Eviction, error) {
	eviction := fencing.Eviction{Spec: volume.Spec{Pool: r.pool.Name, Image: r.image()}}
	if r.workedOn != nil {
		eviction.Image, eviction.Reason = r.workedOn, "a controller went silent while it purged or flattened the image"
		return eviction, nil
	}
	imageID, err := rbd.In(r.pool).ImageID(r.name)
	eviction.Image = state.At(r.session, r.pool, imageID)
	eviction.Reason = "a controller went silent while it created or moved the image"
	return eviction, err
}

// image returns the image's name or, for a purge or flatten, its id.
func (r *row) image() string { return strings.TrimPrefix(r.name, workPrefix) }

func (r *row) awaiting(lease fencing.Lease) string {
	return fmt.Sprintf("another controller, %s, to finish with image %s/%s", lease.Owner, r.pool.Name, r.image())
}
