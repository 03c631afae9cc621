package catalog

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"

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
	if c.counted[id] {
		return
	}
	c.counted[id] = true
	c.Include(PoolName{id.Cluster, pool})
	data := PoolName{id.Cluster, cmp.Or(spec.Layout.DataPool, pool)}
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

// Room asks Ceph how full the pools are. With an error, it returns those that it has figures for.
func (c *Claims) Room(s *ceph.Session) (rooms []volume.PoolRoom, _ error) {
	names := slices.SortedFunc(maps.Keys(c.bytes), func(a, b PoolName) int {
		return cmp.Or(cmp.Compare(a.Cluster, b.Cluster), cmp.Compare(a.Pool, b.Pool))
	})
	// Several entries of the cluster file can be one Ceph, with a RADOS namespace each.
	position := map[ceph.PoolRef]int{}
	failed := map[string]error{}
	for _, name := range names {
		if errors.Is(failed[name.Cluster], volume.ErrUnavailable) {
			continue // its other pools would each wait as long
		}
		ref, room, err := roomIn(s, name)
		if err != nil {
			failed[name.Cluster] = err
			continue
		}
		if _, listed := position[ref]; !listed {
			position[ref] = len(rooms)
			rooms = append(rooms, room)
		}
		claimed := &rooms[position[ref]].Claimed
		*claimed += min(c.bytes[name], math.MaxInt64-*claimed)
	}
	return rooms, errors.Join(slices.Collect(maps.Values(failed))...)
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
