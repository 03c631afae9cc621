package node

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	replayPoll = 250 * time.Millisecond
	// readerPatience is how long a replayer waits for the nodes that are only reading the journal to unmap.
	readerPatience = 30 * time.Second
)

var errMustReplay = errors.New("its journal is this node's to replay")

// These keep a mount from replaying the journal.
var noReplayFlags = []string{"norecovery", "noload"}

// stageReader stages a filesystem read-only, once its journal has been replayed by this node or by another.
func (o stager) stageReader(rec *record.Record, request stageRequest) error {
	stage := func() error { return o.stage(rec, request) }
	err := o.whileAwaitingReplay(time.Hour, stage)
	if !errors.Is(err, errMustReplay) {
		return err
	}
	if o.hasNoMapping() { // else the read-only mapping could not be taken down
		slog.Info("replaying the journal of a read-only volume", "volume", rec.Spec.ImagePath())
		replay := request
		replay.replay = true
		err = o.whileAwaitingReplay(readerPatience, func() error { return o.stage(rec, replay) })
	}
	if err := errors.Join(err, o.endReplay(rec)); err != nil {
		return err
	}
	err = o.whileAwaitingReplay(time.Hour, stage)
	if errors.Is(err, errMustReplay) {
		err = volume.ErrRefused.Errorf("volume %s was mounted for writing, and its journal still needs a replay: "+
			"see the node's kernel log", rec.Spec)
		return errors.Join(err, o.endReplay(rec))
	}
	return err
}

// whileAwaitingReplay repeats a staging while other nodes are in its way, and its caller still waits.
func (o stager) whileAwaitingReplay(patience time.Duration, stage func() error) error {
	deadline := time.Now().Add(patience)
	if callers, set := o.ctx.Deadline(); set && callers.Before(deadline) {
		deadline = callers.Add(-4 * replayPoll) // so that the caller hears which node it was
	}
	for {
		err := stage()
		if !errors.Is(err, record.ErrAwaitsReplay) || !o.hasNoMapping() || time.Now().After(deadline) {
			return err
		}
		o.step("waiting for its journal to be replayed")
		time.Sleep(replayPoll)
	}
}

// checkJournal lets a read-only mapping be mounted if it has no journal to replay. Otherwise it claims the replay.
func (f stagedFilesystem) checkJournal(rec *record.Record) error {
	a := f.a
	// These flags ask to leave a crashed volume untouched. They are ignored for a clone, which always has a journal.
	if rec.Spec.Source == (volume.Source{}) && slices.ContainsFunc(a.MountFlags, skipsReplay) {
		return nil
	}
	// Without these flags, the mount fails if this check misses a journal.
	a.MountFlags = slices.DeleteFunc(slices.Clone(a.MountFlags), skipsReplay)
	needed, err := filesystem.NeedsReplay(a.Device, a.Access.Filesystem)
	if err != nil || !needed && !rec.Growing {
		return err
	}
	if err := f.changeRecord(fencing.BeginReplay); err != nil {
		return err
	}
	return errMustReplay
}

func skipsReplay(flag string) bool { return slices.Contains(noReplayFlags, flag) }

func (o stager) endReplay(rec *record.Record) error {
	ticket := rec.Holder(o.config.NodeID, o.handle).Ticket()
	return o.ceph.Regardless(func(v fencing.Volume) error { return o.fencer.EndReplay(v, ticket) })
}
