package controller

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// roomTimeout is well within the time that Prometheus gives a scrape.
	roomTimeout = 3 * time.Second
	sumTimeout  = 5 * time.Minute
	// After a sum, the controller rests for this many times as long as the sum took, within the two bounds.
	restFactor                = 100
	shortestRest, longestRest = 5 * time.Second, 30 * time.Minute
)

// claimSums keeps the sum of the volumes' sizes. Making it reads every record, so it is made only while somebody asks.
type claimSums struct {
	latest atomic.Pointer[catalog.Claims]
	// busy is set during a sum and the rest that follows it.
	busy atomic.Bool
}

func (c *claimSums) renew(client *ceph.Client) {
	if c.busy.Swap(true) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), sumTimeout)
		defer cancel()
		started := time.Now()
		claims, err := ceph.Run(ctx, client, nil, catalog.SumClaims)
		rest := min(max(restFactor*time.Since(started), shortestRest), longestRest)
		if err == nil {
			c.latest.Store(claims)
		} else {
			slog.Debug("could not sum up the volumes' sizes", "error", err)
			rest = min(rest, time.Minute)
		}
		time.AfterFunc(rest, func() { c.busy.Store(false) })
	}()
}

// Room returns how full the driver's pools are. It returns none at the first call, and while Ceph does not answer.
func (s *Service) Room() []volume.PoolRoom {
	if s.Ready() != nil {
		return nil
	}
	s.claims.renew(s.ceph)
	claims := s.claims.latest.Load()
	if claims == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), roomTimeout)
	defer cancel()
	rooms, err := claims.Room(ctx, s.ceph)
	if err != nil {
		slog.Debug("could not read how full every pool is", "error", err)
	}
	return rooms
}

// warnIfTooLarge reports a volume that its pool could not hold. It is made all the same, as images are thin.
// The caller need not wait for this.
func (s *Service) warnIfTooLarge(about Warning, cluster string, spec volume.Spec) {
	ctx, cancel := context.WithTimeout(context.Background(), upkeepTimeout)
	defer cancel()
	s.sizeChecks.Lock()
	defer s.sizeChecks.Unlock()
	pool := catalog.PoolName{Cluster: cluster, Pool: cmp.Or(spec.DataPool(), spec.Pool)}
	room, err := ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (volume.PoolRoom, error) {
		return catalog.RoomIn(session, pool)
	})
	// A volume that is being grown may itself be what the pool holds.
	limit := room.Available
	if about.Handle != "" {
		limit = room.Size()
	}
	if err != nil || spec.Size <= limit || spec.IsView() {
		return
	}
	about.Reason = ExceedsPool
	about.Message = fmt.Sprintf("volume %s has %s, and pool %s has only %s free: it takes space as it is written, "+
		"and once the pool is full, the writes of all its volumes wait",
		spec, volume.RoughSize(spec.Size), room.Name, volume.RoughSize(room.Available))
	slog.Warn("a volume is larger than its pool's free space", "volume", spec.ImagePath(), "detail", about.Message)
	if s.onWarning != nil {
		s.onWarning(about)
	}
}

func (s *Service) warnIfGrownTooLarge(handle string) {
	ctx, cancel := context.WithTimeout(context.Background(), upkeepTimeout)
	defer cancel()
	grown, err := ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (catalog.Entry, error) {
		v, rec, err := catalog.Read(session, handle)
		if err == nil {
			v.Pool.Link.ForgetSpace()
		}
		return catalog.Entry{Volume: v, Record: rec}, err
	})
	if err == nil {
		s.warnIfTooLarge(Warning{Handle: handle}, grown.Volume.ID.Cluster, grown.Record.Spec)
	}
}
