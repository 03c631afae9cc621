// Package lease keeps the controllers' leases on images in the state pool.
// Package fencing has the rules for taking one.
package lease

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/keyed"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// workPrefix marks the lease on a purge or flatten. No image's name has a colon. Release 0.1 uses the same prefix.
	workPrefix = "purge:"

	dropTimeout = 20 * time.Second
	dropRetry   = time.Second
)

// Keeper takes and drops the leases of one controller.
type Keeper struct {
	Client *ceph.Client
	Fencer *fencing.Fencer

	// held has the key of each lease that this controller has, waits for, or is dropping.
	held keyed.Mutex
}

// Work changes images through the pool that it is given, which is on the lease's connection.
type Work func(maintenance *ceph.Pool) error

// WithName runs work while no other controller can create, remove or move the image of that name. Librbd does those
// by name and in several steps, so a stalled controller could otherwise hit a later image that has the same name.
func (k *Keeper) WithName(s *ceph.Session, pool *ceph.Pool, name string, work Work) error {
	return k.with(&row{session: s, pool: pool, name: name, asked: time.Now()}, work)
}

// AsOnlyWorker runs a purge or flatten, or returns ErrOtherWorker. Librbd would hand the image's lock to a second
// purger in the middle of the removal, and then abort the first's process. A second flattener would wait for the
// first, and could not be cut short.
func (k *Keeper) AsOnlyWorker(v *state.Volume, work Work) error {
	return k.with(&row{session: v.Session, pool: v.Pool, name: workPrefix + v.ID.Image, workedOn: v}, work)
}

func (k *Keeper) with(r *row, work Work) (err error) {
	r.maintenance, err = state.MaintenancePool(r.session, r.pool.Place)
	if err != nil {
		return err
	}
	r.loaded.Key = Key(r.pool.Place, r.name)
	unlock, err := k.held.Lock(r.session.Context(), r.loaded.Key)
	if err != nil {
		return err
	}
	// However work ends, no step of it can still land: the maintenance connection waits for each answer.
	defer func() { k.drop(r.saved, unlock) }()
	if err := k.Fencer.Acquire(r, r.maintenance.Link.Address()); err != nil {
		return err
	}
	return work(r.maintenance)
}

// drop releases a lease in the background, even if the caller's session has ended. If it fails, Sweep drops the lease.
func (k *Keeper) drop(lease storedLease, unlock func()) {
	done := k.Client.Linger()
	go func() {
		defer done()
		defer unlock()
		ctx, cancel := context.WithTimeout(context.Background(), dropTimeout)
		defer cancel()
		for lease.Exists() && ctx.Err() == nil {
			if ceph.Do(ctx, k.Client, nil, func(s *ceph.Session) error { return state.Leases.Drop(s, lease) }) == nil {
				return
			}
			time.Sleep(dropRetry)
		}
	}()
}

// Key names an image among all clusters and pools.
func Key(place volume.Place, name string) string {
	return fmt.Sprintf("%s/%d/%s/%s", place.Cluster, place.Pool, place.Namespace, name)
}

func parseKey(key string) (place volume.Place, name string, err error) {
	parts := strings.SplitN(key, "/", 4)
	if len(parts) != 4 {
		return place, "", fmt.Errorf("lease %q has no place and name", key)
	}
	place.Cluster, place.Namespace = parts[0], parts[2]
	place.Pool, err = strconv.ParseInt(parts[1], 10, 64)
	return place, parts[3], err
}
