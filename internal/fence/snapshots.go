package fence

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshot returns the snapshot with that token, in any state, or nil.
func (r *Record) Snapshot(token string) *volume.Snapshot {
	return r.findSnapshot(func(s volume.Snapshot) bool { return s.Token == token })
}

// SnapshotNamed returns the snapshot of that name that has not been deleted, or nil.
func (r *Record) SnapshotNamed(name string, forClone bool) *volume.Snapshot {
	return r.findSnapshot(func(s volume.Snapshot) bool {
		return s.Name == name && s.ForClone == forClone && s.State != volume.SnapshotDeleted
	})
}

// AbandonSnapshots deletes the snapshots that nobody has been told about, as the volume's deletion ends their calls.
func (r *Record) AbandonSnapshots() {
	for i, snapshot := range r.Snapshots {
		if snapshot.ForClone || snapshot.State == volume.SnapshotCreating {
			r.Snapshots[i].State = volume.SnapshotDeleted
		}
	}
}

// ForgetSnapshot drops a snapshot that is gone from Ceph.
func (r *Record) ForgetSnapshot(token string) {
	r.Snapshots = slices.DeleteFunc(r.Snapshots, func(s volume.Snapshot) bool { return s.Token == token })
}

func (r *Record) findSnapshot(match func(volume.Snapshot) bool) *volume.Snapshot {
	if i := slices.IndexFunc(r.Snapshots, match); i >= 0 {
		return &r.Snapshots[i]
	}
	return nil
}
