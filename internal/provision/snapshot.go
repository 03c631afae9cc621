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
	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshot is a snapshot that is ready, with its id.
type Snapshot struct {
	volume.Snapshot
	ID volume.SnapshotID
	// handle is the id that it was asked for by, which may be ceph-csi's.
	handle string
}

func snapshotOf(v *state.Volume, snapshot volume.Snapshot) Snapshot {
	return Snapshot{Snapshot: snapshot, ID: volume.SnapshotID{Volume: v.ID, Token: snapshot.Token}}
}

// aliasOf returns the handle by which a volume was named, unless that is its id.
func aliasOf(v *state.Volume, handle string) string {
	if handle == v.ID.String() {
		return ""
	}
	return handle
}

// CreateSnapshot snapshots a volume, or returns the snapshot that the same call made before.
func (p *Provisioner) CreateSnapshot(s *ceph.Session, handle, name string, class volume.SnapshotClass) (Snapshot, error) {
	v, err := state.Open(s, handle)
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
			err = errors.Join(err, state.SnapshotNames.Drop(s, claim))
		}
		return Snapshot{}, err
	}
	snapshot := snapshotOf(v, taken)
	return snapshot, state.Snapshots.Put(s, snapshot.ID.String(), state.Listed{})
}

// claimSnapshotName ties a name to the volume, unless another volume has a snapshot of that name.
func claimSnapshotName(v *state.Volume, name string) (state.Row[volume.ID], error) {
	for {
		row, err := state.SnapshotNames.Get(v.Session, name)
		if err != nil || row.Value == v.ID {
			return row, err
		}
		if inUse, err := nameInUse(v.Session, row); err != nil {
			return row, err
		} else if inUse {
			return row, volume.ErrExists.Errorf("snapshot %q already exists, of volume %s", name, row.Value)
		}
		if row, err = state.SnapshotNames.Replace(v.Session, row, v.ID); !errors.Is(err, volume.ErrConflict) {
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

// takeSnapshot puts the snapshot in the record first, so that no RBD snapshot is ever unaccounted for.
func (p *Provisioner) takeSnapshot(v *state.Volume, wanted volume.Snapshot) (volume.Snapshot, error) {
	rec, _, err := catchUp(v)
	if err != nil {
		return volume.Snapshot{}, err
	}
	if known := rec.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil && known.State == volume.SnapshotReady {
		return *known, nil
	}
	if err := rec.CheckReady(); err != nil {
		return volume.Snapshot{}, err
	}
	pool, err := p.maintain(v)
	if err != nil {
		return volume.Snapshot{}, err
	}
	for {
		snapshot, err := p.planSnapshot(v, wanted)
		if err != nil {
			return volume.Snapshot{}, err
		}
		failpoint.Reach("snapshot.planned")
		ready, err := p.carryOut(v, pool, snapshot)
		if err != nil {
			err = errors.Join(err, p.reclaimIfDeleted(v, snapshot))
		}
		// A volume's content changes at most twice in its life.
		if !errors.Is(err, errContentChanged) {
			return ready, err
		}
	}
}

var errContentChanged = errors.New("the volume was first used while its snapshot was taken")

// carryOut takes a snapshot that is planned, and marks it ready.
func (p *Provisioner) carryOut(v *state.Volume, pool *ceph.Pool, planned volume.Snapshot) (volume.Snapshot, error) {
	taken, err := v.ImageOn(pool).Snapshots().Take(planned.RBDName)
	if kind := volume.KindOf(err); kind == volume.ErrRefused || kind == volume.ErrExhausted || kind == volume.ErrDenied {
		// This error is final, so delete the snapshot.
		_, undoErr := p.markDeleted(v, planned.Token)
		return volume.Snapshot{}, errors.Join(err, undoErr)
	}
	if err != nil {
		return volume.Snapshot{}, err
	}
	failpoint.Reach("snapshot.taken")
	defer failpoint.Reach("snapshot.recorded")
	return recordSnapshot(v, planned.Token, taken)
}

func recordSnapshot(v *state.Volume, token string, taken rbd.Snapshot) (snapshot volume.Snapshot, err error) {
	_, err = fencing.Update(v, func(rec *record.Record) error {
		snapshot, err = rec.FinishSnapshot(token, taken.Size, taken.Created)
		return err
	})
	if err == nil && snapshot.State == volume.SnapshotDeleted {
		err = errContentChanged
	}
	return snapshot, err
}

// reclaimIfDeleted has a snapshot removed that a failed call may have made after its deletion.
func (p *Provisioner) reclaimIfDeleted(v *state.Volume, late volume.Snapshot) error {
	return v.Session.Regardless(discardTimeout, func(s *ceph.Session) error {
		v, err := state.OpenID(s, v.ID)
		var deleted bool
		if err == nil {
			_, err = fencing.Apply(v, func(rec *record.Record) { deleted = rec.ReclaimSnapshot(late, time.Now().UTC()) })
		}
		if err != nil || !deleted {
			return volume.IgnoreNotFound(err)
		}
		return p.jobs.Schedule(v.Session, v.ID)
	})
}

func (p *Provisioner) planSnapshot(v *state.Volume, wanted volume.Snapshot) (snapshot volume.Snapshot, err error) {
	rec, err := fencing.Update(v, func(rec *record.Record) error {
		if known := rec.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil {
			snapshot = *known
			return nil
		}
		if len(rec.Snapshots) >= p.limits.MaxSnapshots {
			return p.tooManySnapshots(rec)
		}
		snapshot, err = rec.PlanSnapshot(wanted, volume.NewToken())
		return err
	})
	if rec != nil && p.crowded(rec) {
		err = errors.Join(err, p.jobs.Schedule(v.Session, v.ID))
	}
	return snapshot, err
}

func (p *Provisioner) tooManySnapshots(rec *record.Record) error {
	deleted := 0
	for _, snapshot := range rec.Snapshots {
		if snapshot.State == volume.SnapshotDeleted || snapshot.ForClone {
			deleted++
		}
	}
	advice := "delete some"
	if deleted > 0 {
		advice += fmt.Sprintf(`, or wait: %d of them are kept only for clones, which are being flattened where that is safe, `+
			`and "palisade who %s" names those that are left`, deleted, rec.Spec.Image)
	}
	return volume.ErrExhausted.Errorf("volume %s has %d snapshots, and --max-snapshots is %d: %s",
		rec.Spec, len(rec.Snapshots), p.limits.MaxSnapshots, advice)
}
