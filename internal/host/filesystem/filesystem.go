// Package filesystem makes, checks, grows and mounts ext4 and XFS. It never
// decides whether a device may be formatted: the volume record does.
package filesystem

import (
	"cmp"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

// StartsBlank reports whether the first MiB, where every format leaves its mark, is all zeroes.
func StartsBlank(path string) (bool, error) {
	start, err := blockdev.ReadStart(path, volume.MiB)
	return !slices.ContainsFunc(start, func(b byte) bool { return b != 0 }), err
}

// A new image reads as zeroes, so there is nothing to discard or clear.
var mkfsDefaults = map[string][]string{
	volume.Ext4: {"-q", "-F", "-m0", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", "-O", ext4Features},
	volume.XFS:  {"-q", "-f", "-K"},
}

// Formatter returns the function that formats a device, or why that cannot be done on this node.
func Formatter(filesystem, options string) (func(blockdev.Device) error, error) {
	arguments, err := mkfsArguments(filesystem, options)
	if err != nil {
		return nil, err
	}
	return func(device blockdev.Device) error {
		size, err := device.Size()
		if err != nil {
			return err
		}
		all := slices.Concat(blockSize(filesystem, size), arguments, []string{device.Path()})
		if err := exec.Run("mkfs."+filesystem, all...); err != nil {
			return err
		}
		return device.Flush()
	}, nil
}

// blockSize keeps mkfs.ext4 from giving a small volume blocks of 1 KiB, with which it cannot grow to 1 TiB.
// The smallest volumes keep them, as the journal would take much of their space. A class's -b comes later, and wins.
func blockSize(filesystem string, size int64) []string {
	if filesystem != volume.Ext4 || size < 16*volume.MiB {
		return nil
	}
	return []string{"-b", "4096"}
}

// mkfsArguments returns the driver's arguments, followed by the class's.
func mkfsArguments(filesystem, options string) ([]string, error) {
	ofClass, err := volume.MkfsArguments(filesystem, options)
	if err := cmp.Or(err, exec.Need("mkfs."+filesystem)); err != nil {
		return nil, err
	}
	if filesystem != volume.XFS {
		return slices.Concat(mkfsDefaults[filesystem], ofClass), nil
	}
	// mkfs.xfs refuses a flag that is given twice.
	defaults := slices.DeleteFunc(slices.Clone(mkfsDefaults[filesystem]), func(flag string) bool {
		return slices.Contains(ofClass, flag)
	})
	off, err := newerXFSFeaturesOff(ofClass)
	return slices.Concat(defaults, off, ofClass), err
}

// Check repairs what is safe to repair unattended. XFS does that as it mounts.
func Check(device blockdev.Device, filesystem string, flags ...string) error {
	if filesystem != volume.Ext4 {
		return nil
	}
	return runCheck("is left as it is", append(flags, "-p", device.Path())...)
}

func runCheck(fate string, arguments ...string) error {
	const corrected, uncorrected = 3, 4
	err := exec.Run("e2fsck", arguments...)
	switch code := exec.ExitCode(err); {
	case code >= 0 && code <= corrected:
		return nil
	case code >= uncorrected:
		return volume.ErrRefused.Errorf(
			"its filesystem is damaged, and %s: snapshot the volume, then repair it with e2fsck (%w)", fate, err)
	}
	return err
}

// GrowsMounted reports whether the filesystem can grow while it is mounted. For ext4 the kernel wants CAP_SYS_RESOURCE.
func GrowsMounted(filesystem string) bool {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return filesystem != volume.Ext4 || err != nil || capabilities[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// GrowMounted grows the filesystem at path to fill its device.
func GrowMounted(device blockdev.Device, path, filesystem string) error {
	if filesystem == volume.XFS {
		return exec.Run("xfs_growfs", "-d", path)
	}
	return exec.Run("resize2fs", device.Path())
}

// GrowUnmounted grows an ext4 that has just passed a full check.
// The journal does not protect this, so GrowMounted is preferred.
func GrowUnmounted(device blockdev.Device, size int64) error {
	if err := exec.Run("resize2fs", device.Path(), fmt.Sprint(size/1024, "K")); err != nil {
		return err
	}
	return device.Flush()
}

// MendGrowth repairs an ext4 whose GrowUnmounted may have been cut short, which Check would leave to a person.
func MendGrowth(device blockdev.Device) error {
	err := runCheck("could not be mended after a growth that was cut short", "-f", "-y", device.Path())
	if err != nil {
		return err
	}
	return device.Flush()
}
