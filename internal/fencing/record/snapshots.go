package record

import (
	"cmp"
	"slices"
	"time"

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

// PlanSnapshot lists a snapshot before it is taken, so that Ceph never has one that the record lacks.
// The token goes into its RBD name, so a late call cannot hit a later snapshot of the same CSI name.
func (r *Record) PlanSnapshot(wanted volume.Snapshot, token string) (volume.Snapshot, error) {
	if err := r.CheckReady(); err != nil {
		return volume.Snapshot{}, err
	}
	wanted.Token, wanted.State, wanted.Content = token, volume.SnapshotCreating, r.Content
	wanted.RBDName += "." + token
	r.AddSnapshot(wanted)
	return wanted, nil
}

// AddSnapshot lists a snapshot as it is given, unless one has its token.
func (r *Record) AddSnapshot(snapshot volume.Snapshot) {
	if r.Snapshot(snapshot.Token) == nil {
		r.Snapshots = append(r.Snapshots, snapshot)
	}
}

// FinishSnapshot makes ready a planned snapshot that has been taken, and returns it. If the volume was first used
// meanwhile, it deletes the snapshot instead, as that may hold half a filesystem. Size is the image's.
func (r *Record) FinishSnapshot(token string, size int64, created time.Time) (volume.Snapshot, error) {
	entry := r.Snapshot(token)
	switch {
	case entry == nil || entry.State == volume.SnapshotDeleted:
		return volume.Snapshot{}, volume.ErrNotFound.Errorf("volume %s or its new snapshot was deleted meanwhile",
			r.Spec)
	case entry.State == volume.SnapshotReady:
	case entry.Group == "" && entry.Content != r.Content: // a group checks this itself, while its writers are stopped
		entry.State = volume.SnapshotDeleted
	default:
		entry.State, entry.Size, entry.Created = volume.SnapshotReady, size-r.Spec.HeaderSize(), created
		entry.Content = cmp.Or(entry.Content, r.Content) // an older controller plans a snapshot with no content
	}
	return *entry, nil
}

// DeleteSnapshot marks a snapshot to be removed from Ceph, if the record has it.
func (r *Record) DeleteSnapshot(token string) {
	if snapshot := r.Snapshot(token); snapshot != nil {
		snapshot.State = volume.SnapshotDeleted
	}
}

// AbandonSnapshots deletes the snapshots that no caller has been given yet. Deleting the volume fails their calls.
func (r *Record) AbandonSnapshots() {
	for i, snapshot := range r.Snapshots {
		if snapshot.ForClone || snapshot.State == volume.SnapshotCreating {
			r.Snapshots[i].State = volume.SnapshotDeleted
		}
	}
}

// ForgetSnapshot drops a snapshot that is gone from Ceph, unless ReclaimSnapshot has since said that it may be back.
func (r *Record) ForgetSnapshot(removed volume.Snapshot) {
	r.Snapshots = slices.DeleteFunc(r.Snapshots, func(s volume.Snapshot) bool {
		return s.Token == removed.Token && s.Created.Equal(removed.Created)
	})
}

// ReclaimSnapshot is for a call that may have made a snapshot after it was deleted. Only what the record lists is ever
// removed from Ceph, so it lists the snapshot again. It reports whether the snapshot was deleted.
func (r *Record) ReclaimSnapshot(late volume.Snapshot, now time.Time) bool {
	if known := r.Snapshot(late.Token); known == nil {
		r.Snapshots = append(r.Snapshots, late)
	} else if known.State != volume.SnapshotDeleted {
		return false
	}
	entry := r.Snapshot(late.Token)
	entry.State, entry.Created = volume.SnapshotDeleted, now
	return true
}

func (r *Record) findSnapshot(match func(volume.Snapshot) bool) *volume.Snapshot {
	if i := slices.IndexFunc(r.Snapshots, match); i >= 0 {
		return &r.Snapshots[i]
	}
	return nil
}

// ReadersBefore returns the holders from before that epoch that may have a read-only mapping.
func (r *Record) ReadersBefore(epoch uint64) []Holder {
	return slices.DeleteFunc(slices.Clone(r.Holders), func(h Holder) bool {
		return !h.Access.ReadOnly || h.State == Released || h.Epoch >= epoch
	})
}
