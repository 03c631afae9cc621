package cephcsi

import (
	"errors"
	"slices"
	"sync"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// cephFSPlaces has the volume.Place of each Handle that was found on CephFS, which never changes. It spares later calls
// the pool that has the filesystem's number, which may be down or closed to the key.
var cephFSPlaces sync.Map

// Place returns where the handle leads, as far as this process knows. It does not ask Ceph.
func (h Handle) Place() volume.Place {
	known, _ := cephFSPlaces.Load(h)
	if place, onCephFS := known.(volume.Place); onCephFS {
		return place
	}
	return volume.Place{Cluster: h.Cluster, Pool: h.Pool}
}

// find returns the entry of a handle, whose number may be a pool's or a filesystem's. Its uuid is in one of the two at
// most. The pool comes first, so that an image that exists needs nothing of CephFS or of the state pool.
func (j journal) find(s *ceph.Session, handle Handle) (*entry, error) {
	if place := handle.Place(); place.OnCephFS() {
		return j.readAt(s, handle, place)
	}
	inPool, poolErr := j.readInPool(s, handle)
	if poolErr == nil {
		var imageID string
		if inPool.Name == "" {
			imageID, poolErr = rbd.In(inPool.Pool).ImageID(inPool.Image)
		}
		if inPool.Name != "" || imageID != "" {
			return inPool, nil
		}
	}
	bound, err := j.readBound(s, handle)
	switch {
	case bound != nil || err != nil:
		return bound, err
	case errors.Is(poolErr, volume.ErrUnavailable), errors.Is(poolErr, ceph.ErrUnknownCluster):
		return nil, poolErr
	}
	inFilesystem, fsErr := j.readInFilesystem(s, handle)
	switch {
	case fsErr == nil && inFilesystem.Name != "":
		return inFilesystem, nil
	case errors.Is(fsErr, volume.ErrDenied) && !holdsNoImages(s, handle):
		// A key for RBD alone must be able to say that an image is gone. It has never served this handle on CephFS,
		// or that would be bound.
	case volume.IgnoreNotFound(fsErr) != nil:
		return nil, fsErr
	case fsErr == nil && holdsNoImages(s, handle):
		return inFilesystem, nil // whether the key may read that pool does not matter
	}
	return inPool, poolErr
}

// findOnCephFS is find for a handle whose PV says that it is on CephFS.
func (j journal) findOnCephFS(s *ceph.Session, handle Handle) (*entry, error) {
	if bound, err := j.readBound(s, handle); bound != nil || err != nil {
		return bound, err
	}
	return j.readInFilesystem(s, handle)
}

// readBound returns the entry of a handle that Palisade has served on CephFS, or nil.
func (j journal) readBound(s *ceph.Session, handle Handle) (*entry, error) {
	row, err := state.Bindings.Get(s, handle.String())
	if err != nil || !row.Value.Volume.OnCephFS() {
		return nil, err
	}
	cephFSPlaces.Store(handle, row.Value.Volume.Place)
	return j.readAt(s, handle, row.Value.Volume.Place)
}

func (j journal) readAt(s *ceph.Session, handle Handle, place volume.Place) (*entry, error) {
	pool, err := s.Pool(place)
	if err != nil {
		return nil, err
	}
	return j.read(pool, handle)
}

func (j journal) readInPool(s *ceph.Session, handle Handle) (*entry, error) {
	link, err := s.Link(handle.Cluster)
	if err != nil {
		return nil, err
	}
	place := volume.Place{Cluster: handle.Cluster, Pool: handle.Pool, Namespace: link.Cluster().Namespace}
	return j.readAt(s, handle, place)
}

func (j journal) readInFilesystem(s *ceph.Session, handle Handle) (*entry, error) {
	link, err := s.LinkFor(volume.CephFS, handle.Cluster)
	if err != nil {
		return nil, err
	}
	fs, err := cephfs.WithID(link, handle.Pool)
	if err != nil {
		return nil, err
	}
	pool, err := fs.RecordPool()
	if err != nil {
		return nil, err
	}
	found, err := j.read(pool, handle)
	if err == nil && found.Name != "" {
		cephFSPlaces.Store(handle, pool.Place)
	}
	return found, err
}

// holdsNoImages reports whether the pool of the handle's number is known to be for something else than RBD.
func holdsNoImages(s *ceph.Session, handle Handle) bool {
	pool, err := s.Pool(volume.Place{Cluster: handle.Cluster, Pool: handle.Pool})
	if err != nil {
		return false
	}
	pools, _ := pool.Link.Pools()
	return slices.ContainsFunc(pools, func(info ceph.PoolInfo) bool {
		forOthers := len(info.Applications) > 0 && !slices.Contains(info.Applications, "rbd")
		return info.Name == pool.Name && (info.Erasure || forOthers)
	})
}
