// Package cephfs mounts a subvolume with the kernel's client or with ceph-fuse.
// Each mount is a Ceph client of its own, so that a fence hits nothing else.
package cephfs

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// mountTimeout is how long a client may take to mount. The daemons were seen to be up just before.
const mountTimeout = 45 * time.Second

// Client is one mount of a subvolume, or what is left of it.
type Client interface {
	// Mount returns the new client's address. After an error the caller must still call Unmount.
	Mount(Request) (entity.Address, error)
	// Check returns why the client is known not to work, or nil. It asks no daemon of Ceph's.
	Check() error
	// Exists reports whether the client may still be there, fenced or not.
	Exists() bool
	// Unmount ends the client, and with force even under its users, who then get errors.
	// Clean means that it flushed and closed: none of its writes can still arrive.
	Unmount(force bool) (clean bool, err error)
}

// The types of the two clients' mounts.
const kernelType, fuseType = "ceph", "fuse.ceph-fuse"

// MounterOf returns the data path of a mount, or "" if it is not one of CephFS.
func MounterOf(mounted filesystem.Mounted) volume.Mounter {
	return map[string]volume.Mounter{kernelType: volume.KRBD, fuseType: volume.FUSE}[mounted.Type]
}

// MountPoint is where a client is mounted.
type MountPoint struct {
	Path string
	// Mounted is zero if the staging ended before it had seen the mount. The path was free when that began.
	Mounted filesystem.Mounted
}

// isMounted never looks inside the mount, which could wait for the MDS.
func (p MountPoint) isMounted() (bool, error) {
	mounts, err := filesystem.ReadMounts()
	found := mounts.At(p.Path)
	return MounterOf(found) != "" && (found == p.Mounted || p.Mounted == filesystem.Mounted{}), err
}

// abort fails the requests that wait in the mount, and takes it away from the path.
func (p MountPoint) abort() error { return p.detach(unix.MNT_FORCE) }

func (p MountPoint) detach(flags int) error {
	if mounted, err := p.isMounted(); !mounted {
		return err
	}
	if err := unix.Unmount(p.Path, flags|unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", p.Path, err)
	}
	return nil
}

// paths returns where the filesystem is mounted. After its last unmount, another may have its device number.
func (p MountPoint) paths() []string {
	mounts, _ := filesystem.ReadMounts() // the paths only make a refusal sooner and clearer
	return mounts.Paths(p.Mounted)
}

// awaitEnd is for after the unmount. It waits for the client to end, which that does with its last mount.
// Before has the paths from before the unmount.
func (p MountPoint) awaitEnd(before []string, ended func(time.Duration) bool, patience time.Duration) error {
	if ended(time.Second) {
		return nil
	}
	for _, path := range p.paths() {
		if slices.Contains(before, path) && !ended(0) {
			return volume.ErrRefused.Errorf("it is still mounted at %s", path)
		}
	}
	_ = filesystem.DropCopies(p.Path) // if this fails, the error below says what to look for
	if !ended(patience) {
		return volume.ErrUnavailable.Errorf("its CephFS client has not ended: it is still writing out its data, " +
			"waits for Ceph, or is mounted in another mount namespace")
	}
	return nil
}

func errNoAnswer(request Request) error {
	return volume.ErrUnavailable.Errorf(`the MDS has not let the client mount in time: see "ceph fs status", `+
		"and check that client.%s has the caps mds 'allow rw'", request.Login.User)
}

func errDenied(request Request) error {
	return volume.ErrDenied.Errorf("the MDS refuses to let client.%s mount %s of filesystem %s: "+
		"it needs the caps mds 'allow rw'", request.Login.User, request.Path, request.Filesystem)
}

func errNoFolder(request Request) error {
	return volume.ErrNotFound.Errorf("filesystem %s has no folder %s: it was removed, or the PV's rootPath is wrong",
		request.Filesystem, request.Path)
}
