package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	claimPatience = 5 * time.Second
	staleClaimAge = 40 * time.Second
	claimPoll     = 50 * time.Millisecond
)

// withName runs work while no other controller can create, remove or move the
// image of that name. Librbd does those by name and in several steps, so a
// stalled controller could otherwise hit a later image that has the same name.
// A claim is taken from its owner only by blocklisting the owner's connection.
func (p *Provisioner) withName(s *ceph.Session, pool *ceph.Pool, name string, work func(maintenance *ceph.Pool) error) error {
	key := nameKey(pool.Place, name)
	maintenance, err := store.MaintenancePool(s, pool.Place)
	if err != nil {
		return err
	}
	unlock, err := p.names.Lock(s.Context(), key)
	if err != nil {
		return err
	}
	defer func() { unlock() }()
	claim, err := p.claim(s, pool, name, maintenance)
	if err != nil {
		return err
	}
	switch err = work(maintenance); {
	case errors.Is(err, volume.ErrUnavailable):
		return err // a step may still land, so the claim stays
	case err == nil && p.running.Load():
		go p.dropClaim(claim, unlock) // the caller need not wait: if this fails, sweepClaims does it
		unlock = func() {}
		return nil
	}
	return cmp.Or(err, store.Claims.Drop(s, claim))
}

func (p *Provisioner) dropClaim(claim store.Row[store.Connection], done func()) {
	defer done()
	ctx, cancel := context.WithTimeout(context.Background(), pollTimeout)
	defer cancel()
	for ctx.Err() == nil && ceph.Do(ctx, p.client, nil, func(s *ceph.Session) error { return store.Claims.Drop(s, claim) }) != nil {
		time.Sleep(firstRetry)
	}
}

func nameKey(place volume.Place, name string) string {
	return fmt.Sprintf("%s/%d/%s/%s", place.Cluster, place.Pool, place.Namespace, name)
}

func parseNameKey(key string) (place volume.Place, name string, err error) {
	parts := strings.SplitN(key, "/", 4)
	if len(parts) != 4 {
		return place, "", fmt.Errorf("claim %q has no place and name", key)
	}
	place.Cluster, place.Namespace = parts[0], parts[2]
	place.Pool, err = strconv.ParseInt(parts[1], 10, 64)
	return place, parts[3], err
}

func (p *Provisioner) claim(s *ceph.Session, pool *ceph.Pool, name string, maintenance *ceph.Pool) (store.Row[store.Connection], error) {
	row := store.Row[store.Connection]{Key: nameKey(pool.Place, name)}
	for {
		// Stamped now, or others who have waited as long would take the new claim for as old as the last.
		claim, err := store.Claims.Replace(s, row, store.Connection{Address: maintenance.Address(), Since: time.Now().UTC()})
		if !errors.Is(err, fence.ErrConflict) {
			return claim, err
		}
		if row, err = p.outwait(s, pool, name, maintenance); err != nil {
			return row, err
		}
	}
}

// outwait returns the claim's row once it is free, ours, or its owner is fenced.
func (p *Provisioner) outwait(s *ceph.Session, pool *ceph.Pool, name string, maintenance *ceph.Pool) (store.Row[store.Connection], error) {
	var seen store.Connection
	var since time.Time
	for {
		row, err := store.Claims.Get(s, nameKey(pool.Place, name))
		if err != nil || !row.Exists() || row.Value.Address == maintenance.Address() {
			return row, err
		}
		if row.Value != seen {
			seen, since = row.Value, time.Now()
		}
		// The owner's stamp only shortens the wait: evicting early is safe.
		if max(time.Since(since), time.Since(seen.Since)) >= claimPatience {
			imageID, err := pool.ImageID(name)
			if err == nil {
				err = p.warden.Evict(store.At(s, pool, imageID), volume.Spec{Pool: pool.Name, Image: name},
					seen.Address, "a controller went silent while it created or moved the image")
			}
			if err == nil {
				err = maintenance.AwaitLatestMap()
			}
			return row, err
		}
		if err := s.Sleep(claimPoll, fmt.Sprintf("another controller, %s, to finish with image %s/%s", seen.Address, pool.Name, name)); err != nil {
			return row, err
		}
	}
}

// sweepClaims clears the claims of controllers that died after the work was done, so that nobody came for them.
// Seen holds when each claim was first listed, as its owner's clock is not to be trusted.
func (p *Provisioner) sweepClaims(s *ceph.Session, seen map[store.Row[store.Connection]]time.Time) error {
	claims, err := store.Claims.List(s, "", "", 0)
	if err != nil {
		return err
	}
	maps.DeleteFunc(seen, func(claim store.Row[store.Connection], _ time.Time) bool { return !slices.Contains(claims, claim) })
	for _, claim := range claims {
		if first, known := seen[claim]; !known && claim.Err == nil {
			seen[claim] = time.Now()
		} else if known && time.Since(first) > staleClaimAge {
			err = errors.Join(err, unlessNotFound(p.sweepClaim(s, claim)))
		}
	}
	return err
}

func (p *Provisioner) sweepClaim(s *ceph.Session, claim store.Row[store.Connection]) error {
	place, name, err := parseNameKey(claim.Key)
	if err != nil {
		return err
	}
	if imageID, isPurge := strings.CutPrefix(name, purgePrefix); isPurge {
		if v, _, err := load(s, volume.ID{Place: place, Image: imageID}); v != nil || err != nil {
			return err
		}
		return store.Claims.Drop(s, claim)
	}
	link, err := s.Link(place.Cluster)
	if err != nil {
		return err
	}
	pool, err := link.Pool(place)
	if err != nil {
		return err
	}
	return p.withName(s, pool, name, func(*ceph.Pool) error { return nil })
}
