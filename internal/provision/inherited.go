package provision

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// OpenToPublish is state.Open for a publish: the one call that brings a PV's attributes and says how it is to be used.
// Call granted once the node has its grant.
func (p *Provisioner) OpenToPublish(s *ceph.Session, request record.Request, attributes cephcsi.Attributes) (v *state.Volume, granted func() error, err error) {
	if id, err := volume.ParseID(request.Handle); err == nil {
		v, err := state.OpenID(s, id)
		return v, func() error { return nil }, err
	}
	if err := attributes.Check(request.Handle); err != nil {
		return nil, nil, err
	}
	found, err := state.Find(s, request.Handle, attributes)
	if err == nil {
		err = found.Enrol(nil)
	}
	if err == nil {
		err = found.Bind()
	}
	if err == nil && request.Access.Mode == volume.MultiNodeWriter {
		err = share(found.Volume)
	}
	if err != nil {
		return nil, nil, err
	}
	return found.Volume, func() error {
		if err := found.Bind(); err != nil {
			return err
		}
		rec, image, err := catchUp(found.Volume)
		if err != nil || !rec.Spec.Shared || !slices.Contains(image.Features, volume.ExclusiveLock) {
			return err
		}
		pool, err := p.maintain(found.Volume)
		if err != nil {
			return err
		}
		return found.ImageOn(pool).DisableLock()
	}, nil
}

// share makes an inherited volume ReadWriteMany, which ceph-csi notes nowhere.
func share(v *state.Volume) error {
	_, err := fencing.Apply(v, (*record.Record).Share)
	return err
}

// catchUp brings the record of an inherited image up to date, as another driver may have had the image since.
// While one of our nodes has it mapped there is no need, and no image is returned.
func catchUp(v *state.Volume) (rec *record.Record, image rbd.Info, err error) {
	rec, err = fencing.Update(v, func(rec *record.Record) (err error) {
		if rec.Spec.Inherited() && !rec.Mapped() {
			image, err = noteOutsideUse(v, rec)
		}
		return err
	})
	return rec, image, err
}

// noteOutsideUse tells the record what the image shows.
func noteOutsideUse(v *state.Volume, rec *record.Record) (rbd.Info, error) {
	image, err := v.Image().Info()
	hasData := rec.Content == volume.Used
	if err == nil && !hasData {
		hasData, err = v.Image().HasData()
	}
	if err == nil {
		rec.NoteOutsideUse(image.Size, hasData)
	}
	return image, err
}

// Delete moves a volume that nobody uses to the trash. Its space is reclaimed in the background.
// The image of a static PV is left as it is.
func (p *Provisioner) Delete(s *ceph.Session, handle string) error {
	defer p.jobs.GiveWay()()
	if old, ok := cephcsi.ParseHandle(handle); ok {
		return p.deleteInherited(s, old)
	}
	id, err := volume.ParseID(handle)
	if err != nil {
		found, err := state.Find(s, handle, nil)
		if err != nil {
			return volume.IgnoreNotFound(err)
		}
		return found.Disown()
	}
	v, rec, err := state.Lookup(s, id)
	if v == nil {
		return err
	}
	if rec.Spec.Inherited() && rec.Phase == record.Ready {
		return volume.ErrRefused.Errorf("Palisade did not create image %s, and deletes it only by the handle that ceph-csi gave it, if any", rec.Spec)
	}
	return p.remove(v)
}

func (p *Provisioner) deleteInherited(s *ceph.Session, handle cephcsi.Handle) error {
	entry, err := cephcsi.Volumes.Read(s, handle)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	v, err := state.ImageOf(s, entry)
	if err == nil {
		err = v.Enrol(nil)
	}
	if err == nil {
		_, err = p.fencer.Delete(v.Volume) // so that a refusal leaves the helper alone
	}
	if err == nil {
		// First, as only the volume's image proves which image is its helper.
		err = volume.IgnoreNotFound(p.removeHelper(v))
	}
	if err == nil {
		err = p.remove(v.Volume)
	}
	if err = volume.IgnoreNotFound(err); err != nil {
		return err
	}
	return forget(s, state.Volumes, entry)
}

// removeHelper deletes the image that ceph-csi put between a cloned volume and its source.
// Its name alone proves nothing: it must be the volume's parent.
func (p *Provisioner) removeHelper(v *state.Inherited) error {
	entry := *v.Entry
	entry.Image, entry.ImageID = v.Entry.Helper(), ""
	helper, err := state.ImageOf(v.Session, &entry)
	if err != nil {
		return err
	}
	image, err := v.Image().Info()
	if err != nil {
		return err
	}
	if image.Parent == nil || image.Parent.Image != helper.ID {
		slog.Warn("an image has the name of a deleted volume's helper, and is not its parent: leaving it alone", "image", v.Pool.Name+"/"+entry.Image)
		return nil
	}
	if err := helper.Enrol(nil); err != nil {
		return err
	}
	// Newer releases of ceph-csi keep the snapshot that the volume was cloned from, under the volume's name.
	_, err = fencing.Apply(helper.Volume, func(rec *record.Record) {
		if image.Parent.Snapshot == v.Entry.Image {
			rec.AddSnapshot(volume.Snapshot{
				Token: state.InheritedToken, RBDName: image.Parent.Snapshot, ForClone: true, State: volume.SnapshotDeleted,
			})
		}
	})
	if err != nil {
		return err
	}
	return p.remove(helper.Volume)
}

func (p *Provisioner) deleteInheritedSnapshot(s *ceph.Session, handle cephcsi.Handle) error {
	entry, err := cephcsi.Snapshots.Read(s, handle)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	id, err := state.EnrolSnapshot(s, entry)
	var v *state.Volume
	if err == nil {
		v, err = state.OpenID(s, id.Volume)
	}
	if err == nil {
		err = p.remove(v)
	}
	if err == nil {
		_, err = p.markDeleted(v, id.Token)
		p.jobs.Wake()
	}
	if err = volume.IgnoreNotFound(err); err != nil {
		return err
	}
	return forget(s, state.Snapshots, entry)
}

// forget ends a delete. The journal goes last, as it leads a retry to what is left.
func forget(s *ceph.Session, listing state.Table[state.Listed], entry *cephcsi.Entry) error {
	failpoint.Reach("delete.journal")
	if err := listing.Remove(s, entry.Handle.String()); err != nil {
		return err
	}
	return entry.Remove()
}

// clearInherited reports whether an inherited image can be purged. Ceph-csi leaves its snapshots in RBD's own trash:
// one keeps its image while it has a clone, and the purge of that clone removes it, which takes the image's lock.
func (p *Provisioner) clearInherited(v *state.Volume, rec *record.Record) (bool, error) {
	if !rec.Spec.Inherited() {
		return true, nil
	}
	if cloned, err := v.Image().Snapshots().HasClones(); cloned || unlessImageGone(v, err) != nil {
		return false, err
	}
	if rec.Parent == nil {
		return true, nil
	}
	parent, _, err := state.Lookup(v.Session, rec.Parent.Volume)
	if parent != nil {
		_, err = p.fencer.ClearForMaintenance(parent)
		err = unlessImageGone(parent, err)
	}
	return err == nil, err
}

// Handles returns the ids that Kubernetes knows a snapshot and its source by.
func (s Snapshot) Handles() (snapshot, source string) {
	return cmp.Or(s.handle, s.ID.String()), cmp.Or(s.Source, s.ID.Volume.String())
}

// inheritedSnapshots is Snapshots for a handle that is not Palisade's. Those that ceph-csi took come first.
func inheritedSnapshots(s *ceph.Session, source string, page Page) (snapshots []Snapshot, next string, err error) {
	v, err := state.Find(s, source, nil)
	if err != nil {
		return nil, "", volume.IgnoreNotFound(err)
	}
	var ids []string
	if v.Entry != nil {
		if ids, err = v.Entry.Snapshots(s); err != nil {
			return nil, "", err
		}
	}
	rows, err := state.Snapshots.List(s, volume.SnapshotID{Volume: v.ID}.String(), "", 0)
	if err != nil {
		return nil, "", err
	}
	for _, row := range rows {
		ids = append(ids, row.Key)
	}
	for _, id := range ids {
		if id <= page.After {
			continue
		}
		if page.Size > 0 && len(snapshots) == page.Size {
			return snapshots, page.After, nil
		}
		snapshot, err := GetSnapshot(s, id)
		if err == nil {
			snapshot.Source = source
			snapshots = append(snapshots, snapshot)
		} else if !errors.Is(err, volume.ErrNotFound) {
			return nil, "", err
		}
		page.After = id
	}
	return snapshots, "", nil
}

// sourceImage returns the image that a copy is cloned from.
func sourceImage(s *ceph.Session, source volume.Source) (volume.ID, error) {
	if source.Snapshot != "" {
		id, err := state.LocateSnapshot(s, source.Snapshot)
		return id.Volume, volume.IgnoreNotFound(err)
	}
	v, err := state.Locate(s, source.Volume)
	if err != nil {
		return volume.ID{}, volume.IgnoreNotFound(err)
	}
	return v.ID, nil
}
