package catalog

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// PoolName is a pool of an entry of the cluster file.
type PoolName struct{ Cluster, Pool string }

// Claims sums up the sizes of volumes, by the pool that has their data.
type Claims struct {
	bytes map[PoolName]int64
	// counted keeps a volume that has several handles from counting twice.
	counted map[volume.ID]bool
}

// NewClaims returns an empty sum.
func NewClaims() *Claims { return &Claims{bytes: map[PoolName]int64{}, counted: map[volume.ID]bool{}} }

// Include has Room report on a pool even if no volume is in it.
func (c *Claims) Include(pool PoolName) { c.bytes[pool] += 0 }

// Add counts a volume. Pool is the present name of its image's pool.
func (c *Claims) Add(id volume.ID, pool string, spec volume.Spec) {
	if c.counted[id] || spec.IsView() {
		return
	}
	c.counted[id] = true
	c.Include(PoolName{id.Cluster, pool})
	data := PoolName{id.Cluster, cmp.Or(spec.DataPool(), pool)}
	c.bytes[data] += min(spec.Size, math.MaxInt64-c.bytes[data])
}

// SumClaims reads the record of every volume. It leaves out those that cannot be read, and includes the state pool.
func SumClaims(s *ceph.Session) (*Claims, error) {
	home, err := s.Client().Cluster("")
	if err != nil {
		return nil, err
	}
	claims, survey := NewClaims(), NewSurvey(s)
	claims.Include(PoolName{home.ID, s.Client().StatePool})
	_, err = walk(s, state.Volumes, "", Page{}, func(handle string) (bool, error) {
		_, err := survey.Try(handle, func() error {
			v, rec, err := Read(s, handle)
			if err == nil {
				claims.Add(v.ID, v.Pool.Name, rec.Spec)
			}
			return err
		})
		return true, err
	})
	return claims, err
}

// measured is a pool's room as one entry of the cluster file sees it.
type measured struct {
	ref  ceph.PoolRef
	room volume.PoolRoom
}

// Room asks Ceph how full the pools are. With an error, it returns those that it has figures for.
// Each cluster has a session of its own, so that a silent one does not use up the time of the others.
func (c *Claims) Room(ctx context.Context, client *ceph.Client) ([]volume.PoolRoom, error) {
	pools := map[string][]string{}
	for name := range c.bytes {
		pools[name.Cluster] = append(pools[name.Cluster], name.Pool)
	}
	clusters := slices.Sorted(maps.Keys(pools))
	found, failures := make([][]measured, len(clusters)), make([]error, len(clusters))
	var asking sync.WaitGroup
	for i, cluster := range clusters {
		asking.Go(func() { found[i], failures[i] = c.measure(ctx, client, cluster, pools[cluster]) })
	}
	asking.Wait()
	return merge(slices.Concat(found...)), errors.Join(failures...)
}

func (c *Claims) measure(ctx context.Context, client *ceph.Client, cluster string, pools []string) ([]measured, error) {
	slices.Sort(pools)
	return ceph.Run(ctx, client, nil, func(s *ceph.Session) (found []measured, failure error) {
		for _, pool := range pools {
			name := PoolName{cluster, pool}
			ref, room, err := roomIn(s, name)
			if errors.Is(err, volume.ErrUnavailable) {
				return found, err // its other pools would each wait as long
			}
			if err != nil {
				failure = err
				continue
			}
			room.Claimed = c.bytes[name]
			found = append(found, measured{ref, room})
		}
		return found, failure
	})
}

// merge lists each pool once. Several entries of the cluster file can be one Ceph, with a RADOS namespace each.
func merge(all []measured) (rooms []volume.PoolRoom) {
	position := map[ceph.PoolRef]int{}
	for _, m := range all {
		if i, listed := position[m.ref]; listed {
			rooms[i].Claimed += min(m.room.Claimed, math.MaxInt64-rooms[i].Claimed)
			continue
		}
		position[m.ref] = len(rooms)
		rooms = append(rooms, m.room)
	}
	return rooms
}

// RoomIn returns how full one pool is, without its claims.
func RoomIn(s *ceph.Session, name PoolName) (volume.PoolRoom, error) {
	_, room, err := roomIn(s, name)
	return room, err
}

func roomIn(s *ceph.Session, name PoolName) (ref ceph.PoolRef, room volume.PoolRoom, _ error) {
	link, err := s.Link(name.Cluster)
	if err != nil {
		return ref, room, err
	}
	pool, err := link.PoolNamed("the pool of a volume", name.Pool, "")
	if err != nil {
		return ref, room, err
	}
	ref, refErr := pool.Ref()
	usage, usageErr := pool.RecentUsage()
	room = volume.PoolRoom{Cluster: name.Cluster, Name: name.Pool, Stored: usage.Stored, Available: usage.Available}
	return ref, room, errors.Join(refErr, usageErr)
}
