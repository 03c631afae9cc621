package rbd

/*
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <rbd/librbd.h>

// Librbd asks before each object, and ends the operation at an error.
static int unless_stopped(uint64_t done, uint64_t total, void *stopped) {
	return __atomic_load_n((int32_t *)stopped, __ATOMIC_RELAXED) ? -ECANCELED : 0;
}

static int purge_image(rados_ioctx_t io, const char *id, int32_t *stopped) {
	return rbd_trash_remove_with_progress(io, id, true, unless_stopped, stopped);
}

static int flatten_image(rbd_image_t image, int32_t *stopped) {
	return rbd_flatten_with_progress(image, unless_stopped, stopped);
}
*/
import "C"

import (
	"context"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/palisade-csi/palisade/internal/ceph"
)

// callLong is call for an operation that visits every object of an image. It is cut short when the session ends, so
// that a controller which is told to stop leaves no lock or lease, and the next has nothing to fence.
func (i Image) callLong(verb string, call func(stopped *C.int32_t) error) error {
	stopped := new(int32)
	defer context.AfterFunc(i.Pool.Context(), func() { atomic.StoreInt32(stopped, 1) })()
	return i.call(verb, func() error { return call((*C.int32_t)(stopped)) })
}

// Purge removes an image from the trash, data and all. One that is not there is no error.
func (t TrashEntry) Purge() error {
	id := C.CString(t.ID)
	defer C.free(unsafe.Pointer(id))
	return Image(t).callLong("purge", func(stopped *C.int32_t) error {
		return ceph.Ignore(ceph.Result(C.purge_image(ioctxOf(t.Pool.IO()), id, stopped)), syscall.ENOENT)
	})
}

// Flatten copies into a clone all that it still reads from its parent.
// Where the lock's holder does that, it cannot be cut short.
func (i Image) Flatten() error {
	if image, err := i.Info(); err != nil || image.Parent == nil {
		return err
	}
	return i.callLong("flatten", func(stopped *C.int32_t) error {
		return i.withHandle(func(image C.rbd_image_t) error { return ceph.Result(C.flatten_image(image, stopped)) })
	})
}
