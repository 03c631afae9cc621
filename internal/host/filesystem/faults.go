package filesystem

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A probe waits while its filesystem is frozen, or Ceph is away.
// So each device has at most one, and callers give up on it.
var probes singleflight.Group

const probePatience = 2 * time.Second

// Stopped reports whether the filesystem on a device has shut down or, if it was mounted for writing, takes no writes.
func (m Mounts) Stopped(device blockdev.Device, writable bool) bool {
	mounts := m.Of(device)
	if len(mounts) == 0 {
		return false
	}
	path, options := mounts[0].Mountpoint, strings.Split(mounts[0].VFSOptions, ",")
	var stat unix.Stat_t
	if errors.Is(unix.Stat(path, &stat), unix.EIO) || slices.Contains(options, "shutdown") { // XFS, and ext4
		return true
	}
	if !writable {
		return false
	}
	return slices.Contains(options, "ro") || slices.Contains(options, "emergency_ro") ||
		!strings.HasPrefix(mounts[0].Options, "ro") && journalAborted(device, path)
}

// journalAborted covers kernels that stop an ext4 after an error and still list it as writable. Removing an
// attribute that is not there changes nothing, but needs the journal. It is tried only after an error.
func journalAborted(device blockdev.Device, path string) bool {
	if Errors(device) == "" {
		return false
	}
	probe := func() (any, error) { return path, unix.Removexattr(path, "trusted.palisade.never-set") }
	select {
	case answer := <-probes.DoChan(string(device), probe):
		return errors.Is(answer.Err, unix.EROFS) || errors.Is(answer.Err, unix.EIO)
	case <-time.After(probePatience):
		return false
	}
}

// LiveOn returns the kind of filesystem that the kernel has open on a device, mounted or not, or "".
func LiveOn(device blockdev.Device) string {
	for _, kind := range []string{volume.Ext4, volume.XFS} {
		if _, err := os.Stat(filepath.Join("/sys/fs", kind, string(device))); err == nil {
			return kind
		}
	}
	return ""
}

// Errors describes what the kernel has found wrong with a mounted ext4 since its last full check, or returns "".
func Errors(device blockdev.Device) string {
	read := func(name string) string {
		text, _ := blockdev.ReadAttribute(filepath.Join("/sys/fs/ext4", string(device), name))
		return text
	}
	count := read("errors_count")
	if count == "" || count == "0" {
		return ""
	}
	description := fmt.Sprintf("the kernel's count of errors in it is %s, the last in %s",
		count, read("last_error_func"))
	if inode := read("last_error_ino"); inode != "0" {
		description += " at inode " + inode
	}
	return description
}
