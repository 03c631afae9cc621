package rbd

/*
#include <rados/librados.h>

static int call_rbd_class(rados_ioctx_t io, const char *object, const char *method,
                          const char *request, size_t length) {
	return rados_exec(io, object, "rbd", method, request, length, NULL, 0);
}
*/
import "C"

import (
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph"
)

// callRBDClass runs a method of the OSDs' class "rbd" that has no reply, for a change that librbd has no call for.
func callRBDClass(p *ceph.Pool, object, method string, request []byte) error {
	return ceph.Result(C.call_rbd_class(ioctxOf(p.IO()), bytesOf([]byte(object+"\x00")), bytesOf([]byte(method+"\x00")),
		bytesOf(request), C.size_t(len(request))))
}

func ioctxOf(io *rados.IOContext) C.rados_ioctx_t { return C.rados_ioctx_t(io.Pointer()) }

func bytesOf(buffer []byte) *C.char { return (*C.char)(unsafe.Pointer(unsafe.SliceData(buffer))) }
