package volume

import (
	"cmp"
	"path"
	"regexp"
)

// Subvolume is where a volume is in its CephFS filesystem.
type Subvolume struct {
	// Group is empty for a static PV, whose folder need not be a subvolume.
	Group string `json:"group,omitempty"`
	// Path is the folder that nodes mount. It is empty until the subvolume exists.
	Path string `json:"path,omitempty"`
	// DataPool is the pool that has its files, whether the class or a folder above chose it.
	DataPool string `json:"dataPool,omitempty"`
	// SnapshotPath is set for a snapshot view: a read-only volume with no subvolume of its own.
	// Its pods get this folder below Path.
	SnapshotPath string `json:"snapshotPath,omitempty"`
}

// QuotaUnit is the block size in which both CephFS clients report a quota, rounded down.
const QuotaUnit = 4 * MiB

// OnCephFS reports whether the volume is a folder of a CephFS filesystem, and not an image.
func (s Spec) OnCephFS() bool { return s.Subvolume != (Subvolume{}) }

// IsView reports whether the volume shows a CephFS snapshot, with no copy.
func (s Spec) IsView() bool { return s.Subvolume.SnapshotPath != "" }

// DataPool returns the pool that has the volume's data, or "" if that is the pool of its record.
func (s Spec) DataPool() string { return cmp.Or(s.Subvolume.DataPool, s.Layout.DataPool) }

// ViewOf returns where a snapshot of the subvolume is. The manager takes it of the folder above the volume's own.
func (s Subvolume) ViewOf(snapshot string) Subvolume {
	above, own := path.Split(s.Path)
	if path.Base(above) == s.Group { // a subvolume from before Ceph 14.2.8 has no such folder
		above, own = s.Path, ""
	}
	s.Path, s.SnapshotPath = path.Clean(above), path.Join(".snap", snapshot, own)
	return s
}

func (s Spec) checkWritable(access Access) error {
	if s.IsView() && !access.ReadOnly {
		return ErrInvalid.Errorf("volume %s shows a snapshot, and cannot be written to: "+
			"use it as ReadOnlyMany, or restore the snapshot to a writable claim", s)
	}
	return nil
}

// Ceph expands $name in its options.
var cephFSPath = regexp.MustCompile(`^/[^$\x00-\x1f]*$`)

// CheckCephFSPath refuses a path that is not safe to give to a CephFS client.
func CheckCephFSPath(field, text string) error {
	const longest = 2048
	if len(text) > longest || !cephFSPath.MatchString(text) || path.Clean(text) != text {
		return ErrInvalid.Errorf("%s is %.128q: allowed is an absolute path with no $, no .. and no control character",
			field, text)
	}
	return nil
}
