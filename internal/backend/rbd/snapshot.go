package rbd

import (
	"errors"
	"fmt"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// snapshotter takes and removes snapshots.
type snapshotter struct {
	Config
	book *backend.SnapshotBook
}

func snapshotID(v *state.Volume, snapshot volume.Snapshot) volume.SnapshotID {
	return volume.SnapshotID{Volume: v.ID, Token: snapshot.Token}
}

// take puts the snapshot in the record first, so that no RBD snapshot is ever unaccounted for.
func (n *snapshotter) take(v *state.Volume, wanted volume.Snapshot) (volume.Snapshot, error) {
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
	image, err := n.maintain(v)
	if err != nil {
		return volume.Snapshot{}, err
	}
	for {
		snapshot, err := n.plan(v, wanted)
		if err != nil {
			return volume.Snapshot{}, err
		}
		failpoint.Reach("snapshot.planned")
		ready, err := n.carryOut(v, image, snapshot)
		if err != nil {
			err = errors.Join(err, n.book.ReclaimIfDeleted(v, snapshot))
		}
		// This loop ends, as a volume's content changes at most twice in its life.
		if !errors.Is(err, errContentChanged) {
			return ready, err
		}
	}
}

var errContentChanged = errors.New("the volume was first used while its snapshot was taken")

// carryOut takes a snapshot that is planned, and marks it ready.
func (n *snapshotter) carryOut(v *state.Volume, image rbd.Image, planned volume.Snapshot) (volume.Snapshot, error) {
	taken, err := image.Snapshots().Take(planned.RBDName)
	kind := volume.KindOf(err)
	if kind == volume.ErrRefused || kind == volume.ErrExhausted || kind == volume.ErrDenied {
		// This error is final, so delete the snapshot.
		_, undoErr := backend.MarkSnapshotDeleted(v, planned.Token)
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

func (n *snapshotter) plan(v *state.Volume, wanted volume.Snapshot) (snapshot volume.Snapshot, err error) {
	rec, err := fencing.Update(v, func(rec *record.Record) error {
		if known := rec.SnapshotNamed(wanted.Name, wanted.ForClone); known != nil {
			snapshot = *known
			return nil
		}
		if len(rec.Snapshots) >= n.Limits.MaxSnapshots {
			return n.tooManySnapshots(rec)
		}
		snapshot, err = rec.PlanSnapshot(wanted, volume.NewToken())
		return err
	})
	if rec != nil && n.crowded(rec) {
		err = errors.Join(err, n.Jobs.Schedule(v.Session, v.ID))
	}
	return snapshot, err
}

func (n *snapshotter) tooManySnapshots(rec *record.Record) error {
	deleted := 0
	for _, snapshot := range rec.Snapshots {
		if snapshot.State == volume.SnapshotDeleted || snapshot.ForClone {
			deleted++
		}
	}
	advice := "delete some"
	if deleted > 0 {
		advice += fmt.Sprintf(`, or wait: %d of them are kept only for clones, `+
			`which are being flattened where that is safe, and "palisade who %s" names those that are left`,
			deleted, rec.Spec.Image)
	}
	return volume.ErrExhausted.Errorf("volume %s has %d snapshots, and --max-snapshots is %d: %s",
		rec.Spec, len(rec.Snapshots), n.Limits.MaxSnapshots, advice)
}
