package lease

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/stopwatch"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	sweepInterval = 5 * time.Second
	staleAfter    = 40 * time.Second
)

// sweeper clears two kinds of lease: this controller's that an outage kept it from dropping, and those of dead
// controllers that no other has taken over.
type sweeper struct {
	keeper *Keeper
	ages   stopwatch.Rounds[storedLease]
}

// Sweep clears the leases that were left behind, until ctx ends.
func (k *Keeper) Sweep(ctx context.Context) {
	w := &sweeper{keeper: k}
	for ticks := time.Tick(sweepInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		// A deadline would let two rounds run at once. Each call to Ceph has a timeout of its own.
		if err := ceph.Do(ctx, k.Client, nil, w.round); err != nil {
			slog.Debug("could not clear the leases that were left", "error", err)
		}
	}
}

func (w *sweeper) round(s *ceph.Session) error {
	leases, err := state.Leases.List(s, "", "", 0)
	if err != nil {
		return err
	}
	w.ages.Begin(time.Now())
	var stale []storedLease
	for _, lease := range leases {
		switch {
		case lease.Err != nil:
		case s.Client().Owns(lease.Value.Owner):
			if unlock, idle := w.keeper.held.TryLock(lease.Key); idle {
				w.keeper.drop(lease, unlock)
			}
		case w.ages.Observe(lease) > staleAfter:
			stale = append(stale, lease)
		}
	}
	// Shuffle, so that a lease in a pool that is down does not come first in every round.
	rand.Shuffle(len(stale), func(i, j int) { stale[i], stale[j] = stale[j], stale[i] })
	began := time.Now()
	for _, lease := range stale {
		// Clearing one takes seconds, so end the round in time. If this controller's own leftover leases waited
		// longer, other controllers would take it for dead.
		if time.Since(began) >= sweepInterval {
			break
		}
		err = errors.Join(err, volume.IgnoreNotFound(w.clear(s, lease)))
	}
	return err
}

func (w *sweeper) clear(s *ceph.Session, lease storedLease) error {
	place, name, err := parseKey(lease.Key)
	if err != nil {
		return err
	}
	if imageID, isWork := strings.CutPrefix(name, workPrefix); isWork {
		// While work is left, whoever comes to do it takes the lease.
		_, rec, err := state.Lookup(s, volume.ID{Place: place, Image: imageID})
		workLeft := rec != nil && (rec.Flatten || rec.Phase == record.Purging)
		if err != nil || workLeft {
			return err
		}
		return state.Leases.Drop(s, lease)
	}
	if fenced, err := w.fence(s, lease, place, name); !fenced {
		return err
	}
	return state.Leases.Drop(s, lease)
}

// fence reports whether the owner of a lease on a name is blocklisted, now or from before.
func (w *sweeper) fence(s *ceph.Session, lease storedLease, place volume.Place, name string) (bool, error) {
	pool, err := s.Pool(place)
	if err != nil {
		return false, err
	}
	blocklist, err := pool.Link.Blocklist()
	if err != nil {
		return false, err
	}
	if _, listed := blocklist[lease.Value.Owner]; listed {
		return true, nil
	}
	return w.keeper.Fencer.EvictIfAbandoned(&row{session: s, pool: pool, name: name, loaded: lease}, lease.Value)
}
