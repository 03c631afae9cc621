package catalog

import (
	"errors"
	"fmt"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// resolveSnapshot is the one place that reads a snapshot's handle. Prepare gives a snapshot of ceph-csi's its record.
func resolveSnapshot(s *ceph.Session, handle string, prepare func(*cephcsi.Snapshot) error) (backend.Snapshot, error) {
	if old, inherited := cephcsi.ParseHandle(handle); inherited {
		found, err := cephcsi.FindSnapshot(s, old)
		if err != nil {
			return backend.Snapshot{}, err
		}
		snapshot := volume.Snapshot{Token: found.Token}
		return backend.Snapshot{Snapshot: snapshot, Volume: found.Volume(), Alias: handle}, prepare(found)
	}
	id, err := volume.ParseSnapshotID(handle)
	if err != nil {
		return backend.Snapshot{}, err
	}
	v, err := state.Open(s, id.Volume)
	return backend.Snapshot{Snapshot: volume.Snapshot{Token: id.Token}, Volume: v}, noSuchSnapshot(handle, err)
}

// noSuchSnapshot names the snapshot in an error that says that its volume is gone.
func noSuchSnapshot(handle string, err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		return volume.ErrNotFound.Errorf("snapshot %s does not exist", handle)
	}
	return err
}

func readSnapshot(s *ceph.Session, handle string, prepare func(*cephcsi.Snapshot) error) (backend.Snapshot, error) {
	found, err := resolveSnapshot(s, handle, prepare)
	if err != nil {
		return backend.Snapshot{}, err
	}
	rec, err := found.Volume.Load()
	if err != nil {
		return backend.Snapshot{}, noSuchSnapshot(handle, err)
	}
	snapshot := rec.Snapshot(found.Token)
	if snapshot == nil || snapshot.State != volume.SnapshotReady || snapshot.ForClone {
		return backend.Snapshot{}, noSuchSnapshot(handle, volume.ErrNotFound)
	}
	found.Snapshot = *snapshot
	return found, nil
}

// ReadSnapshot returns a snapshot that is ready.
func ReadSnapshot(s *ceph.Session, handle string) (backend.Snapshot, error) {
	return readSnapshot(s, handle, (*cephcsi.Snapshot).Assume)
}

// EnrolSnapshot is ReadSnapshot for one that is about to be cloned, which needs its record stored.
func EnrolSnapshot(s *ceph.Session, handle string) (backend.Snapshot, error) {
	return readSnapshot(s, handle, (*cephcsi.Snapshot).Enrol)
}

func locateSnapshot(s *ceph.Session, handle string) (backend.Snapshot, error) {
	return resolveSnapshot(s, handle, func(*cephcsi.Snapshot) error { return nil })
}

// DeleteSnapshot deletes the snapshot of a handle, if there is one.
func DeleteSnapshot(s *ceph.Session, handle string, deleter cephcsi.Deleter) error {
	if old, inherited := cephcsi.ParseHandle(handle); inherited {
		return deleter.DeleteSnapshot(s, old)
	}
	found, err := locateSnapshot(s, handle)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	rec, err := found.Volume.Load()
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	member := rec.Snapshot(found.Token)
	if member != nil && member.Group != "" && member.State != volume.SnapshotDeleted {
		return volume.ErrInvalid.Errorf("snapshot %s is a member of group snapshot %s: delete that instead",
			handle, member.Group)
	}
	return deleter.Backends.Of(found.Volume).DeleteSnapshot(found.Volume, found.Token)
}

// Sources is the backend.Sources that goes by handles.
type Sources struct{}

// Open enrols the source, as a clone's record refers to it.
func (Sources) Open(s *ceph.Session, source volume.Source) (*state.Volume, volume.Snapshot, error) {
	if source.Snapshot != "" {
		found, err := EnrolSnapshot(s, source.Snapshot)
		return found.Volume, found.Snapshot, err
	}
	v, err := Enrol(s, source.Volume)
	var rec *record.Record
	if err == nil {
		rec, err = v.LoadReady()
	}
	if err != nil {
		return nil, volume.Snapshot{}, fmt.Errorf("the source: %w", err)
	}
	return v, volume.Snapshot{Size: rec.Spec.Size}, nil
}

// Locate returns the id of the source's volume, and creates no record.
func (Sources) Locate(s *ceph.Session, source volume.Source) (volume.ID, error) {
	var found backend.Snapshot
	var err error
	if source.Snapshot != "" {
		found, err = locateSnapshot(s, source.Snapshot)
	} else {
		found.Volume, err = Locate(s, source.Volume)
	}
	if err != nil {
		return volume.ID{}, volume.IgnoreNotFound(err)
	}
	return found.Volume.ID, nil
}
