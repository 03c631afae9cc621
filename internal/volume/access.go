package volume

import (
	"fmt"
	"slices"
	"strings"
)

// Mode says how many nodes and pods may use a volume at once.
type Mode string

// The access modes, under their CSI names.
const (
	SingleNodeWriter       Mode = "SINGLE_NODE_WRITER"
	SingleNodeReader       Mode = "SINGLE_NODE_READER_ONLY"
	SingleNodeSingleWriter Mode = "SINGLE_NODE_SINGLE_WRITER"
	SingleNodeMultiWriter  Mode = "SINGLE_NODE_MULTI_WRITER"
	MultiNodeReader        Mode = "MULTI_NODE_READER_ONLY"
	MultiNodeWriter        Mode = "MULTI_NODE_MULTI_WRITER"
)

// The supported filesystems.
const (
	Ext4 = "ext4"
	XFS  = "xfs"
)

// Access is one way of using a volume.
type Access struct {
	Mode  Mode `json:"mode"`
	Block bool `json:"block,omitempty"`
	// Filesystem is empty for whichever the volume has, or ext4 if it is blank.
	Filesystem string `json:"filesystem,omitempty"`
	ReadOnly   bool   `json:"readOnly,omitempty"`
}

// NewAccess checks the parts of a CSI volume capability.
func NewAccess(mode Mode, block bool, filesystem string) (Access, error) {
	access := Access{Mode: mode, Block: block, Filesystem: strings.ToLower(strings.TrimSpace(filesystem))}
	switch mode {
	case SingleNodeWriter, SingleNodeSingleWriter, SingleNodeMultiWriter, MultiNodeWriter:
	case SingleNodeReader, MultiNodeReader:
		access.ReadOnly = true
	default:
		return Access{}, ErrInvalid.Errorf(
			"access_mode is %s: allowed are %s, %s, %s, %s, %s and %s",
			mode, SingleNodeWriter, SingleNodeSingleWriter, SingleNodeMultiWriter,
			SingleNodeReader, MultiNodeReader, MultiNodeWriter)
	}
	if !slices.Contains([]string{"", Ext4, XFS}, access.Filesystem) && !access.namesCephFS() {
		return Access{}, ErrInvalid.Errorf("fs_type is %.32q: allowed are %s and %s, and ceph for CephFS",
			filesystem, Ext4, XFS)
	}
	return access, nil
}

func (a Access) namesCephFS() bool {
	return slices.Contains([]string{"ceph", "cephfs", "ceph-fuse"}, a.Filesystem)
}

// SharesFiles reports whether this is a filesystem that many nodes write to.
func (a Access) SharesFiles() bool { return a.Mode == MultiNodeWriter && !a.Block }

// CheckForImage refuses what only CephFS can do.
func (a Access) CheckForImage() error {
	switch {
	case a.SharesFiles():
		return ErrInvalid.Errorf("access_mode %s (ReadWriteMany) is allowed on RBD only with volumeMode: Block: "+
			"ext4 and XFS are destroyed when two nodes mount them; shared files need CephFS, through a class "+
			"with fsName or the Helm value ceph.filesystem (--shared-filesystem)", a.Mode)
	case a.namesCephFS():
		return ErrInvalid.Errorf("fs_type is %q: allowed on RBD are %s and %s; CephFS needs a class with fsName",
			a.Filesystem, Ext4, XFS)
	}
	return nil
}

// CheckForCephFS refuses what only an image can do. Any fs_type passes: the sidecars send ext4 by default.
func (a Access) CheckForCephFS() error {
	if a.Block {
		return ErrInvalid.Errorf("volumeMode: Block is not supported on CephFS, which has files and no device: " +
			"use a class without fsName")
	}
	return nil
}

// SharesWith reports whether two nodes may hold a volume in these two ways at once.
func (a Access) SharesWith(other Access) bool {
	return a.Mode == other.Mode && (a.Mode == MultiNodeReader || a.Mode == MultiNodeWriter)
}

// OneTarget reports whether only one pod on the node may have the volume.
func (a Access) OneTarget(exclusivity Exclusivity) bool {
	return a.Mode == SingleNodeWriter || a.Mode == SingleNodeSingleWriter ||
		a.Mode == SingleNodeMultiWriter && exclusivity == PerPod
}

// Matches reports whether two calls ask for the same thing.
func (a Access) Matches(other Access) bool {
	return a.Mode == other.Mode && a.Block == other.Block && a.ReadOnly == other.ReadOnly &&
		(a.Filesystem == other.Filesystem || a.Filesystem == "" || other.Filesystem == "")
}

func (a Access) String() string {
	form := strings.TrimSpace(a.Filesystem + " filesystem")
	if a.Block {
		form = "block"
	}
	if a.ReadOnly {
		form = "read-only " + form
	}
	return fmt.Sprintf("%s, %s", form, a.Mode)
}
