package cephcsi

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshot is a snapshot that ceph-csi took. For RBD that is an image of its own, with one RBD snapshot of the same
// name. So it gets the record of a volume that has one snapshot, whose token is volume.InheritedToken.
type Snapshot struct {
	// owner is that image, or the snapshot's subvolume. It has the snapshot's handle and entry.
	owner *Volume
	Token string
}

// FindSnapshot resolves a snapshot's handle, and changes nothing.
func FindSnapshot(s *ceph.Session, handle Handle) (*Snapshot, error) {
	entry, err := snapshotJournal.find(s, handle)
	if err != nil {
		return nil, err
	}
	return snapshotOf(s, entry)
}

func snapshotOf(s *ceph.Session, entry *entry) (*Snapshot, error) {
	if entry.Source == "" {
		return nil, volume.ErrNotFound.Errorf("snapshot %s does not exist", entry.Handle)
	}
	if entry.onCephFS() {
		return subvolumeSnapshotOf(s, entry), nil
	}
	image, err := imageOf(s, entry)
	if err != nil {
		return nil, err
	}
	return &Snapshot{owner: image, Token: volume.InheritedToken}, nil
}

// Volume returns the volume whose record has the snapshot.
func (s *Snapshot) Volume() *state.Volume { return s.owner.Volume }

// draft returns the image's record with the snapshot added, or nil if there is nothing to add.
func (s *Snapshot) draft() (*record.Record, error) {
	v := s.owner
	if v.ID.OnCephFS() {
		return s.draftOnCephFS()
	}
	rec, err := v.draft()
	if rec == nil && err == nil {
		rec, err = v.Load()
	}
	if err != nil || rec.Phase != record.Ready || rec.Snapshot(volume.InheritedToken) != nil {
		return nil, err
	}
	taken, err := v.Image().Snapshots().Get(v.entry.Image)
	if err != nil {
		return nil, volume.IgnoreNotFound(err) // ceph-csi never finished it
	}
	rec.AddSnapshot(volume.Snapshot{
		Token: volume.InheritedToken, Name: v.entry.Name, RBDName: taken.Name, Source: v.entry.sourceHandle(),
		State: volume.SnapshotReady, Created: taken.Created, Content: volume.Used,
		Size: taken.Size - rec.Spec.HeaderSize(),
	})
	return rec, nil
}

// Assume makes Load return the record that Enrol would store. It stores nothing.
func (s *Snapshot) Assume() error {
	draft, err := s.draft()
	if draft == nil {
		return err
	}
	return s.owner.ReadAs(draft)
}

// Enrol stores the image's record with the snapshot, and lists the snapshot.
func (s *Snapshot) Enrol() error {
	for {
		draft, err := s.draft()
		if err != nil {
			return err
		}
		if draft == nil {
			// An image whose snapshot ceph-csi never finished needs a record too, to be deleted.
			return s.owner.enrol()
		}
		if s.owner.ID.OnCephFS() {
			if err := s.owner.bindHandle(); err != nil {
				return err
			}
		}
		if err := state.Snapshots.Put(s.owner.Session, s.owner.Alias, state.Listed{}); err != nil {
			return err
		}
		if err := s.owner.Save(draft); !errors.Is(err, volume.ErrConflict) {
			return err
		}
	}
}
