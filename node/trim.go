package node

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	trimLookInterval = 2 * time.Second
	// trimDelay follows a mount, so that a pod which has just started has the volume to itself. It also follows a failure.
	trimDelay = 10 * time.Minute
	trimChunk = 1024 * volume.MiB
	// chunkPatience is how long an unmount waits for the chunk that is being trimmed.
	chunkPatience = 10 * time.Second
)

var errUnstaged = errors.New("the volume is being unstaged")

// trimmer gives the free space of the node's filesystems back to Ceph, one volume at a time.
// It takes no volume's lock: a discard can wait for Ceph for good, and that must not hold up the end of a fenced mapping.
type trimmer struct {
	*Service
	// nextLook is by the name of a mapping.
	nextLook map[string]time.Time
}

func (t *trimmer) round(ctx context.Context) {
	nextLook := map[string]time.Time{}
	for _, a := range t.state.attachments() {
		period := a.trimPeriod(t.config.TrimEvery)
		if period == volume.TrimNever {
			continue
		}
		delay := min(time.Duration(period), trimDelay)
		next, known := t.nextLook[a.Mapping]
		switch {
		case !known:
			next = time.Now().Add(delay)
		case time.Now().After(next):
			var err error
			next, err = t.trimIfDue(ctx, a, period)
			if err != nil {
				next = time.Now().Add(delay)
				t.logFailure(ctx, a, err)
			}
		}
		nextLook[a.Mapping] = next
	}
	t.nextLook = nextLook
}

func (t *trimmer) logFailure(ctx context.Context, a *attachment, err error) {
	level := slog.LevelWarn
	if ctx.Err() != nil || !t.state.stillShows(a) {
		level = slog.LevelDebug // the plugin is stopping, or the volume has left
	}
	slog.Log(ctx, level, "could not trim", "volume", a.Handle, "error", err)
}

// trimPeriod returns TrimNever for anything but a writable filesystem that takes discards.
func (a *attachment) trimPeriod(ofNode volume.TrimPeriod) volume.TrimPeriod {
	_, noDiscard := a.Options.MapOption("notrim")
	noDiscard = noDiscard || a.Encrypted && a.Mounter == volume.FUSE
	if a.Phase != phaseStaged || !a.hasOwnFilesystem() || !a.writable() || noDiscard {
		return volume.TrimNever
	}
	return cmp.Or(a.Options.TrimEvery, ofNode, volume.TrimWeekly)
}

// trimIfDue returns the volume's next turn. The last trim is noted in Ceph, so a turn that passes while the volume is
// not mounted is made up for on whichever node has it next.
func (t *trimmer) trimIfDue(ctx context.Context, a *attachment, period volume.TrimPeriod) (time.Time, error) {
	last, err := askCeph(ctx, t, a, (*state.Volume).Trimmed)
	if err != nil {
		return last, err
	}
	// A volume with no such note starts its count now. So does one that a node with a wrong clock has trimmed.
	if now := time.Now(); !last.IsZero() && !last.After(now) {
		if turn := period.TurnAfter(last, a.Handle); turn.After(now) {
			return turn, nil
		}
		spared, err := t.spares(ctx, a)
		if err == nil && !spared {
			err = t.trim(ctx, a)
		}
		if err != nil {
			return last, err
		}
	}
	return askCeph(ctx, t, a, func(v *state.Volume) (time.Time, error) {
		now := time.Now()
		return period.TurnAfter(now, a.Handle), v.SetTrimmed(now)
	})
}

// spares reports whether the volume is a clone on fuse whose class does not ask for trims.
// Librbd would make an empty object for each one that is discarded, to hide the source's.
func (t *trimmer) spares(ctx context.Context, a *attachment) (bool, error) {
	if a.Mounter != volume.FUSE || a.Options.TrimEvery != 0 {
		return false, nil
	}
	return askCeph(ctx, t, a, func(v *state.Volume) (bool, error) {
		info, err := v.Image().Info()
		return info.Parent != nil, err
	})
}

func askCeph[T any](ctx context.Context, t *trimmer, a *attachment, work func(*state.Volume) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	return inCeph(ctx, t.newOperation(ctx, a.Handle, nil).ceph, work)
}

func (t *trimmer) trim(ctx context.Context, a *attachment) error {
	size, err := a.Device.Size()
	if err != nil {
		return err
	}
	started := time.Now()
	discarded, err := inChunks(ctx, size, func(start, length int64) (int64, error) {
		unlock, err := t.trimming.Lock(ctx, a.Mapping)
		if err != nil {
			return 0, err
		}
		defer unlock()
		if !t.state.stillShows(a) {
			return 0, errUnstaged
		}
		failpoint.Reach("trim.chunk")
		return filesystem.Trim(a.Device, a.StagingPath, start, length)
	})
	if err == nil {
		slog.Info("trimmed", "volume", a.Handle, "discarded", discarded, "took", time.Since(started).Round(time.Millisecond))
	}
	return err
}

// inChunks trims that many bytes a piece at a time, and rests after each piece for as long as it took.
func inChunks(ctx context.Context, size int64, trim func(start, length int64) (int64, error)) (total int64, _ error) {
	for start, length := int64(0), int64(trimChunk); start < size; {
		began := time.Now()
		discarded, err := trim(start, length)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return total, err
		}
		total += discarded
		// An older XFS discards the whole of each free extent that the range touches. With chunks that are smaller than
		// the extents, it would discard each of them many times.
		start, length = start+length, max(length, discarded)
		select {
		case <-ctx.Done():
			return total, ctx.Err()
		case <-time.After(time.Since(began)):
		}
	}
	return total, nil
}

// holdTrims waits for the mapping's running chunk, which keeps the mount busy, and holds off the next until release.
func (s *Service) holdTrims(a *attachment) (release func()) {
	ctx, cancel := context.WithTimeout(context.Background(), chunkPatience)
	defer cancel()
	release, err := s.trimming.Lock(ctx, a.Mapping)
	if err != nil {
		return func() {} // the unmount then says that the mount is in use
	}
	return release
}
