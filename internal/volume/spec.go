package volume

import (
	"fmt"
	"time"
)

// Content says whether a volume may be formatted.
type Content string

// Content only ever moves down this list.
const (
	Blank      Content = "blank"
	Formatting Content = "formatting"
	Used       Content = "used"
)

// Spec is what a volume was created with.
type Spec struct {
	// Name is the CSI name, and empty for an inherited image. Pool and Image are the names in Ceph.
	// On CephFS they are those of the filesystem and the subvolume.
	Name  string `json:"name"`
	Pool  string `json:"pool"`
	Image string `json:"image"`
	// Size follows the volume as it grows.
	Size int64 `json:"size"`
	// Shared volumes allow writers on many nodes, and have no RBD lock.
	Shared    bool          `json:"shared,omitempty"`
	Layout    Layout        `json:"layout"`
	Source    Source        `json:"source,omitzero"`
	Topology  Segment       `json:"topology"`
	RetainFor time.Duration `json:"retainFor,omitempty"`
	Node      NodeOptions   `json:"node"`
	Tuning    Tuning        `json:"tuning,omitzero"`
	Claim     Claim         `json:"claim,omitzero"`
	// Encryption is set for an encrypted image, which is larger than Size by its header.
	Encryption Encryption `json:"encryption,omitzero"`
	// Subvolume is set for a volume on CephFS.
	Subvolume Subvolume `json:"subvolume,omitzero"`
}

// Layout is how an image is stored.
type Layout struct {
	Features []string `json:"features"`
	DataPool string   `json:"dataPool,omitempty"`
	Striping Striping `json:"striping,omitzero"`
}

// Source is the id of the snapshot or volume that a volume was copied from, if any.
type Source struct {
	Snapshot string `json:"snapshot,omitempty"`
	Volume   string `json:"volume,omitempty"`
}

// OnCephFS reports whether the source has an id of Palisade's that is on CephFS.
func (s Source) OnCephFS() bool {
	snapshot, _ := ParseSnapshotID(s.Snapshot)
	id, _ := ParseID(s.Volume)
	return snapshot.Volume.OnCephFS() || id.OnCephFS()
}

// Title is what people know a volume by.
type Title struct {
	Pool  string `json:"pool"`
	Image string `json:"image"`
	Claim Claim  `json:"claim,omitzero"`
}

func (t Title) String() string {
	if t.Claim.Name == "" {
		return t.Pool + "/" + t.Image
	}
	return fmt.Sprintf("%s/%s (claim %s/%s)", t.Pool, t.Image, t.Claim.Namespace, t.Claim.Name)
}

// Title returns the volume's names.
func (s Spec) Title() Title { return Title{Pool: s.Pool, Image: s.Image, Claim: s.Claim} }

// String names the volume in a message.
func (s Spec) String() string { return s.Title().String() }

// ImagePath returns POOL/IMAGE, which names the volume in the ledger and in logs.
func (s Spec) ImagePath() string { return s.Pool + "/" + s.Image }

// Inherited reports whether somebody else created the image: ceph-csi, or the author of a static PV.
func (s Spec) Inherited() bool { return s.Name == "" }

// CheckKind refuses a way of using the volume that no volume of its kind allows.
func (s Spec) CheckKind(access Access) error {
	if s.OnCephFS() {
		return access.CheckForCephFS()
	}
	return access.CheckForImage()
}

// Allows refuses a way of using the volume that it was not made for.
func (s Spec) Allows(access Access) error {
	if err := s.CheckKind(access); err != nil {
		return err
	}
	if s.OnCephFS() {
		return s.checkWritable(access)
	}
	if access.Mode == MultiNodeWriter && !s.Shared {
		return ErrInvalid.Errorf("access_mode is %s, but volume %s was not created as ReadWriteMany: "+
			"allowed are the single-node and read-only modes; clone it into a ReadWriteMany block claim",
			access.Mode, s)
	}
	return nil
}

// SnapshotState is where a snapshot is in its life.
type SnapshotState string

// A deleted snapshot stays in Ceph until its clones have left it.
const (
	SnapshotCreating SnapshotState = "creating"
	SnapshotReady    SnapshotState = "ready"
	SnapshotDeleted  SnapshotState = "deleted"
)

// Snapshot is one snapshot of a volume. RBDName is its name in Ceph, on CephFS too.
type Snapshot struct {
	Token string `json:"token"`
	// Name is the CSI name of the snapshot or, with ForClone, of the clone that it was taken for.
	Name     string        `json:"name"`
	ForClone bool          `json:"forClone,omitempty"`
	RBDName  string        `json:"rbdName"`
	State    SnapshotState `json:"state"`
	Size     int64         `json:"size,omitempty"`
	Created  time.Time     `json:"created,omitzero"`
	Content  Content       `json:"content,omitempty"`
	// Source is the handle of the volume, where that is not its id. It is only ever shown.
	Source string `json:"source,omitempty"`
	// Group is the id of the group snapshot that this is a member of. It is then the Name too.
	Group string `json:"group,omitempty"`
}
