package provision

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Most claims end within briefClaim, which is sooner than their owners can be seen to live.
	briefClaim = time.Second
	claimPoll  = 50 * time.Millisecond
)

type claimRow = state.Row[state.Connection]

func nameKey(place volume.Place, name string) string {
	return fmt.Sprintf("%s/%d/%s/%s", place.Cluster, place.Pool, place.Namespace, name)
}

// withName runs work while no other controller can create, remove or move the
// image of that name. Librbd does those by name and in several steps, so a
// stalled controller could otherwise hit a later image that has the same name.
func (p *Provisioner) withName(s *ceph.Session, pool *ceph.Pool, name string, work func(maintenance *ceph.Pool) error) error {
	began := time.Now()
	outwait := func(claim claimRow) (free bool, err error) {
		if time.Since(began) < briefClaim {
			return false, s.Sleep(claimPoll, awaitingOwner(claim, pool, name))
		}
		return p.evictIfSilent(s, pool, name, claim)
	}
	return p.withClaim(s, pool, name, outwait, work)
}

// withClaim runs work under a claim. Contest is called with another controller's, until it reports that to be free.
func (p *Provisioner) withClaim(s *ceph.Session, pool *ceph.Pool, name string,
	contest func(claimRow) (free bool, err error), work func(maintenance *ceph.Pool) error,
) error {
	maintenance, err := state.MaintenancePool(s, pool.Place)
	if err != nil {
		return err
	}
	claim := claimRow{Key: nameKey(pool.Place, name)}
	unlock, err := p.names.Lock(s.Context(), claim.Key)
	if err != nil {
		return err
	}
	// However work ends, no step of it can still land: the maintenance connection waits for each answer.
	var own claimRow
	defer func() { p.dropClaim(own, unlock) }()
	for {
		own, err = state.Claims.Replace(s, claim, state.Connection{Address: maintenance.Link.Address(), Since: time.Now().UTC()})
		if err == nil {
			return work(maintenance)
		}
		if !errors.Is(err, volume.ErrConflict) {
			return err
		}
		own = claimRow{}
		if claim, err = p.awaitFree(s, claim.Key, contest); err != nil {
			return err
		}
	}
}

// awaitFree returns a claim once it may be replaced. One of this controller's is left over, as the caller has the name's lock.
func (p *Provisioner) awaitFree(s *ceph.Session, key string, contest func(claimRow) (bool, error)) (claimRow, error) {
	for {
		claim, err := state.Claims.Get(s, key)
		if err != nil || !claim.Exists() || p.client.Owns(claim.Value.Address) {
			return claim, err
		}
		if free, err := contest(claim); free || err != nil {
			return claim, err
		}
	}
}

// dropClaim does not hold up the caller, and does not end with it. If it fails, sweepClaims does it.
func (p *Provisioner) dropClaim(claim claimRow, unlock func()) {
	done := p.client.Linger()
	go func() {
		defer done()
		defer unlock()
		ctx, cancel := context.WithTimeout(context.Background(), pollTimeout)
		defer cancel()
		drop := func(s *ceph.Session) error { return state.Claims.Drop(s, claim) }
		for claim.Exists() && ctx.Err() == nil && ceph.Do(ctx, p.client, nil, drop) != nil {
			time.Sleep(firstRetry)
		}
	}()
}

func awaitingOwner(claim claimRow, pool *ceph.Pool, name string) string {
	return fmt.Sprintf("another controller, %s, to finish with image %s/%s", claim.Value.Address, pool.Name, name)
}

// evictIfSilent frees the claim to a name, if its owner has died.
func (p *Provisioner) evictIfSilent(s *ceph.Session, pool *ceph.Pool, name string, claim claimRow) (free bool, err error) {
	if silent, err := ownerIsSilent(s, pool, name, claim); !silent {
		return false, err
	}
	imageID, err := rbd.In(pool).ImageID(name)
	if err == nil {
		err = p.evictOwner(state.At(s, pool, imageID), name, claim, "a controller went silent while it created or moved the image")
	}
	return err == nil, err
}

// ownerIsSilent waits to see whether a claim's owner has stopped work and left the claim.
func ownerIsSilent(s *ceph.Session, pool *ceph.Pool, name string, claim claimRow) (bool, error) {
	if atWork, err := state.AtWork(s, pool.Place.Cluster, claim.Value.Address, awaitingOwner(claim, pool, name)); atWork || err != nil {
		return false, err
	}
	current, err := state.Claims.Get(s, claim.Key)
	return err == nil && current == claim, err
}

// evictOwner is the only way to take a claim from another controller, which may be frozen in the middle of a step.
func (p *Provisioner) evictOwner(v *state.Volume, name string, claim claimRow, reason string) error {
	maintenance, err := v.Maintenance()
	if err != nil {
		return err
	}
	if err := p.fencer.Evict(v, volume.Spec{Pool: v.Pool.Name, Image: name}, claim.Value.Address, reason); err != nil {
		return err
	}
	return maintenance.Link.AwaitLatestMap()
}
