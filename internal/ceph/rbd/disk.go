package rbd

/*
#cgo LDFLAGS: -lrbd -lrados
#include <stdlib.h>
#include <rbd/librbd.h>
*/
import "C"

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Disk is one image's data path, on a Ceph client of its own. It calls librbd
// directly: go-ceph has no asynchronous I/O, and cannot write zeroes.
type Disk struct {
	conn  *ceph.DataConn
	io    *rados.IOContext
	image C.rbd_image_t
	// fixedSize, if set, is the size that the disk keeps though its image grows.
	fixedSize atomic.Uint64
}

// Dial makes the client, with the newest OSD map. It touches no image.
func Dial(login ceph.Login, encrypt bool) (*Disk, error) {
	options := map[string]string{
		// The image's timestamps would cost a write each minute, and fail in a full pool.
		"rbd_atime_update_interval": "0",
		"rbd_mtime_update_interval": "0",
		// Start each request on the caller's thread, which saves waking another. That thread must not block,
		// so lift the objecter's limits: FUSE already bounds the requests in flight.
		"rbd_non_blocking_aio":       "false",
		"objecter_inflight_ops":      "1000000",
		"objecter_inflight_op_bytes": "1000000000000",
	}
	if encrypt {
		options["ms_client_mode"], options["ms_mon_client_mode"] = "secure", "secure"
	}
	conn, err := ceph.DialData(login, options)
	if err != nil {
		return nil, err
	}
	return &Disk{conn: conn}, nil
}

// Address returns the client's address.
func (d *Disk) Address() entity.Address { return d.conn.Address() }

// Open opens the image. A writer takes its lock, where it has one, and never hands it over.
func (d *Disk) Open(id volume.ID, readOnly bool) error {
	pool, err := d.conn.Rados().GetPoolByID(id.Pool)
	if err == nil {
		d.io, err = d.conn.Rados().OpenIOContext(pool)
	}
	if err != nil {
		return asNotFound(d.conn.Explain(err, fmt.Sprintf("open pool %d", id.Pool)))
	}
	d.io.SetNamespace(id.Namespace)
	imageID := C.CString(id.Image)
	defer C.free(unsafe.Pointer(imageID))
	var image C.rbd_image_t
	if readOnly {
		err = ceph.Result(C.rbd_open_by_id_read_only(ioctxOf(d.io), imageID, &image, nil))
	} else {
		err = ceph.Result(C.rbd_open_by_id(ioctxOf(d.io), imageID, &image, nil))
	}
	if err != nil {
		err = d.conn.Explain(err, "open image "+id.Image)
		if _, statErr := d.io.Stat(headerOf(id.Image)); ceph.ErrnoOf(statErr) == syscall.ENOENT {
			return asNotFound(err)
		}
		if errors.Is(err, syscall.ENOENT) {
			return missingPart(err)
		}
		return err
	}
	d.image = image
	var features C.uint64_t
	err = ceph.Result(C.rbd_get_features(image, &features))
	if err == nil && !readOnly && features&C.RBD_FEATURE_EXCLUSIVE_LOCK != 0 {
		err = ceph.Result(C.rbd_lock_acquire(image, C.RBD_LOCK_MODE_EXCLUSIVE))
	}
	return d.conn.Explain(err, "take the lock of image "+id.Image)
}

// Size returns the image's size in bytes.
func (d *Disk) Size() (uint64, error) {
	if fixed := d.fixedSize.Load(); fixed > 0 {
		return fixed, nil
	}
	var size C.uint64_t
	err := ceph.Result(C.rbd_get_size(d.image, &size))
	return uint64(size), err
}

// Zero frees a range. Unlike a discard, it leaves zeroes in every byte.
func (d *Disk) Zero(offset, length uint64) error {
	const most = 1 << 30 // librbd returns the length as an int
	for length > 0 {
		step := min(length, most)
		if err := ceph.Result(C.rbd_write_zeroes(d.image, C.uint64_t(offset), C.size_t(step), 0, 0)); err != nil {
			return err
		}
		offset, length = offset+step, length-step
	}
	return nil
}

// Flush waits for all earlier writes.
func (d *Disk) Flush() error { return ceph.Result(C.rbd_flush(d.image)) }

// Close flushes, and gives up the lock and the watch. After a nil error no write is in flight.
func (d *Disk) Close() error {
	if d.image == nil {
		return nil
	}
	if err := d.Flush(); err != nil {
		return d.conn.Explain(err, "flush")
	}
	return d.conn.Explain(ceph.Result(C.rbd_close(d.image)), "close")
}
