package fencing

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/lab/agent"
	"github.com/palisade-csi/palisade/test/harness"
)

const pageSize = 4096

// A writer's slots are clear of those that tests fill by hand.
var writerSlots = []int{4, 9}

// writer is a busy pod: it overwrites and fsyncs each of its slots until it is stopped or gets an error.
type writer struct {
	stopping chan struct{}
	running  sync.WaitGroup

	mu      sync.Mutex
	streams []*stream
}

type stream struct {
	slot int
	// acknowledged is the last page that was fsynced, and attempted the last that was sent.
	acknowledged, attempted []byte
	count                   int
	err                     error
}

func startWriter(t *testing.T, pod *harness.Pod) *writer {
	t.Helper()
	w := &writer{stopping: make(chan struct{})}
	for _, slot := range writerSlots {
		file, offset, err := pod.Open(slot, os.O_WRONLY|os.O_CREATE)
		harness.Must(t, err)
		s := &stream{slot: slot}
		w.streams = append(w.streams, s)
		w.running.Go(func() { w.run(t, s, file, offset) })
	}
	w.awaitProgress(t)
	return w
}

func (w *writer) run(t *testing.T, s *stream, file *agent.File, offset int64) {
	ctx := t.Context()
	defer func() { _ = file.Close(ctx) }()
	for {
		page := harness.Random(pageSize)
		w.locked(func() { s.attempted = page })
		_, err := file.WriteAt(ctx, page, offset)
		if err == nil {
			err = file.Sync(ctx)
		}
		if err != nil {
			w.locked(func() { s.err = err })
			return
		}
		w.locked(func() { s.acknowledged, s.count = page, s.count+1 })
		select {
		case <-w.stopping:
			return
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func (w *writer) locked(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *writer) snapshot() (streams []stream) {
	w.locked(func() {
		for _, s := range w.streams {
			streams = append(streams, *s)
		}
	})
	return streams
}

// awaitProgress waits until each slot has taken a write that began after this call.
func (w *writer) awaitProgress(t *testing.T) {
	t.Helper()
	before := w.snapshot()
	harness.Eventually(t, "the writer to go on", func() error {
		for i, s := range w.snapshot() {
			if harness.Must(t, s.err); s.count < before[i].count+2 {
				return fmt.Errorf("slot %d has had %d writes", s.slot, s.count)
			}
		}
		return nil
	})
}

// awaitStall waits until each slot has a write on its way.
func (w *writer) awaitStall(t *testing.T) {
	t.Helper()
	harness.Eventually(t, "the writer to be stuck", func() error {
		before := w.snapshot()
		time.Sleep(300 * time.Millisecond)
		for i, s := range w.snapshot() {
			if harness.Must(t, s.err); s.count != before[i].count || bytes.Equal(s.attempted, s.acknowledged) {
				return fmt.Errorf("slot %d still takes writes", s.slot)
			}
		}
		return nil
	})
}

// stop checks that the writer still works and has never had an error.
func (w *writer) stop(t *testing.T) {
	t.Helper()
	w.awaitProgress(t)
	close(w.stopping)
	for _, err := range w.awaitEnd(t) {
		harness.Must(t, err)
	}
}

func (w *writer) awaitEnd(t *testing.T) (errs []error) {
	t.Helper()
	select {
	case <-inBackground(func() error { w.running.Wait(); return nil }):
	case <-time.After(harness.Patience):
		t.Fatalf("the writer has not ended in %s", harness.Patience)
	}
	for _, s := range w.snapshot() {
		errs = append(errs, s.err)
	}
	return errs
}

// wantFailure waits until each slot has had an I/O error.
func (w *writer) wantFailure(t *testing.T) {
	t.Helper()
	for _, err := range w.awaitEnd(t) {
		wantIOError(t, err)
	}
}

// wantKept checks that a pod finds what the writer fsynced last, or the one write that it sent after that.
func (w *writer) wantKept(t *testing.T, pod *harness.Pod) {
	t.Helper()
	for _, s := range w.snapshot() {
		page, err := pod.Read(s.slot, pageSize)
		harness.Must(t, err)
		if !bytes.Equal(page, s.acknowledged) && !bytes.Equal(page, s.attempted) {
			t.Fatalf("slot %d on %s has lost the last of its %d acknowledged writes", s.slot, pod.Node.Name, s.count)
		}
	}
}

// wantIOError takes what a kernel says of a device that is cut off, or of a filesystem that has stopped on one.
func wantIOError(t testing.TB, err error) {
	t.Helper()
	if errno, _ := errors.AsType[syscall.Errno](err); !slices.Contains([]syscall.Errno{syscall.EIO, syscall.EROFS}, errno) {
		t.Fatalf("got %v, want an I/O error", err)
	}
}
