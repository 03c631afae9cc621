package provision

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	sweepInterval = 5 * time.Second
	staleClaimAge = 40 * time.Second
)

// sighting is what the sweep remembers of another controller's claim.
type sighting struct {
	// first is by this controller's clock, as the owner's is not to be trusted.
	first  time.Time
	fenced bool
}

func (p *Provisioner) keepSweepingClaims(ctx context.Context) {
	seen := map[claimRow]*sighting{}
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
// that nobody came for.
func (p *Provisioner) sweepClaims(s *ceph.Session, seen map[claimRow]*sighting) error {
	claims, err := state.Claims.List(s, "", "", 0)
	if err != nil {
		return err
	}
	maps.DeleteFunc(seen, func(claim claimRow, _ *sighting) bool { return !slices.Contains(claims, claim) })
	var stale []claimRow
	for _, claim := range claims {
		switch {
		case claim.Err != nil:
		case p.client.Owns(claim.Value.Address):
			if unlock, idle := p.names.TryLock(claim.Key); idle {
				p.dropClaim(claim, unlock)
			}
		case seen[claim] == nil:
			seen[claim] = &sighting{first: time.Now()}
		case time.Since(seen[claim].first) > staleClaimAge:
			stale = append(stale, claim)
		}
	}
	// One in a pool that is down must not come first in every round.
	rand.Shuffle(len(stale), func(i, j int) { stale[i], stale[j] = stale[j], stale[i] })
	// Each takes seconds, and this controller's own must not wait so long that it looks dead.
	for began := time.Now(); len(stale) > 0 && time.Since(began) < sweepInterval; stale = stale[1:] {
		err = errors.Join(err, volume.IgnoreNotFound(p.sweepClaim(s, stale[0], seen[stale[0]])))
	}
	return err
}

func (p *Provisioner) sweepClaim(s *ceph.Session, claim claimRow, seen *sighting) error {
	place, name, err := parseNameKey(claim.Key)
	if err != nil {
		return err
	}
	if imageID, isLong := strings.CutPrefix(name, longPrefix); isLong {
		// While work is left, whoever comes to do it takes the claim.
		_, rec, err := load(s, volume.ID{Place: place, Image: imageID})
		if err != nil || rec != nil && (rec.Flatten || rec.Phase == record.Purging) {
			return err
		}
		return state.Claims.Drop(s, claim)
	}
	// A fenced owner's claim stays for a round: whoever finds none does not wait for the map that has the fence.
	if seen.fenced {
		return state.Claims.Drop(s, claim)
	}
	link, err := s.Link(place.Cluster)
	if err != nil {
		return err
	}
	pool, err := link.Pool(place)
	if err != nil {
		return err
	}
	blocklist, err := pool.Link.Blocklist()
	if err != nil {
		return err
	}
	if seen.fenced = record.StatusIn(blocklist, claim.Value.Address, time.Now()) != record.Unlisted; !seen.fenced {
		seen.fenced, err = p.evictIfSilent(s, pool, name, claim)
	}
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
