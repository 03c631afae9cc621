package node

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	replayPoll = 250 * time.Millisecond
	// readerPatience is how long a replayer waits for the other nodes, which are only looking at the journal, to unmap.
	readerPatience = 30 * time.Second
)

var errMustReplay = errors.New("its journal is this node's to replay")

// These keep a mount from replaying the journal.
var noReplayFlags = []string{"norecovery", "noload"}

// stageReader stages a filesystem read-only, once its journal has been replayed by this node or by another.
func (o *operation) stageReader(rec *record.Record, order stageOrder) error {
	stage := func() error { return o.stageOrUndo(rec, order) }
	err := o.whileAwaitingReplay(time.Hour, stage)
	if !errors.Is(err, errMustReplay) {
		return err
	}
	if o.attached == nil || o.attached.Phase == lost { // else the read-only mapping could not be taken down
		slog.Info("replaying the journal of a read-only volume", "volume", rec.Spec.String())
		replay := order
		replay.replay = true
		err = o.whileAwaitingReplay(readerPatience, func() error { return o.stageOrUndo(rec, replay) })
	}
	if err := errors.Join(err, o.endReplay(rec)); err != nil {
		return err
	}
	if err = o.whileAwaitingReplay(time.Hour, stage); errors.Is(err, errMustReplay) {
		return errors.Join(volume.ErrRefused.Errorf("volume %s was mounted for writing, and its journal still needs a replay: "+
			"see the node's kernel log", rec.Spec), o.endReplay(rec))
	}
	return err
}

// whileAwaitingReplay repeats a staging while other nodes are in its way, and its caller still waits.
func (o *operation) whileAwaitingReplay(patience time.Duration, stage func() error) error {
	deadline := time.Now().Add(patience)
	if callers, set := o.ctx.Deadline(); set && callers.Before(deadline) {
		deadline = callers.Add(-4 * replayPoll) // so that the caller hears which node it was
	}
	for {
		err := stage()
		undone := o.attached == nil || o.attached.Phase == lost
		if !errors.Is(err, record.ErrAwaitsReplay) || !undone || time.Now().After(deadline) {
			return err
		}
		o.step("waiting for its journal to be replayed")
		time.Sleep(replayPoll)
	}
}

// checkJournal lets a read-only mapping be mounted if it has no journal to replay. Otherwise it claims the replay.
func (o *operation) checkJournal(rec *record.Record) error {
	a := o.attached
	// On an original, such a flag asks to leave a crashed volume untouched. A copy always starts with such a journal.
	if rec.Spec.Source == (volume.Source{}) && slices.ContainsFunc(a.MountFlags, skipsReplay) {
		return nil
	}
	a.MountFlags = slices.DeleteFunc(slices.Clone(a.MountFlags), skipsReplay) // so a journal that was missed fails the mount
	needed, err := filesystem.NeedsReplay(a.Device, a.Access.Filesystem)
	if err != nil || !needed && !rec.Growing {
		return err
	}
	address := a.Address
	if err := o.rec(func(v *state.Volume) error { return fencing.BeginReplay(v, address) }); err != nil {
		return err
	}
	return errMustReplay
}

func skipsReplay(flag string) bool { return slices.Contains(noReplayFlags, flag) }

func (o *operation) endReplay(rec *record.Record) error {
	ticket := rec.Holder(o.config.NodeID, o.handle).Ticket()
	return o.rec(func(v *state.Volume) error { return o.fencer.EndReplay(v, ticket) })
}

// mapsReadOnly reports whether the device itself refuses writes.
func (a *attachment) mapsReadOnly() bool { return a.Access.ReadOnly && !a.Replay }

// stagingFlags returns the flags that the filesystem is mounted with.
func (a *attachment) stagingFlags() []string {
	if !a.Replay {
		return a.MountFlags
	}
	return slices.DeleteFunc(slices.Clone(a.MountFlags), func(flag string) bool { return flag == "ro" || skipsReplay(flag) })
}
