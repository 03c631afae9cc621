package ceph

/*
#cgo LDFLAGS: -lrbd
#include <stdlib.h>
#include <rbd/librbd.h>
*/
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Disk is one image's data path, on a Ceph client of its own. It calls librbd
// directly: go-ceph has no asynchronous I/O, and cannot write zeroes.
type Disk struct {
	conn
	io    *rados.IOContext
	image C.rbd_image_t
}

// Dial makes the client, with the newest OSD map. It touches no image.
func Dial(login Login, encrypt bool) (*Disk, error) {
	disk := &Disk{conn: conn{login: login}}
	// The image's timestamps would cost a write each minute, and fail in a full pool.
	options := map[string]string{"rbd_atime_update_interval": "0", "rbd_mtime_update_interval": "0"}
	// Starting a request on the caller's thread saves waking another. It must not wait there, and FUSE bounds what is under way.
	options["rbd_non_blocking_aio"], options["objecter_inflight_ops"], options["objecter_inflight_op_bytes"] = "false", "1000000", "1000000000000"
	if encrypt {
		options["ms_client_mode"], options["ms_mon_client_mode"] = "secure", "secure"
	}
	if err := disk.connect(data, options); err != nil {
		return nil, err
	}
	return disk, disk.explain(disk.rados.WaitForLatestOSDMap(), "wait for the OSD map")
}

// Address returns the client's address.
func (d *Disk) Address() record.Address { return d.address }

// Open opens the image. A writer takes its lock, where it has one, and never hands it over.
func (d *Disk) Open(id volume.ID, readOnly bool) error {
	pool, err := d.rados.GetPoolByID(id.Pool)
	if err == nil {
		d.io, err = d.rados.OpenIOContext(pool)
	}
	if err != nil {
		return d.explain(err, fmt.Sprintf("open pool %d", id.Pool))
	}
	d.io.SetNamespace(id.Namespace)
	imageID := C.CString(id.Image)
	defer C.free(unsafe.Pointer(imageID))
	var image C.rbd_image_t
	if readOnly {
		err = result(C.rbd_open_by_id_read_only(ioctxOf(d.io), imageID, &image, nil))
	} else {
		err = result(C.rbd_open_by_id(ioctxOf(d.io), imageID, &image, nil))
	}
	if err != nil {
		return d.explain(err, "open image "+id.Image)
	}
	d.image = image
	var features C.uint64_t
	err = result(C.rbd_get_features(image, &features))
	if err == nil && !readOnly && features&C.RBD_FEATURE_EXCLUSIVE_LOCK != 0 {
		err = result(C.rbd_lock_acquire(image, C.RBD_LOCK_MODE_EXCLUSIVE))
	}
	return d.explain(err, "take the lock of image "+id.Image)
}

// Size returns the image's size in bytes.
func (d *Disk) Size() (uint64, error) {
	var size C.uint64_t
	err := result(C.rbd_get_size(d.image, &size))
	return uint64(size), err
}

// Zero frees a range. Unlike a discard, it leaves zeroes in every byte.
func (d *Disk) Zero(offset, length uint64) error {
	const most = 1 << 30 // librbd returns the length as an int
	for length > 0 {
		step := min(length, most)
		if err := result(C.rbd_write_zeroes(d.image, C.uint64_t(offset), C.size_t(step), 0, 0)); err != nil {
			return err
		}
		offset, length = offset+step, length-step
	}
	return nil
}

// Flush waits for all earlier writes.
func (d *Disk) Flush() error { return result(C.rbd_flush(d.image)) }

// Close flushes, and gives up the lock and the watch. After a nil error no write is in flight.
func (d *Disk) Close() error {
	if d.image == nil {
		return nil
	}
	if err := d.Flush(); err != nil {
		return d.explain(err, "flush")
	}
	return d.explain(result(C.rbd_close(d.image)), "close")
}

func bytesOf(buffer []byte) *C.char { return (*C.char)(unsafe.Pointer(unsafe.SliceData(buffer))) }
