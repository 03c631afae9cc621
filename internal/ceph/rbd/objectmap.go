package rbd

/*
#include <errno.h>
#include <rbd/librbd.h>

static int rebuild_unless_stopped(uint64_t done, uint64_t total, void *stopped) {
	return __atomic_load_n((int32_t *)stopped, __ATOMIC_RELAXED) ? -ECANCELED : 0;
}

static int rebuild_if_invalid(rbd_image_t image, int32_t *stopped) {
	uint64_t flags;
	int failure = rbd_get_flags(image, &flags);
	if (failure < 0 || !(flags & RBD_FLAG_OBJECT_MAP_INVALID)) {
		return failure;
	}
	return rbd_rebuild_object_map(image, rebuild_unless_stopped, stopped);
}
*/
import "C"

import (
	"encoding/binary"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A client enters an object in the object map before it copies it from the parent. If it crashes in between, an older
// librbd's flatten skips that object, and its data is lost. This is Ceph's issue 68998, which Ceph 20 no longer has.
func flattenTrustsObjectMap() bool { return librbdBefore(20) }

// librbdBefore reports whether this program's librbd is from before that release of Ceph.
func librbdBefore(release C.int) bool {
	var major, minor, extra C.int
	C.rbd_version(&major, &minor, &extra)
	return major == 1 && minor < release
}

// DistrustObjectMap marks a clone's object map as invalid, where its flatten would otherwise trust that.
// The lock's holder must reread the header before the flatten, and RebuildObjectMap must follow it.
func (i Image) DistrustObjectMap() error {
	if !flattenTrustsObjectMap() {
		return nil
	}
	image, err := i.Info()
	if err != nil || image.Parent == nil || !slices.Contains(image.Features, volume.ObjectMap) {
		return err
	}
	flags := binary.LittleEndian.AppendUint64(nil, C.RBD_FLAG_OBJECT_MAP_INVALID|C.RBD_FLAG_FAST_DIFF_INVALID)
	return i.setInHeader(map[string][]byte{"flags": flags})
}

// RebuildObjectMap rebuilds an object map that is marked as invalid.
func (i Image) RebuildObjectMap() error {
	return i.callLong("rebuild the object map of", func(stopped *C.int32_t) error {
		return i.withHandle(func(image C.rbd_image_t) error {
			return ceph.Result(C.rebuild_if_invalid(image, stopped))
		})
	})
}
