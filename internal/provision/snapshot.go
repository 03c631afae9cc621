package provision

import (
	"errors"
	"log/slog"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/warden"
)

// Snapshot is a snapshot that is ready, with its id.
type Snapshot struct {
	volume.Snapshot
	ID volume.SnapshotID
	// handle is the id that it was asked for by, which may be ceph-csi's.
	handle string
}

func snapshotOf(v *store.Volume, snapshot volume.Snapshot) Snapshot {
	return Snapshot{Snapshot: snapshot, ID: volume.SnapshotID{Volume: v.ID, Token: snapshot.Token}}
}

// aliasOf returns the handle by which a volume was named, unless that is its id.
func aliasOf(v *store.Volume, handle string) string {
	if handle == v.ID.String() {
		return ""
	}
	return handle
}

// CreateSnapshot snapshots a volume, or returns the snapshot that the same call made before.
func (p *Provisioner) CreateSnapshot(s *ceph.Session, handle, name string, class volume.SnapshotClass) (Snapshot, error) {
	v, err := store.Open(s, handle)
	if err != nil {
		return Snapshot{}, err
	}
	if err := class.Allows(v.ID); err != nil {
		return Snapshot{}, err
	}
	unlock, err := p.names.Lock(s.Context(), "snapshot "+name)
	if err != nil {
		return Snapshot{}, err
	}
	defer unlock()
	claim, err := claimSnapshotName(v, name)
	if err != nil {
		return Snapshot{}, err
	}
	wanted := volume.Snapshot{Name: name, RBDName: volume.CephName(class.NamePrefix, name), Source: aliasOf(v, handle)}
	taken, err := p.takeSnapshot(v, wanted)
	if err != nil {
		if inUse, checkErr := nameInUse(s, claim); checkErr == nil && !inUse {
			err = errors.Join(err, store.SnapshotNames.Drop(s, claim))
		}
		return Snapshot{}, err
	}
	snapshot := snapshotOf(v, taken)
	return snapshot, store.Snapshots.Put(s, snapshot.ID.String(), store.Listed{})
}

// claimSnapshotName ties a name to the volume, unless another volume has a snapshot of that name.
func claimSnapshotName(v *store.Volume, name string) (store.Row[volume.ID], error) {
	for {
		row, err := store.SnapshotNames.Get(v.Session, name)
		if err != nil || row.Value == v.ID {
			return row, err
		}
		if inUse, err := nameInUse(v.Session, row); err != nil {
			return row, err
		} else if inUse {
			return row, volume.ErrExists.Errorf("snapshot %q already exists, of volume %s", name, row.Value)
		}
		if row, err = store.SnapshotNames.Replace(v.Session, row, v.ID); !errors.Is(err, fence.ErrConflict) {
			return row, err
		}
	}
}

func nameInUse(s *ceph.Session, row store.Row[volume.ID]) (bool, error) {
	if !row.Exists() {
		return false, nil
	}
	_, record, err := load(s, row.Value)
	return record != nil && record.SnapshotNamed(row.Key, false) != nil, err
}

// takeSnapshot puts the snapshot in the record first, so that no RBD snapshot is ever unaccounted for.
func (p *Provisioner) takeSnapshot(v *store.Volume, wanted volume.Snapshot) (volume.Snapshot, error) {
	record, _, err := catchUp(v)
	if err != nil {
		return volume.Snapshot{}, err
	}
	if known := record.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil && known.State == volume.SnapshotReady {
		return *known, nil
	}
	if err := record.CheckReady(); err != nil {
		return volume.Snapshot{}, err
	}
	pool, err := p.maintain(v)
	if err != nil {
		return volume.Snapshot{}, err
	}
	snapshot, err := p.planSnapshot(v, wanted)
	if err != nil {
		return volume.Snapshot{}, err
	}
	failpoint.Reach("snapshot.planned")
	taken, err := pool.TakeSnapshot(v.ID.Image, snapshot.RBDName)
	if kind := volume.KindOf(err); kind == volume.ErrRefused || kind == volume.ErrExhausted || kind == volume.ErrDenied {
		// No retry is owed, so nothing may stay.
		_, undoErr := p.markDeleted(v, snapshot.Token)
		return volume.Snapshot{}, errors.Join(err, undoErr)
	}
	if err != nil {
		return volume.Snapshot{}, err
	}
	failpoint.Reach("snapshot.taken")
	snapshot, err = recordSnapshot(v, snapshot.Token, taken)
	failpoint.Reach("snapshot.recorded")
	return snapshot, err
}

func recordSnapshot(v *store.Volume, token string, taken ceph.Snapshot) (snapshot volume.Snapshot, err error) {
	_, err = warden.Update(v, func(record *fence.Record) error {
		entry := record.Snapshot(token)
		if entry == nil || entry.State == volume.SnapshotDeleted {
			return volume.ErrNotFound.Errorf("volume %s or its new snapshot was deleted meanwhile", record.Spec)
		}
		if entry.State == volume.SnapshotCreating {
			// The content is read after the snapshot, so it can only err towards "used".
			entry.State, entry.Size, entry.Created, entry.Content = volume.SnapshotReady, taken.Size, taken.Created, record.Content
		}
		snapshot = *entry
		return nil
	})
	return snapshot, err
}

func (p *Provisioner) planSnapshot(v *store.Volume, wanted volume.Snapshot) (snapshot volume.Snapshot, err error) {
	record, err := warden.Update(v, func(record *fence.Record) error {
		if known := record.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil {
			snapshot = *known
			return nil
		}
		if len(record.Snapshots) >= p.limits.MaxSnapshots {
			return volume.ErrExhausted.Errorf("volume %s has %d snapshots, counting deleted ones that clones still use, and --max-snapshots is %d: "+
				"delete some, or wait for its clones to be flattened", record.Spec, len(record.Snapshots), p.limits.MaxSnapshots)
		}
		// With the token in its name, a late call cannot hit a later snapshot of the same CSI name.
		snapshot = wanted
		snapshot.Token, snapshot.State = volume.NewToken(), volume.SnapshotCreating
		snapshot.RBDName += "." + snapshot.Token
		record.Snapshots = append(record.Snapshots, snapshot)
		return record.CheckReady()
	})
	if record != nil && p.crowded(record) {
		err = errors.Join(err, p.schedule(v))
	}
	return snapshot, err
}

// DeleteSnapshot deletes a snapshot. Its data goes once no clone needs it.
func (p *Provisioner) DeleteSnapshot(s *ceph.Session, handle string) error {
	if old, ok := cephcsi.ParseHandle(handle); ok {
		return p.deleteInheritedSnapshot(s, old)
	}
	id, err := volume.ParseSnapshotID(handle)
	if err != nil {
		return unlessNotFound(err)
	}
	v, record, err := load(s, id.Volume)
	if v == nil {
		return err
	}
	if member := record.Snapshot(id.Token); member != nil && member.Group != "" && member.State != volume.SnapshotDeleted {
		return volume.ErrInvalid.Errorf("snapshot %s is a member of group snapshot %s: delete that instead", handle, member.Group)
	}
	snapshot, err := p.markDeleted(v, id.Token)
	if err != nil || snapshot == nil {
		return unlessNotFound(err)
	}
	failpoint.Reach("deletesnapshot.marked")
	if _, err := p.sweepSnapshot(v, *snapshot); err != nil {
		slog.Info("a deleted snapshot is left for the background", "snapshot", id.String(), "cause", err)
	}
	return nil
}

func (p *Provisioner) markDeleted(v *store.Volume, token string) (*volume.Snapshot, error) {
	record, err := warden.Update(v, func(record *fence.Record) error {
		if snapshot := record.Snapshot(token); snapshot != nil {
			snapshot.State = volume.SnapshotDeleted
		}
		return nil
	})
	if err != nil || record.Snapshot(token) == nil {
		return nil, err
	}
	// Without a nudge: the caller is about to do this work itself.
	return record.Snapshot(token), enqueue(v.Session, v.ID)
}

// sweepSnapshot removes a deleted snapshot from Ceph, or returns the clones that still need it.
func (p *Provisioner) sweepSnapshot(v *store.Volume, snapshot volume.Snapshot) ([]ceph.Child, error) {
	if err := unlistSnapshot(v, snapshot); err != nil {
		return nil, err
	}
	// RBD could keep it for the clones, but would then remove it later without a look at the volume's holder.
	children, err := v.Pool.Children(v.ID.Image, snapshot.RBDName)
	if err == nil && len(children) == 0 {
		var pool *ceph.Pool
		if pool, err = p.maintain(v); err == nil {
			err = pool.RemoveSnapshot(v.ID.Image, snapshot.RBDName)
		}
	}
	if err = unlessImageGone(v, err); err != nil || len(children) > 0 {
		return children, err
	}
	failpoint.Reach("deletesnapshot.removed")
	_, err = warden.Update(v, func(record *fence.Record) error { record.ForgetSnapshot(snapshot.Token); return nil })
	p.nudge()
	return nil, err
}

func unlistSnapshot(v *store.Volume, snapshot volume.Snapshot) error {
	if snapshot.ForClone {
		return nil
	}
	if err := store.Snapshots.Remove(v.Session, snapshotOf(v, snapshot).ID.String()); err != nil {
		return err
	}
	row, err := store.SnapshotNames.Get(v.Session, snapshot.Name)
	if err != nil || row.Value != v.ID {
		return err
	}
	if inUse, err := nameInUse(v.Session, row); err != nil || inUse {
		return err
	}
	return store.SnapshotNames.Drop(v.Session, row)
}

// unlessImageGone drops an error that only says that the image no longer exists.
func unlessImageGone(v *store.Volume, err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		if header, headerErr := v.Pool.Header(v.ID.Image); headerErr == nil && !header.Exists {
			return nil
		}
	}
	return err
}
