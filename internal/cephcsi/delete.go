package cephcsi

import (
	"log/slog"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Deleter deletes what ceph-csi made, with its entries in the journal.
type Deleter struct {
	Fencer   *fencing.Fencer
	Backends backend.Kinds
}

// DeleteVolume deletes the volume of a handle that is not Palisade's. The data of a static PV is left as it is.
func (d Deleter) DeleteVolume(s *ceph.Session, handle string) error {
	parsed, isJournaled := ParseHandle(handle)
	if !isJournaled {
		static, err := findBound(s, handle)
		if err != nil {
			return volume.IgnoreNotFound(err)
		}
		return static.Disown()
	}
	entry, err := volumeJournal.find(s, parsed)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	remove := d.deleteImage
	if entry.onCephFS() {
		remove = d.deleteSubvolume
	}
	if err := volume.IgnoreNotFound(remove(s, entry)); err != nil {
		return err
	}
	return forget(s, state.Volumes, entry)
}

func (d Deleter) deleteImage(s *ceph.Session, entry *entry) error {
	v, err := imageOf(s, entry)
	if err != nil {
		return err
	}
	if err := v.enrol(); err != nil {
		return err
	}
	// Mark the volume as deleted first. If that is refused, as for a volume in use, its helper must stay.
	if _, err := d.Fencer.Delete(v); err != nil {
		return err
	}
	// Delete the helper before the volume's image, because only that image's parent link identifies the helper.
	if err := volume.IgnoreNotFound(d.deleteHelper(v)); err != nil {
		return err
	}
	return d.Backends.RBD.Delete(v.Volume)
}

// deleteHelper deletes the image that ceph-csi put between a cloned volume and its source.
// An image of that name is the helper only if it is also the volume's parent.
func (d Deleter) deleteHelper(v *Volume) error {
	entry := *v.entry
	entry.Image, entry.ImageID, entry.KMS = v.entry.helper(), "", "" // it need not have the volume's key
	helper, err := imageOf(v.Session, &entry)
	if err != nil {
		return err
	}
	image, err := v.Image().Info()
	if err != nil {
		return err
	}
	if image.Parent == nil || image.Parent.Image != helper.ID {
		slog.Warn("an image has the name of a deleted volume's helper, and is not its parent: leaving it alone",
			"image", v.Pool.Name+"/"+entry.Image)
		return nil
	}
	if err := helper.enrol(); err != nil {
		return err
	}
	// Newer releases of ceph-csi keep the snapshot that the volume was cloned from, under the volume's name.
	if image.Parent.Snapshot == v.entry.Image {
		kept := volume.Snapshot{
			Token: volume.InheritedToken, RBDName: image.Parent.Snapshot, ForClone: true, State: volume.SnapshotDeleted,
		}
		if _, err := fencing.Apply(helper, func(rec *record.Record) { rec.AddSnapshot(kept) }); err != nil {
			return err
		}
	}
	return d.Backends.RBD.Delete(helper.Volume)
}

// DeleteSnapshot deletes a snapshot that ceph-csi took.
func (d Deleter) DeleteSnapshot(s *ceph.Session, handle Handle) error {
	entry, err := snapshotJournal.find(s, handle)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	remove := d.deleteSnapshotImage
	if entry.onCephFS() {
		remove = d.deleteSubvolumeSnapshot
	}
	if err := volume.IgnoreNotFound(remove(s, entry)); err != nil {
		return err
	}
	return forget(s, state.Snapshots, entry)
}

func (d Deleter) deleteSnapshotImage(s *ceph.Session, entry *entry) error {
	snapshot, err := snapshotOf(s, entry)
	if err != nil {
		return err
	}
	if err := snapshot.Enrol(); err != nil {
		return err
	}
	if err := d.Backends.RBD.Delete(snapshot.Volume()); err != nil {
		return err
	}
	return d.Backends.RBD.DeleteSnapshot(snapshot.Volume(), volume.InheritedToken)
}

// forget ends a delete. The journal entry goes last, because a retry needs it to find what is left.
func forget(s *ceph.Session, listing state.Table[state.Listed], entry *entry) error {
	failpoint.Reach("delete.journal")
	if err := listing.Remove(s, entry.Handle.String()); err != nil {
		return err
	}
	return entry.remove()
}
