package backend

import (
	"maps"
	"reflect"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Order asks for a new volume.
type Order struct {
	Name  string
	Class volume.Class
	// Topologies holds the preferred segments, then the requisite ones.
	Topologies []volume.Segment
	Sizes      volume.SizeRange
	// MinSize is what the filesystem needs.
	MinSize int64
	Shared  bool
	// ReadOnly is set if no capability writes.
	ReadOnly bool
	// Mutable are the parameters of its VolumeAttributesClass.
	Mutable map[string]string

	// Source is opened through Sources only if the volume does not exist yet, as a retry may find the source deleted.
	Source  volume.Source
	Sources Sources
}

// Sources finds what a new volume is to be a copy of.
type Sources interface {
	// Open returns the volume to copy from, with the snapshot to copy. For a volume, only the snapshot's size is set.
	Open(*ceph.Session, volume.Source) (*state.Volume, volume.Snapshot, error)
	// Locate returns the id of the volume to copy from, or the zero id if there is none.
	Locate(*ceph.Session, volume.Source) (volume.ID, error)
}

// OpenSource opens the source of a volume that is to be in that place, and refuses one that cannot be copied there.
func (o Order) OpenSource(s *ceph.Session, into volume.Place) (*state.Volume, volume.Snapshot, error) {
	source, snapshot, err := o.Sources.Open(s, o.Source)
	if err != nil {
		return nil, snapshot, err
	}
	const across = "Ceph copies nothing between the two, so "
	switch from := source.ID.Place; {
	case from.OnCephFS() && !into.OnCephFS():
		err = volume.ErrInvalid.Errorf("the source is on CephFS, and this claim would be an RBD image: " + across +
			"use a class with fsName, or ask for ReadWriteMany or ReadOnlyMany where ceph.filesystem is set")
	case !from.OnCephFS() && into.OnCephFS():
		err = volume.ErrInvalid.Errorf("the source is an RBD image, and this claim would be on CephFS: " + across +
			"restore it to a ReadWriteOnce claim of a block class, and copy the files in a pod")
	case from.Cluster != into.Cluster:
		err = volume.ErrInvalid.Errorf("clusterID is %q, but a copy must stay in the cluster of its source, %q",
			into.Cluster, from.Cluster)
	case from.OnCephFS() && from.Pool != into.Pool:
		err = volume.ErrInvalid.Errorf("fsName is %q, but a copy must stay in the filesystem of its source",
			o.Class.FSName)
	}
	return source, snapshot, err
}

// CheckSame refuses an existing volume that has this order's name but differs from what the order asks for.
func (o Order) CheckSame(have, want volume.Spec) error {
	sameClass := reflect.DeepEqual(have.Layout, want.Layout) && reflect.DeepEqual(have.Node, want.Node) &&
		have.RetainFor == want.RetainFor && have.Tuning == want.Tuning &&
		have.Encrypted() == want.Encrypted() && have.Encryption.KMS == want.Encryption.KMS
	var differs string
	switch {
	case have.Name != want.Name:
		differs = "name"
	case !o.Sizes.Holds(have.Size):
		return volume.ErrExists.Errorf("volume %s already exists with %d bytes, outside the capacity_range asked for",
			have, have.Size)
	case have.Shared != want.Shared:
		differs = "access mode"
	case have.Source != want.Source:
		differs = "source"
	case !sameClass:
		differs = "class"
	case !maps.Equal(have.Topology, want.Topology) && !slices.ContainsFunc(o.Topologies, have.Topology.Covers):
		differs = "topology"
	default:
		return nil
	}
	return volume.ErrExists.Errorf("volume %s already exists with another %s", have, differs)
}

// SizeOfCopy picks the size of a volume whose source has that many bytes.
func (o Order) SizeOfCopy(sourceSize int64) (int64, error) {
	size, err := o.Sizes.Pick(o.MinSize, sourceSize)
	if err == nil && size < sourceSize {
		err = volume.ErrOutOfRange.Errorf("capacity_range allows %d bytes, "+
			"but a copy needs at least the %d of its source", size, sourceSize)
	}
	return size, err
}
