package provision

import (
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/lease"
	"github.com/palisade-csi/palisade/internal/volume"
)

const flattenPoll = 100 * time.Millisecond

// clone makes the image as a clone of the order's source, and returns its record.
func (p *Provisioner) clone(s *ceph.Session, into *ceph.Pool, order Order, spec volume.Spec) (*record.Record, error) {
	source, snapshot, err := openSource(s, order.Source)
	if err != nil {
		return nil, err
	}
	if source.ID.Cluster != into.Place.Cluster {
		return nil, volume.ErrInvalid.Errorf("clusterID is %q, but a copy must stay in the cluster of its source, %q",
			into.Place.Cluster, source.ID.Cluster)
	}
	if spec.Size, err = order.sizeOfCopy(snapshot.Size); err != nil {
		return nil, err
	}
	depth, err := p.awaitFlat(source)
	if err != nil {
		return nil, err
	}
	if order.Source.Volume != "" {
		wanted := volume.Snapshot{Name: lease.Key(into.Place, spec.Image), ForClone: true, RBDName: "clone-" + spec.Image}
		if snapshot, err = p.takeSnapshot(source, wanted); err != nil {
			return nil, err
		}
	}
	spec.Size = max(spec.Size, snapshot.Size)
	if err := p.cloneImage(into, spec, source, snapshot); err != nil {
		return nil, err
	}
	parent := volume.SnapshotID{Volume: source.ID, Token: snapshot.Token}
	return record.NewClone(spec, snapshot.Content, volume.NewToken(), parent, depth+1 >= p.limits.MaxCloneDepth), nil
}

func (p *Provisioner) cloneImage(into *ceph.Pool, spec volume.Spec, source *state.Volume, snapshot volume.Snapshot) error {
	err := p.withImageName(source, func(from *ceph.Pool, parent string) error {
		if err := source.ImageOn(from).Snapshots().MendObjectMap(snapshot.RBDName); err != nil {
			return err
		}
		return rbd.In(into).Clone(spec.Image, spec.Layout, from, parent, snapshot.RBDName)
	})
	if errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	if err != nil {
		// This error is final, so delete the temporary snapshot.
		return errors.Join(err, p.dropCloneSnapshot(source, snapshot.Token))
	}
	failpoint.Reach("clone.cloned")
	imageID, err := rbd.In(into).ImageID(spec.Image)
	if err == nil && spec.Size > snapshot.Size {
		_, err = rbd.Image{Pool: into, ID: imageID}.Grow(spec.Size)
	}
	return err
}

// openSource returns the volume to copy from, with the snapshot to copy. For a volume, only the snapshot's size is set.
func openSource(s *ceph.Session, source volume.Source) (*state.Volume, volume.Snapshot, error) {
	if source.Snapshot != "" {
		return openSnapshot(s, source.Snapshot)
	}
	v, rec, err := state.Read(s, source.Volume)
	if err != nil {
		return nil, volume.Snapshot{}, fmt.Errorf("the source: %w", err)
	}
	return v, volume.Snapshot{Size: rec.Spec.Size}, nil
}

func (o Order) sizeOfCopy(sourceSize int64) (int64, error) {
	size, err := o.Sizes.Pick(o.MinSize, sourceSize)
	if err == nil && size < sourceSize {
		err = volume.ErrOutOfRange.Errorf("capacity_range allows %d bytes, but a copy needs at least the %d of its source", size, sourceSize)
	}
	return size, err
}

// awaitFlat waits while a volume is being flattened, and returns the number of its ancestors.
// A mapped clone does not notice that its parent was flattened, and would go on reading
// from a grandparent that may be gone. So only images without clones are flattened.
func (p *Provisioner) awaitFlat(v *state.Volume) (depth int, err error) {
	rec, err := v.Load()
	for err == nil && rec.Flatten {
		p.jobs.Wake()
		if err = v.Sleep(flattenPoll, "the source, volume "+rec.Spec.String()+", to be flattened"); err == nil {
			rec, err = v.Load()
		}
	}
	for err == nil && rec != nil && rec.Parent != nil && depth <= KernelMaxCloneDepth {
		depth++
		_, rec, err = state.Lookup(v.Session, rec.Parent.Volume)
	}
	return depth, err
}

// finishClone does what follows the making of a clone's record.
func (p *Provisioner) finishClone(v *state.Volume, rec *record.Record) error {
	source, _, err := state.Lookup(v.Session, rec.Parent.Volume)
	if source != nil {
		// First: once the clone is flattened, its record no longer leads a retry to this snapshot.
		err = p.dropCloneSnapshot(source, rec.Parent.Token)
	}
	if err == nil && rec.Flatten {
		err = p.jobs.Schedule(v.Session, v.ID)
	}
	if err != nil || source == nil {
		return err
	}
	// A flatten of the source may have begun before this clone was there to be seen.
	_, err = p.awaitFlat(source)
	return err
}

// dropCloneSnapshot deletes a snapshot if it was taken only to be cloned.
func (p *Provisioner) dropCloneSnapshot(source *state.Volume, token string) error {
	var forClone bool
	_, err := fencing.Apply(source, func(rec *record.Record) {
		if snapshot := rec.Snapshot(token); snapshot != nil && snapshot.ForClone {
			forClone = true
			rec.DeleteSnapshot(token)
		}
	})
	if err != nil || !forClone {
		return err
	}
	return p.jobs.Schedule(source.Session, source.ID)
}
