package node

import (
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

type phase string

// An attachment is saved before each step that it stands for, so it never shows less than exists.
const (
	phaseStaging   phase = "staging"
	phaseStaged    phase = "staged"
	phaseUnstaging phase = "unstaging"
	// phaseLost has no mapping, though the kubelet takes the volume for staged, or a pod still has a target.
	phaseLost phase = "lost"
)

// attachment is what this node has made of one volume in this boot. Later releases read it after an upgrade.
type attachment struct {
	Handle      string             `json:"handle"`
	Phase       phase              `json:"phase"`
	StagingPath string             `json:"stagingPath"`
	Access      volume.Access      `json:"access"`
	MountFlags  []string           `json:"mountFlags,omitempty"`
	Options     volume.NodeOptions `json:"options"`
	Mounter     volume.Mounter     `json:"mounter"`
	Mapping     string             `json:"mapping"`
	Ticket      record.Ticket      `json:"ticket"`
	Address     entity.Address     `json:"address,omitempty"`
	Device      blockdev.Device    `json:"device,omitempty"`
	Targets     []target           `json:"targets,omitempty"`
	// Promised is set from a successful staging until the call to unstage. The kubelet will not stage again meanwhile.
	Promised bool `json:"promised,omitempty"`
	// Replay is set for the writable mapping that replays a read-only volume's journal. No pod ever gets it.
	Replay bool `json:"replay,omitempty"`
	// Fenced is set once the node has begun to end the mapping because of a fence.
	Fenced bool `json:"fenced,omitempty"`
	// Key is the one that the mapping logs in with.
	Key keyFingerprint `json:"key,omitzero"`
	// GrowthFailure says why the filesystem is smaller than its device.
	GrowthFailure string `json:"growthFailure,omitempty"`
	// Folder is the state folder that has the mapping's files, where that is not the current one.
	Folder string `json:"folder,omitempty"`
	// Title is empty if an older plugin staged the volume.
	Title volume.Title `json:"title,omitzero"`
	// Encrypted is set for an image whose Device has its plain text. On krbd that is dm-crypt's.
	Encrypted bool `json:"encrypted,omitempty"`
	// CephFS is set for a subvolume, which has no device. Its mapping is the mount at StagingPath.
	CephFS *cephFSMount `json:"cephFS,omitempty"`
}

// cephFSMount is what the node knows of a subvolume's mount.
type cephFSMount struct {
	// Mounted is zero until the mount is there.
	Mounted filesystem.Mounted `json:"mounted,omitzero"`
	// Folder is what pods get of it, where that is not its root.
	Folder string `json:"folder,omitempty"`
	// BindFlags are for each pod's mount.
	BindFlags []string `json:"bindFlags,omitempty"`
}

// isMapped reports whether the staging has come as far as a device, or a mount of CephFS.
func (a *attachment) isMapped() bool {
	return a.Device != "" || a.CephFS != nil && a.CephFS.Mounted != filesystem.Mounted{}
}

// hasOwnFilesystem reports whether this node runs an ext4 or XFS on the volume.
func (a *attachment) hasOwnFilesystem() bool { return !a.Access.Block && a.CephFS == nil }

// target is where a pod has the volume.
type target struct {
	Path     string `json:"path"`
	Pod      string `json:"pod,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	Ready    bool   `json:"ready,omitempty"`
	// Stale targets are still on an earlier mapping, which was fenced.
	Stale bool `json:"stale,omitempty"`
}

// name is what messages call the volume.
func (a *attachment) name() string {
	if a.Title.Image == "" {
		return a.Handle
	}
	return a.Title.String()
}

// mapsReadOnly reports whether the device itself refuses writes.
func (a *attachment) mapsReadOnly() bool { return a.Access.ReadOnly && !a.Replay }

// stagingFlags returns the flags that the filesystem is mounted with.
func (a *attachment) stagingFlags() []string {
	if !a.Replay {
		return a.MountFlags
	}
	preventsReplay := func(flag string) bool { return flag == "ro" || skipsReplay(flag) }
	return slices.DeleteFunc(slices.Clone(a.MountFlags), preventsReplay)
}

// writable reports whether the staged filesystem is meant to take writes.
func (a *attachment) writable() bool {
	return !a.Access.ReadOnly && !slices.Contains(a.MountFlags, "ro")
}

// filesystemStopped reports whether the kernel has shut the staged filesystem down, or stopped its writes.
func (a *attachment) filesystemStopped() bool {
	if a.Access.Block {
		return false
	}
	mounts, err := filesystem.ReadMounts()
	if a.CephFS != nil { // a client cannot be mounted a second time
		return err == nil && mounts.At(a.StagingPath) != a.CephFS.Mounted
	}
	return err == nil && mounts.Stopped(a.Device, a.writable())
}

// checkLabels refuses an SELinux context that the filesystem was not staged with. It has one for all its mounts.
func (a *attachment) checkLabels(flags []string) error {
	staged, asked := filesystem.Labels(a.MountFlags), filesystem.Labels(flags)
	if len(asked) > 0 && !slices.Equal(asked, staged) {
		return fmt.Errorf("it is staged with the SELinux options %q, not %q: stop its other pods first", staged, asked)
	}
	return nil
}

// hasForm reports whether the volume is staged as block, or with the filesystem, that access asks for.
func (a *attachment) hasForm(access volume.Access) bool {
	access.Mode, access.ReadOnly = a.Access.Mode, a.Access.ReadOnly
	return a.Access.Matches(access)
}
