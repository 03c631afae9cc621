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
		err = errors.Join(err, w.clear(s, lease))
	}
	return err
}

// clear fences the owner of a stale lease if that is silent, and drops a lease whose owner is blocklisted.
func (w *sweeper) clear(s *ceph.Session, lease storedLease) error {
	place, name, err := parseKey(lease.Key)
	if err != nil {
		return err
	}
	pool, err := s.Pool(place)
	if errors.Is(err, volume.ErrNotFound) {
		return state.Leases.Drop(s, lease)
	}
	if err != nil {
		return err
	}
	stale := &row{session: s, pool: pool, name: name, loaded: lease}
	if imageID, isWork := strings.CutPrefix(name, workPrefix); isWork {
		stale.workedOn = state.At(s, pool, imageID)
		// While work is left, whoever comes to do it takes the lease.
		rec, err := stale.workedOn.Load()
		workLeft := rec != nil && (rec.Flatten || rec.Phase == record.Purging)
		if volume.IgnoreNotFound(err) != nil || workLeft {
			return err
		}
	}
	blocklist, err := pool.Link.Blocklist()
	if err != nil {
		return err
	}
	if _, listed := blocklist[lease.Value.Owner]; listed {
		return state.Leases.Drop(s, lease)
	}
	// The next round drops it. A controller of release 0.1 that finds no lease does not wait for the new OSD map.
	_, err = w.keeper.Fencer.EvictIfAbandoned(stale, lease.Value)
	return err
}
