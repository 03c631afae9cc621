package ceph

import (
	"sync"
	"sync/atomic"
)

// PoolRef names a pool and RADOS namespace in a way that does not depend on any cluster file.
type PoolRef struct {
	FSID      string `json:"fsid"`
	ID        int64  `json:"id"`
	Name      string `json:"name"`
	Namespace string `json:"namespace,omitempty"`
}

// Ref asks Ceph nothing: the connection has the maps.
func (p *Pool) Ref() (PoolRef, error) {
	fsid, err := p.Link.rados.GetFSID()
	ref := PoolRef{FSID: fsid, ID: p.Place.Pool, Name: p.Name, Namespace: p.Place.Namespace}
	return ref, p.Link.explain(err, "read the cluster's fsid")
}

// Same also holds for a pool that was renamed, and for one that was lost and created again under its name.
func (r PoolRef) Same(other PoolRef) bool {
	return r.FSID == other.FSID && r.Namespace == other.Namespace && (r.ID == other.ID || r.Name == other.Name)
}

func (r PoolRef) String() string {
	if r.Namespace == "" {
		return r.Name
	}
	return r.Name + "/" + r.Namespace
}

// StateCache is what package state remembers about the state pool from one session to the next.
type StateCache struct {
	// Pool is the state pool as it was last seen.
	Pool atomic.Pointer[PoolRef]
	// Unmarked holds, by volume id, whether this state pool lists a volume that has no mark and may be used.
	Unmarked sync.Map
}
