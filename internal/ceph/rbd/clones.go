package rbd

/*
#include <stdlib.h>
#include <rados/librados.h>

static int list_children(rados_ioctx_t io, const char *header, const char *request, char *reply, size_t room) {
	return rados_exec(io, header, "rbd", "children_list", request, sizeof(uint64_t), reply, room);
}
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Clones are what reads through to a snapshot.
type Clones struct {
	// Images are the clones of format 2, those in the trash too.
	Images []volume.ID
	// Protected is set if somebody has protected the snapshot. It may then have clones of format 1.
	Protected bool
}

// Any reports whether the snapshot has clones, or may have.
func (c Clones) Any() bool { return c.Protected || len(c.Images) > 0 }

// Clones returns the clones of a snapshot, even if it is in RBD's own trash. A snapshot that is gone has none.
func (s Snapshots) Clones(snapshot string) (Clones, error) {
	clones, err := s.clonesOf(func(name string) bool { return name == snapshot }, s.children)
	return clones[snapshot], err
}

// AllClones returns the clones of each snapshot that has any, by its name.
func (s Snapshots) AllClones() (map[string]Clones, error) {
	return s.clonesOf(everySnapshot, s.children)
}

// HasClones reports whether any snapshot of the image has a clone, whoever made either.
func (s Snapshots) HasClones() (bool, error) {
	clones, err := s.AllClones()
	return len(clones) > 0, err
}

// GlanceAtClones is AllClones without a round trip for each snapshot. It relies on the keys in RBD's header,
// which Ceph may change, so it can prove that a snapshot has clones but not that it has none.
func (s Snapshots) GlanceAtClones() (map[string]Clones, error) {
	const prefix = "snap_children_"
	entries, err := omap.Of(s.Pool, headerOf(s.ID)).List(prefix, "", 0)
	if err != nil || len(entries) == 0 {
		return nil, err
	}
	encoded := make(map[string]string, len(entries))
	for _, entry := range entries {
		encoded[entry.Key] = entry.Value
	}
	return s.clonesOf(everySnapshot, func(snapshotID uint64) ([]volume.ID, error) {
		children, found := encoded[fmt.Sprintf("%s%016x", prefix, snapshotID)]
		if !found {
			return nil, nil
		}
		return decodeChildren(s.Pool.Place.Cluster, []byte(children))
	})
}

func everySnapshot(string) bool { return true }

// clonesOf reads the image's own header. Librbd's listing reads every pool, and so waits for any that is down.
func (s Snapshots) clonesOf(
	wanted func(snapshot string) bool, childrenOf func(snapshotID uint64) ([]volume.ID, error),
) (map[string]Clones, error) {
	snapshots, err := s.List()
	if err != nil {
		return nil, err
	}
	all := map[string]Clones{}
	for _, snapshot := range snapshots {
		if !wanted(snapshot.Name) {
			continue
		}
		children, err := childrenOf(snapshot.id)
		if err != nil {
			return nil, err
		}
		clones := all[snapshot.Name]
		clones.Protected = clones.Protected || snapshot.protected
		for _, child := range children {
			// A clone stays listed after its pool was deleted.
			if _, err := s.Pool.Link.Pool(child.Place); err == nil {
				clones.Images = append(clones.Images, child)
			} else if !errors.Is(err, volume.ErrNotFound) {
				return nil, err
			}
		}
		if clones.Any() {
			all[snapshot.Name] = clones
		}
	}
	return all, nil
}

func (s Snapshots) children(snapshotID uint64) (children []volume.ID, err error) {
	header := C.CString(headerOf(s.ID))
	defer C.free(unsafe.Pointer(header))
	request := binary.LittleEndian.AppendUint64(nil, snapshotID)
	err = Image(s).call("list the clones of", func() (err error) {
		for reply := make([]byte, 4096); ; reply = make([]byte, 4*len(reply)) {
			room := C.size_t(len(reply))
			length := C.list_children(ioctxOf(s.Pool.IO()), header, bytesOf(request), bytesOf(reply), room)
			err = ceph.Result(length)
			if err == nil {
				children, err = decodeChildren(s.Pool.Place.Cluster, reply[:length])
				return err
			}
			if !errors.Is(err, syscall.ERANGE) {
				return ceph.Ignore(err, syscall.ENOENT)
			}
		}
	})
	return children, err
}

var errShortReply = errors.New("the OSD's reply is cut short")

// decodeChildren reads Ceph's encoding of a set of ChildImageSpec: a count, and then for each two bytes of version
// and a body with its length. The body has a pool id, an image id and, from version 2, a namespace.
func decodeChildren(cluster string, reply []byte) (children []volume.ID, _ error) {
	if len(reply) < 4 {
		return nil, errShortReply
	}
	rest := reply[4:]
	for range binary.LittleEndian.Uint32(reply) {
		body, after, whole := cutSized(rest[min(2, len(rest)):])
		if !whole || len(body) < 8 {
			return nil, errShortReply
		}
		image, more, whole := cutSized(body[8:])
		if !whole {
			return nil, errShortReply
		}
		namespace, _, _ := cutSized(more)
		pool := int64(binary.LittleEndian.Uint64(body))
		place := volume.Place{Cluster: cluster, Pool: pool, Namespace: string(namespace)}
		children = append(children, volume.ID{Place: place, Image: string(image)})
		rest = after
	}
	return children, nil
}

// cutSized splits off a field that starts with its length.
func cutSized(data []byte) (field, rest []byte, whole bool) {
	if len(data) < 4 || int64(binary.LittleEndian.Uint32(data)) > int64(len(data)-4) {
		return nil, nil, false
	}
	end := 4 + int(binary.LittleEndian.Uint32(data))
	return data[4:end], data[end:], true
}
