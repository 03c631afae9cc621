package provision

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	sweepInterval = 5 * time.Second
	staleClaimAge = 40 * time.Second
)

func (p *Provisioner) keepSweepingClaims(ctx context.Context) {
	seen := map[claimRow]time.Time{}
	for ticks := time.Tick(sweepInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		// With no deadline, so that no two rounds share seen: each call to Ceph has a timeout of its own.
		if err := ceph.Do(ctx, p.client, nil, func(s *ceph.Session) error { return p.sweepClaims(s, seen) }); err != nil {
			slog.Debug("could not clear the claims that were left", "error", err)
		}
	}
}

// sweepClaims clears this controller's claims that an outage kept it from dropping, and those of dead controllers
// that nobody came for. Seen holds when each claim was first listed, as its owner's clock is not to be trusted.
func (p *Provisioner) sweepClaims(s *ceph.Session, seen map[claimRow]time.Time) error {
	claims, err := store.Claims.List(s, "", "", 0)
	if err != nil {
		return err
	}
	maps.DeleteFunc(seen, func(claim claimRow, _ time.Time) bool { return !slices.Contains(claims, claim) })
	var stale []claimRow
	for _, claim := range claims {
		switch first, known := seen[claim]; {
		case claim.Err != nil:
		case p.client.Owns(claim.Value.Address):
			if unlock, idle := p.names.TryLock(claim.Key); idle {
				p.dropClaim(claim, unlock)
			}
		case !known:
			seen[claim] = time.Now()
		case time.Since(first) > staleClaimAge:
			stale = append(stale, claim)
		}
	}
	// Each takes seconds, and this controller's own must not wait so long that it looks dead.
	for began := time.Now(); len(stale) > 0 && time.Since(began) < sweepInterval; stale = stale[1:] {
		err = errors.Join(err, unlessNotFound(p.sweepClaim(s, stale[0])))
	}
	return err
}

func (p *Provisioner) sweepClaim(s *ceph.Session, claim claimRow) error {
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
	blocklist, err := pool.Blocklist()
	if err != nil {
		return err
	}
	if blocklist.Listing(claim.Value.Address) != fence.Unlisted {
		return store.Claims.Drop(s, claim)
	}
	// The claim stays until the next round: whoever finds none does not wait for the map that has the fence.
	_, err = p.evictIfSilent(s, pool, name, claim)
	return err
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
