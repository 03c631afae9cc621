package volume

import (
	"fmt"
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
	case SingleNodeWriter, SingleNodeSingleWriter, SingleNodeMultiWriter:
	case SingleNodeReader, MultiNodeReader:
		access.ReadOnly = true
	case MultiNodeWriter:
		if !block {
			return Access{}, ErrInvalid.Errorf(
				"access_mode %s (ReadWriteMany) is allowed only with volumeMode: Block: "+
					"ext4 and XFS are destroyed when two nodes mount them; for shared files use CephFS or NFS", mode)
		}
	default:
		return Access{}, ErrInvalid.Errorf(
			"access_mode is %s: allowed are %s, %s, %s, %s, %s and, for block volumes, %s",
			mode, SingleNodeWriter, SingleNodeSingleWriter, SingleNodeMultiWriter,
			SingleNodeReader, MultiNodeReader, MultiNodeWriter)
	}
	if access.Filesystem != "" && access.Filesystem != Ext4 && access.Filesystem != XFS {
		return Access{}, ErrInvalid.Errorf("fs_type is %.32q: allowed are %s and %s", filesystem, Ext4, XFS)
	}
	return access, nil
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
