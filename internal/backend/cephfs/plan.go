package cephfs

import (
	"cmp"
	"errors"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// planner finds the record of an order's volume, or stores a new one.
type planner struct {
	*Backend
	session *ceph.Session
	records *ceph.Pool
	order   backend.Order
	// wanted is the volume as far as the order alone decides it.
	wanted volume.Spec
}

func (b *Backend) newPlanner(s *ceph.Session, order backend.Order) (*planner, error) {
	class := order.Class
	placement, err := class.Place(order.Topologies)
	if err != nil {
		return nil, err
	}
	fs, err := openFilesystem(s, class)
	if err != nil {
		return nil, err
	}
	if _, err := fs.DataPool(placement.Pool); err != nil {
		return nil, err
	}
	if _, err := fs.Manager(); err != nil {
		return nil, err
	}
	p := &planner{Backend: b, session: s, order: order, wanted: volume.Spec{
		Name: order.Name, Pool: fs.Name, Image: cephName(volume.CephName(class.NamePrefix, order.Name)),
		Shared: order.Shared, Source: order.Source, Topology: placement.Topology,
		RetainFor: class.RetainFor, Node: class.Node, Claim: class.Claim,
		Layout:    volume.Layout{DataPool: placement.Pool},
		Subvolume: volume.Subvolume{Group: fs.Link.Cluster().CephFS.Group()},
	}}
	if p.records, err = fs.RecordPool(); err != nil {
		return nil, err
	}
	return p, p.wanted.Modify(order.Mutable)
}

// findOrPlan returns the volume that has the order's name. It is ready, or still to be made.
func (p *planner) findOrPlan() (*state.Volume, *record.Record, error) {
	for {
		v, rec, err := p.try()
		if !errors.Is(err, volume.ErrConflict) {
			return v, rec, err
		}
	}
}

func (p *planner) try() (*state.Volume, *record.Record, error) {
	names := state.SubvolumeNames(p.records)
	token, err := names.Get(p.order.Name)
	if err != nil {
		return nil, nil, err
	}
	v := state.At(p.session, p.records, cmp.Or(token, volume.NewToken()))
	if token != "" {
		switch rec, err := v.Load(); {
		case errors.Is(err, volume.ErrNotFound): // an earlier try got no further than the name
		case err != nil:
			return nil, nil, err
		case rec.Phase == record.Ready, rec.Phase == record.Creating:
			return v, rec, p.order.CheckSame(rec.Spec, p.wanted)
		default:
			return nil, nil, cmp.Or(freeName(v, rec.Spec), error(volume.ErrConflict))
		}
	}
	rec, err := p.draft(v.ID.Image)
	if err != nil {
		return nil, nil, errors.Join(err, p.freeUnusedName(v, token))
	}
	if err := names.Swap(p.order.Name, token, v.ID.Image); err != nil {
		return nil, nil, err
	}
	failpoint.Reach("create.named")
	if err := v.Save(rec); err != nil {
		return nil, nil, err
	}
	// A purge frees the name before it erases the record. So if the token has lost the name, this call is very late,
	// and has brought back the id of a volume that is gone.
	if token, err = names.Get(p.order.Name); err != nil {
		return nil, nil, err
	}
	if token != v.ID.Image {
		return nil, nil, cmp.Or(p.abandon(v), error(volume.ErrConflict))
	}
	return v, rec, nil
}

// freeUnusedName drops the name that an earlier try took for a volume that will now never be made.
func (p *planner) freeUnusedName(v *state.Volume, token string) error {
	if _, err := v.Load(); token == "" || !errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return freeName(v, p.wanted)
}

// freeName lets a new volume have the CSI name of one that was deleted.
func freeName(v *state.Volume, spec volume.Spec) error {
	if spec.Inherited() {
		return nil
	}
	return volume.IgnoreConflict(state.SubvolumeNames(v.Pool).Swap(spec.Name, v.ID.Image, ""))
}

// draft returns the first record of the volume with that token.
func (p *planner) draft(token string) (_ *record.Record, err error) {
	spec := p.wanted
	spec.Image += "-" + token
	var parent *volume.SnapshotID
	if spec.Source == (volume.Source{}) {
		spec.Size, err = p.order.Sizes.Pick(0, volume.DefaultSize)
	} else {
		parent, err = p.draftCopy(&spec, token)
	}
	spec.Size = wholeQuota(spec.Size, p.order.Sizes)
	return record.NewSubvolume(spec, volume.NewToken(), parent), err
}

// draftCopy completes the spec of a copy or view, and returns its snapshot.
// That of a volume's clone is yet to be taken, and gets the clone's own token.
func (p *planner) draftCopy(spec *volume.Spec, token string) (*volume.SnapshotID, error) {
	source, snapshot, err := p.order.OpenSource(p.session, p.records.Place)
	if err != nil {
		return nil, err
	}
	if spec.Size, err = p.order.SizeOfCopy(snapshot.Size); err != nil {
		return nil, err
	}
	rec, err := source.Load()
	if err == nil && rec.Spec.IsView() {
		source, rec, snapshot, err = shownBy(p.session, rec)
	}
	if err != nil {
		return nil, err
	}
	if err := checkOwnsSubvolume(rec.Spec, "be cloned"); err != nil {
		return nil, err
	}
	spec.Subvolume.Group = rec.Spec.Subvolume.Group
	backing := p.order.Class.BackingSnapshot
	// Another driver's snapshot is copied: that driver could remove it from under a view.
	if p.order.ReadOnly && snapshot.Token != "" && !snapshot.Inherited() && (backing == nil || *backing) {
		spec.Subvolume = rec.Spec.Subvolume.ViewOf(snapshot.RBDName)
	}
	return &volume.SnapshotID{Volume: source.ID, Token: cmp.Or(snapshot.Token, token)}, nil
}

// shownBy returns the snapshot that a view shows, with its volume.
func shownBy(s *ceph.Session, view *record.Record) (*state.Volume, *record.Record, volume.Snapshot, error) {
	v, rec, err := state.Lookup(s, view.Parent.Volume)
	if rec == nil || rec.Snapshot(view.Parent.Token) == nil {
		gone := volume.ErrNotFound.Errorf("the snapshot that volume %s shows is gone", view.Spec)
		return nil, nil, volume.Snapshot{}, cmp.Or(err, gone)
	}
	return v, rec, *rec.Snapshot(view.Parent.Token), nil
}
