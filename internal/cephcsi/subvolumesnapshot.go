package cephcsi

import (
	"cmp"
	"errors"
	"time"

	cephfsbackend "github.com/palisade-csi/palisade/internal/backend/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// subvolumeSnapshotOf returns a snapshot that ceph-csi took on CephFS. It goes in the record of its subvolume.
func subvolumeSnapshotOf(s *ceph.Session, entry *entry) *Snapshot {
	source := state.At(s, entry.Pool, tokenOf(cmp.Or(finalUUID.FindString(entry.Source), entry.Source)))
	return &Snapshot{owner: inherit(source, entry.Handle.String(), entry), Token: tokenOf(entry.Handle.UUID)}
}

// draftOnCephFS returns the subvolume's record with the snapshot added, or nil if it has it.
func (s *Snapshot) draftOnCephFS() (*record.Record, error) {
	v, entry := s.owner, s.owner.entry
	if entry.KMS != "" {
		return nil, refuseFscrypt("snapshot " + v.Alias)
	}
	rec, err := v.Load()
	if errors.Is(err, volume.ErrNotFound) {
		rec, err = entry.draftSource()
	}
	if err != nil || rec.Snapshot(s.Token) != nil {
		return nil, err
	}
	subvolume, err := cephfsbackend.SubvolumeOf(v.Volume, rec.Spec)
	if err != nil {
		return nil, err
	}
	created, err := subvolume.SnapshotTime(entry.Image)
	if err != nil {
		return nil, err
	}
	// Ceph does not tell what the quota was at the time, so the size is the volume's.
	rec.AddSnapshot(volume.Snapshot{
		Token: s.Token, Name: entry.Name, RBDName: entry.Image, Source: entry.sourceHandle(),
		State: volume.SnapshotReady, Size: rec.Spec.Size, Created: created.UTC(), Content: volume.Used,
	})
	return rec, nil
}

// draftSource returns the first record of a snapshot's subvolume. If ceph-csi has removed all of that but its
// snapshots, it is the record of a deleted volume, and so goes with the last of them.
func (e *entry) draftSource() (*record.Record, error) {
	handle := e.Handle
	handle.UUID = finalUUID.FindString(e.Source)
	source, err := volumeJournal.read(e.Pool, handle)
	if err != nil {
		return nil, err
	}
	source.Image = e.Source
	spec, err := source.describeSubvolume()
	if err != nil {
		return nil, err
	}
	rec := record.New(spec, volume.Used, volume.NewToken())
	if spec.Subvolume.Path == "" {
		err = rec.Delete(time.Now().UTC())
	}
	return rec, err
}

// deleteSubvolumeSnapshot deletes a snapshot on CephFS, unless one of ceph-csi's snapshot-backed volumes shows it.
func (d Deleter) deleteSubvolumeSnapshot(s *ceph.Session, entry *entry) error {
	// The tracker has a key for each such volume, and one for the snapshot itself.
	tracker := "rt-backingsnapshot-" + entry.Handle.String()
	references, err := omap.Of(entry.Pool, tracker).List("", "", 2)
	if err != nil {
		return err
	}
	for _, reference := range references {
		if reference.Key != entry.Handle.String() {
			return volume.ErrRefused.Errorf("ceph-csi's read-only volume %.128s still shows snapshot %s: "+
				"have ceph-csi delete that volume first", reference.Key, entry.Handle)
		}
	}
	snapshot, err := snapshotOf(s, entry)
	if err != nil {
		return err
	}
	if err = snapshot.Enrol(); err == nil {
		err = d.Backends.CephFS.DeleteSnapshot(snapshot.Volume(), snapshot.Token)
	}
	if volume.IgnoreNotFound(err) != nil {
		return err
	}
	if err := snapshot.owner.bindHandle(); err != nil {
		return err
	}
	return entry.Pool.RemoveObject(tracker)
}
