package rbd

/*
#include <stdlib.h>
#include <rbd/librbd.h>
*/
import "C"

import (
	"unsafe"

	"github.com/palisade-csi/palisade/internal/ceph"
)

// withHandle opens an image to write, for the calls of librbd that go-ceph lacks.
func (i Image) withHandle(use func(C.rbd_image_t) error) error {
	id := C.CString(i.ID)
	defer C.free(unsafe.Pointer(id))
	var image C.rbd_image_t
	if err := ceph.Result(C.rbd_open_by_id(ioctxOf(i.Pool.IO()), id, &image, nil)); err != nil {
		return err
	}
	defer func() { i.Pool.Link.NoteClose(ceph.Result(C.rbd_close(image))) }()
	return use(image)
}
