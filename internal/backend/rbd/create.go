package rbd

import (
	"cmp"
	"errors"
	"slices"
	"syscall"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// creator makes images.
type creator struct {
	Config
	snapshots *snapshotter
	trash     trash
}

// create makes the volume, or returns the one that the same order made before.
func (c creator) create(s *ceph.Session, order backend.Order) (volume.ID, volume.Spec, error) {
	pool, spec, err := place(s, order)
	if err != nil {
		return volume.ID{}, volume.Spec{}, err
	}
	var v *state.Volume
	var rec *record.Record
	err = c.Leases.WithName(s, pool, spec.Image, func(maintenance *ceph.Pool) error {
		v, rec, err = c.existing(s, pool, maintenance, order, spec)
		switch {
		case err != nil:
			return err
		case rec != nil:
			if err := order.CheckSame(rec.Spec, spec); err != nil {
				return err
			}
			return list(s, v.ID)
		}
		v, rec, err = c.make(s, pool, maintenance, order, spec)
		return err
	})
	if err == nil && rec.Parent != nil {
		err = c.finishClone(v, rec)
	}
	if err != nil {
		return volume.ID{}, volume.Spec{}, err
	}
	return v.ID, rec.Spec, nil
}

func list(s *ceph.Session, id volume.ID) error {
	return state.Volumes.Put(s, id.String(), state.Listed{})
}

// place picks the pool, and returns what the volume is to be.
func place(s *ceph.Session, order backend.Order) (*ceph.Pool, volume.Spec, error) {
	class := order.Class
	placement, err := class.Place(order.Topologies)
	if err != nil {
		return nil, volume.Spec{}, err
	}
	link, err := s.Link(class.ClusterID)
	if err != nil {
		return nil, volume.Spec{}, err
	}
	namespace, image := link.Cluster().Namespace, volume.CephName(class.NamePrefix, order.Name)
	// An earlier try may have preferred another segment.
	// Keep the volume that it made, if that segment is still allowed.
	// A pool with a prefix is not asked: it may be on one node, and would not answer while that is down.
	for _, segment := range order.Topologies {
		other, err := class.Place([]volume.Segment{segment})
		if err != nil || other.Pool == placement.Pool || class.PoolPrefix != "" {
			continue
		}
		pool, err := link.PoolNamed("pool", other.Pool, namespace)
		if err != nil {
			continue
		}
		id, err := rbd.In(pool).ImageID(image)
		if err != nil {
			return nil, volume.Spec{}, err
		}
		if id != "" {
			placement = other
			break
		}
	}
	pool, err := link.PoolNamed("pool", placement.Pool, namespace)
	err = class.ExplainMissingPool(placement, err)
	if err == nil && placement.DataPool != "" {
		_, err = link.PoolNamed("dataPool", placement.DataPool, namespace)
	}
	spec := volume.Spec{
		Name: order.Name, Pool: placement.Pool, Image: image, Shared: order.Shared,
		Source: order.Source, Topology: placement.Topology, Encryption: class.Encryption,
		RetainFor: class.RetainFor, Node: class.Node, Claim: class.Claim, Tuning: volume.Tuning{Limits: class.Limits},
		Layout: volume.Layout{
			Features: class.ImageFeatures(order.Shared), DataPool: placement.DataPool, Striping: class.Striping,
		},
	}
	if err == nil {
		err = spec.Modify(order.Mutable)
	}
	return pool, spec, err
}

// existing returns the live volume of that name, or frees the name and returns nil.
func (c creator) existing(
	s *ceph.Session, pool, maintenance *ceph.Pool, order backend.Order, spec volume.Spec,
) (*state.Volume, *record.Record, error) {
	imageID, err := rbd.In(pool).ImageID(spec.Image)
	if err != nil || imageID == "" {
		return nil, nil, err
	}
	v := state.At(s, pool, imageID)
	rec, err := v.Load()
	switch {
	case errors.Is(err, volume.ErrNotFound):
		return nil, nil, discardUnfinished(v, maintenance, order, spec)
	case err != nil:
		return nil, nil, err
	case rec.Phase == record.Ready:
		return v, rec, nil
	case rec.Trashed:
		return nil, nil, notOurs(spec)
	}
	return nil, nil, c.trash.moveInLeased(v, maintenance, spec.Image)
}

// discardUnfinished removes an image that has no record, if it looks like what an interrupted Create leaves:
// no data, snapshot or client of its own, and no parent but the order's source.
func discardUnfinished(v *state.Volume, maintenance *ceph.Pool, order backend.Order, spec volume.Spec) error {
	header, err := v.Image().Header()
	if err != nil {
		return err
	}
	if header.Exists {
		image, imageErr := v.Image().Info()
		hasData, dataErr := v.Image().HasData()
		snapshots, snapshotsErr := v.Image().Snapshots().List()
		users, usersErr := v.Users()
		source, sourceErr := order.Sources.Locate(v.Session, spec.Source)
		if err := errors.Join(imageErr, dataErr, snapshotsErr, usersErr, sourceErr); err != nil {
			return err
		}
		clients, err := v.Identify(users)
		if err != nil {
			return err
		}
		otherParent := image.Parent != nil && image.Parent.Image != source
		inUse := slices.ContainsFunc(clients, func(c record.ForeignClient) bool { return !c.Controller })
		if hasData || len(snapshots) > 0 || otherParent || inUse {
			return notOurs(spec)
		}
	}
	if err := state.Volumes.Remove(v.Session, v.ID.String()); err != nil {
		return err
	}
	return rbd.In(maintenance).Remove(spec.Image)
}

func notOurs(spec volume.Spec) error {
	return volume.ErrExists.Errorf("image %s already exists and is not a Palisade volume: rename or remove it", spec)
}

// make creates the image and its record.
func (c creator) make(
	s *ceph.Session, pool, maintenance *ceph.Pool, order backend.Order, spec volume.Spec,
) (*state.Volume, *record.Record, error) {
	err := rbd.In(maintenance).EnsureNamespace()
	if err != nil {
		return nil, nil, err
	}
	var rec *record.Record
	if order.Source == (volume.Source{}) {
		rec, err = createEmpty(maintenance, order, spec)
	} else {
		rec, err = c.clone(s, maintenance, order, spec)
	}
	switch {
	case errors.Is(err, syscall.EEXIST):
		return nil, nil, notOurs(spec)
	case errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.EOPNOTSUPP):
		return nil, nil, volume.ErrInvalid.Errorf("%w: pool must be a replicated pool, "+
			"an erasure-coded dataPool needs allow_ec_overwrites, and the size may span at most 256 million objects",
			err)
	case err != nil:
		return nil, nil, err
	}
	failpoint.Reach("create.image")
	imageID, err := rbd.In(maintenance).ImageID(spec.Image)
	if err != nil {
		return nil, nil, err
	}
	if imageID == "" {
		return nil, nil, volume.ErrBusy.Errorf("image %s was removed as soon as it was made: try again", spec)
	}
	v := state.At(s, pool, imageID)
	listed := s.Beside(func(s *ceph.Session) error { return list(s, v.ID) })
	// Save on the connection that has the lease, so that fencing that connection stops this write too.
	if err := cmp.Or(state.At(s, maintenance, imageID).Save(rec), listed()); err != nil {
		return nil, nil, err
	}
	failpoint.Reach("create.recorded")
	return v, rec, nil
}

func createEmpty(maintenance *ceph.Pool, order backend.Order, spec volume.Spec) (_ *record.Record, err error) {
	if spec.Size, err = order.Sizes.Pick(order.MinSize, volume.DefaultSize); err != nil {
		return nil, err
	}
	return createBlank(maintenance, spec)
}

func createBlank(maintenance *ceph.Pool, spec volume.Spec) (*record.Record, error) {
	if err := rbd.In(maintenance).Create(spec.Image, spec.Size+spec.HeaderSize(), spec.Layout); err != nil {
		return nil, err
	}
	return record.New(spec, volume.Blank, volume.NewToken()), nil
}
