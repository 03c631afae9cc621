// Package cephcsi has all that knows ceph-csi: its handles, the attributes of its PVs, its journal and images in
// Ceph, and the moving of a PVC from it and back.
package cephcsi

import (
	"fmt"
	"regexp"
	"strconv"

	"github.com/palisade-csi/palisade/internal/volume"
)

const uuidPattern = `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`

var (
	handlePattern = regexp.MustCompile(`^0001-[0-9a-f]{4}-(.+)-([0-9a-f]{16})-(` + uuidPattern + `)$`)
	finalUUID     = regexp.MustCompile(uuidPattern + `$`)
)

// Handle is ceph-csi's id of a volume or of a snapshot: the two look alike.
type Handle struct {
	Cluster string
	// Pool is a pool's id for RBD, and a filesystem's for CephFS. The handle does not say which.
	Pool int64
	UUID string
}

func (h Handle) String() string {
	return fmt.Sprintf("0001-%04x-%s-%016x-%s", len(h.Cluster), h.Cluster, h.Pool, h.UUID)
}

// ParseHandle reads a handle, and reports whether text is one.
func ParseHandle(text string) (Handle, bool) {
	if len(text) > volume.MaxIDLength {
		return Handle{}, false
	}
	parts := handlePattern.FindStringSubmatch(text)
	if parts == nil {
		return Handle{}, false
	}
	pool, err := strconv.ParseUint(parts[2], 16, 31)
	handle := Handle{Cluster: parts[1], Pool: int64(pool), UUID: parts[3]}
	return handle, err == nil && volume.IsWord(handle.Cluster) && handle.String() == text
}
