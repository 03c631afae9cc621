package backend

import (
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/keyed"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// CleanUpTimeout bounds the undoing of a call whose caller has gone.
const CleanUpTimeout = 30 * time.Second

// SnapshotBook keeps the names and listings of snapshots, which are the same for every kind of volume.
type SnapshotBook struct {
	Jobs  *jobs.Queue
	names keyed.Mutex
}

// Create reserves a snapshot's name, has take make the snapshot, and lists it.
func (n *SnapshotBook) Create(
	v *state.Volume, name string, class volume.SnapshotClass,
	take func(wanted volume.Snapshot) (volume.Snapshot, error),
) (Snapshot, error) {
	s := v.Session
	if err := class.Allows(v.ID); err != nil {
		return Snapshot{}, err
	}
	unlock, err := n.names.Lock(s.Context(), name)
	if err != nil {
		return Snapshot{}, err
	}
	defer unlock()
	reserved, err := reserveSnapshotName(v, name)
	if err != nil {
		return Snapshot{}, err
	}
	wanted := volume.Snapshot{Name: name, RBDName: volume.CephName(class.NamePrefix, name), Source: v.Alias}
	taken, err := take(wanted)
	if err != nil {
		if inUse, checkErr := nameInUse(s, reserved); checkErr == nil && !inUse {
			err = errors.Join(err, state.SnapshotNames.Drop(s, reserved))
		}
		return Snapshot{}, err
	}
	snapshot := Snapshot{Snapshot: taken, Volume: v}
	return snapshot, state.Snapshots.Put(s, snapshot.ID().String(), state.Listed{})
}

// reserveSnapshotName ties a name to the volume, unless another volume has a snapshot of that name.
func reserveSnapshotName(v *state.Volume, name string) (state.Row[volume.ID], error) {
	for {
		row, err := state.SnapshotNames.Get(v.Session, name)
		if err != nil || row.Value == v.ID {
			return row, err
		}
		inUse, err := nameInUse(v.Session, row)
		if err != nil {
			return row, err
		}
		if inUse {
			return row, volume.ErrExists.Errorf("snapshot %q already exists, of volume %s", name, row.Value)
		}
		row, err = state.SnapshotNames.Replace(v.Session, row, v.ID)
		if !errors.Is(err, volume.ErrConflict) {
			return row, err
		}
	}
}

func nameInUse(s *ceph.Session, row state.Row[volume.ID]) (bool, error) {
	if !row.Exists() {
		return false, nil
	}
	_, rec, err := state.Lookup(s, row.Value)
	return rec != nil && rec.SnapshotNamed(row.Key, false) != nil, err
}

// ReclaimIfDeleted schedules the removal of a snapshot that a failed call may have made after it was deleted.
func (n *SnapshotBook) ReclaimIfDeleted(v *state.Volume, late volume.Snapshot) error {
	return v.Session.Regardless(CleanUpTimeout, func(s *ceph.Session) error {
		v, err := state.Open(s, v.ID)
		var deleted bool
		if err == nil {
			_, err = fencing.Apply(v, func(rec *record.Record) {
				deleted = rec.ReclaimSnapshot(late, time.Now().UTC())
			})
		}
		if err != nil || !deleted {
			return volume.IgnoreNotFound(err)
		}
		return n.Jobs.Schedule(v.Session, v.ID)
	})
}

// MarkSnapshotDeleted returns the snapshot, or nil if the record does not have it.
func MarkSnapshotDeleted(v *state.Volume, token string) (*volume.Snapshot, error) {
	rec, err := fencing.Apply(v, func(rec *record.Record) { rec.DeleteSnapshot(token) })
	if err != nil || rec.Snapshot(token) == nil {
		return nil, err
	}
	// The queue is not woken: the caller is about to do this work itself.
	return rec.Snapshot(token), jobs.Add(v.Session, v.ID)
}

// UnlistSnapshot takes a deleted snapshot out of the tables.
func UnlistSnapshot(v *state.Volume, snapshot volume.Snapshot) error {
	if snapshot.ForClone {
		return nil
	}
	id := volume.SnapshotID{Volume: v.ID, Token: snapshot.Token}
	if err := state.Snapshots.Remove(v.Session, id.String()); err != nil {
		return err
	}
	row, err := state.SnapshotNames.Get(v.Session, snapshot.Name)
	if err != nil || row.Value != v.ID {
		return err
	}
	if inUse, err := nameInUse(v.Session, row); err != nil || inUse {
		return err
	}
	return state.SnapshotNames.Drop(v.Session, row)
}
