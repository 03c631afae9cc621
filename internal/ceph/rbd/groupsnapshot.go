package rbd

/*
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>
#include <rbd/librbd.h>

// Librbd has one thread for these callbacks, so they only tell a pipe.
static void on_quiesce(void *fd) { (void)!write((int)(intptr_t)fd, "q", 1); }
static void on_unquiesce(void *fd) {}

static int watch_quiesce(rbd_image_t image, int fd, uint64_t *handle) {
	return rbd_quiesce_watch(image, on_quiesce, on_unquiesce, (void *)(intptr_t)fd, handle);
}

static int no_progress(uint64_t done, uint64_t total, void *arg) { return 0; }

static int create_snapshot(rbd_image_t image, const char *name) {
	return rbd_snap_create2(image, name, 0, no_progress, NULL);
}
*/
import "C"

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/volume"
)

// gatherPatience is how long the first lock is held while the last is waited for.
const gatherPatience = 10 * time.Second

var errNotGathered = volume.ErrUnavailable.Errorf("the locks of the group's images were not had within %s",
	gatherPatience)

// Member is one image of a group snapshot.
type Member struct {
	// Image is on a maintenance connection.
	Image    Image
	Snapshot string
	// Hold is set for an image whose writer lends its lock, and so cannot write while this client has it.
	Hold bool
}

// TakeSnapshotsTogether snapshots the members. The snapshots of those with Hold set are all of the same moment.
//
// Librbd borrows an image's lock for a snapshot, and then asks the image's users to quiesce. None
// of them gets this client's answer until all have asked, and librbd keeps each lock until then.
func TakeSnapshotsTogether(ctx context.Context, members []Member) error {
	group, ctx := errgroup.WithContext(ctx)
	ctx, cancel := context.WithTimeout(ctx, gatherPatience)
	defer cancel()
	var missing atomic.Int64
	gathered := make(chan struct{})
	await := func() bool {
		select {
		case <-gathered:
			return true
		case <-ctx.Done():
			return false
		}
	}
	gather := func() bool {
		if missing.Add(-1) == 0 {
			failpoint.Reach("group.locked")
			close(gathered)
		}
		return await()
	}
	for _, member := range members {
		if member.Hold {
			missing.Add(1)
		}
	}
	if missing.Load() == 0 {
		close(gathered)
	}
	for _, member := range members {
		group.Go(func() error {
			if member.Hold {
				return member.snapshotHeld(gather)
			}
			// Wait until every writer has stopped: a write in flight here could still lead to one on another member.
			if !await() {
				return errNotGathered
			}
			_, err := member.Image.Snapshots().Take(member.Snapshot)
			return err
		})
	}
	return group.Wait()
}

func (m Member) snapshotHeld(gather func() bool) error {
	name := C.CString(m.Snapshot)
	defer C.free(unsafe.Pointer(name))
	asked, gathered := 0, false
	take := func(image C.rbd_image_t) error {
		stop, err := answerQuiesce(image, func() bool {
			asked++
			if asked > 1 {
				return true
			}
			gathered = gather()
			return gathered
		})
		if err != nil {
			return err
		}
		defer stop()
		return ceph.Result(C.create_snapshot(image, name))
	}
	err := m.Image.call("snapshot", func() error { return m.Image.withHandle(take) })
	switch {
	case asked > 0 && !gathered:
		return errNotGathered
	case err == nil && asked != 1:
		// The quiesce request that this call held up may have belonged to another snapshot.
		return volume.ErrBusy.Errorf("another snapshot of image %s in pool %s came in between: try again",
			m.Image.ID, m.Image.Pool.Name)
	}
	return err
}

// answerQuiesce lets each snapshot of the image go on once ready has returned true, until stop is called.
func answerQuiesce(image C.rbd_image_t, ready func() bool) (stop func(), err error) {
	questions, asker, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	var handle C.uint64_t
	if err := ceph.Result(C.watch_quiesce(image, C.int(asker.Fd()), &handle)); err != nil {
		return nil, errors.Join(err, questions.Close(), asker.Close())
	}
	var answering sync.WaitGroup
	var owed sync.Mutex
	answering.Go(func() {
		defer questions.Close()
		for one := make([]byte, 1); ; {
			if _, err := questions.Read(one); err != nil {
				return
			}
			owed.Lock()
			var answer C.int
			if !ready() {
				answer = -C.int(syscall.ECANCELED)
			}
			C.rbd_quiesce_complete(image, handle, answer)
			owed.Unlock()
		}
	})
	return func() {
		// Wait for an answer in progress. If its snapshot has given up, the unwatch would otherwise never return.
		owed.Lock()
		owed.Unlock() //nolint:staticcheck // only waits
		C.rbd_quiesce_unwatch(image, handle)
		_ = asker.Close()
		answering.Wait()
	}, nil
}
