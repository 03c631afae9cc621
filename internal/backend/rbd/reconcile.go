package rbd

import (
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A waiting volume is scheduled again when its obstacle goes. This is for an obstacle that was removed by hand.
	lookAgainAfter = 10 * time.Minute
	// A deleted volume with no snapshot of ours can be kept only by a foreign one, whose removal we are not told of.
	keeperPoll = time.Minute
	// Nothing tells a volume that a mapping of its former clone has ended.
	formerClonePoll = 5 * time.Second
)

// Reconcile finishes the fences that a node has asked for, sweeps, flattens and purges. A mapping of a former clone
// can last for months, so while there is one, a call with polling set checks only that.
func (b *Backend) Reconcile(s *ceph.Session, id volume.ID, polling bool) (time.Duration, error) {
	v, rec, err := state.Lookup(s, id)
	if rec == nil {
		return 0, err
	}
	if !rec.Settled() {
		if failpoint.Without("settling") {
			return time.Second, nil // the job stays, for another controller
		}
		if err := b.config.Fencer.Settle(v); err != nil {
			return 0, err
		}
	}
	awaitsMapping, err := b.flattener.releaseFormerClones(v)
	if err != nil || (awaitsMapping && polling) {
		return formerClonePoll, err
	}
	wait, err := b.advance(v, rec)
	if awaitsMapping && err == nil {
		wait = formerClonePoll
	}
	return wait, err
}

// advance does all that can be done now, and returns what Reconcile does.
func (b *Backend) advance(v *state.Volume, rec *record.Record) (time.Duration, error) {
	swept, err := b.sweepSnapshots(v, rec)
	var flattenErr error
	if rec.Flatten {
		flattenErr = b.config.Leases.AsOnlyWorker(v, func(maintenance *ceph.Pool) error {
			return b.flattener.flatten(v, maintenance)
		})
	}
	// A flatten that has filled its pool must not hold up the purge that makes room.
	if err == nil && rec.Phase != record.Ready {
		var gone bool
		if gone, err = b.trash.reap(v, rec); gone {
			return 0, err
		}
	}
	err = errors.Join(err, flattenErr)
	switch {
	case err != nil, rec.Phase == record.Ready && swept:
		return 0, err
	case rec.Phase == record.Ready:
		return lookAgainAfter, nil
	}
	if wait := rec.Retained(time.Now()); wait > 0 {
		return min(wait, lookAgainAfter), nil
	}
	if len(rec.Snapshots) == 0 {
		return keeperPoll, nil
	}
	return lookAgainAfter, nil
}

// sweepSnapshots removes the deleted snapshots that it can, and reports whether none is left.
func (b *Backend) sweepSnapshots(v *state.Volume, rec *record.Record) (done bool, err error) {
	deleted := slices.DeleteFunc(slices.Clone(rec.Snapshots), func(snapshot volume.Snapshot) bool {
		return snapshot.State != volume.SnapshotDeleted
	})
	if len(deleted) == 0 {
		return true, nil
	}
	// Each clone of a volume leaves a deleted snapshot, and a look at each would make every clone dearer than the last.
	// After any other error the sweep takes that look, and reports what is wrong.
	cloned, glanceErr := v.Image().Snapshots().GlanceAtClones()
	if errors.Is(glanceErr, volume.ErrUnavailable) {
		return false, glanceErr
	}
	done = true
	for _, snapshot := range deleted {
		gone, clones, sweepErr := b.snapshots.sweep(v, snapshot, cloned[snapshot.RBDName])
		if errors.Is(sweepErr, volume.ErrUnavailable) {
			return false, sweepErr
		}
		err = errors.Join(err, sweepErr)
		if b.config.crowded(rec) && rec.Phase == record.Ready {
			err = errors.Join(err, b.flattener.askToFlatten(v, snapshot, clones))
		}
		done = done && gone
	}
	return done, err
}
