package luks

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/exec"
	"github.com/palisade-csi/palisade/internal/volume"
)

const mapperDir = "/dev/mapper"

// Probe loads dm-crypt if need be, and returns why it cannot be used from here, or nil.
func Probe() error {
	if _, err := os.Stat("/sys/module/dm_crypt"); err != nil {
		if err := exec.Run("modprobe", "dm-crypt"); err != nil {
			return fmt.Errorf("an encrypted volume on krbd needs the kernel's dm-crypt module: %w", err)
		}
	}
	return exec.Need("cryptsetup")
}

// Open puts a dm-crypt device of that name over another device. It passes discards on.
func Open(name string, over blockdev.Device, key volume.Passphrase, readOnly bool) (blockdev.Device, error) {
	arguments := []string{"--type=luks2", "--key-file=-", "--allow-discards", "open", over.Path(), name}
	if readOnly {
		arguments = append(arguments, "--readonly")
	}
	const noPermission = 2
	switch err := cryptsetup(key, arguments...); {
	case exec.ExitCode(err) == noPermission:
		return "", ErrWrongKey
	case err != nil:
		return "", err
	}
	device := Find(name)
	if device == "" {
		return "", fmt.Errorf("cryptsetup opened %s, but the kernel does not list it", name)
	}
	return device, device.EnsureNode()
}

// NameOf returns the name of a device-mapper device, or "" for any other.
func NameOf(device blockdev.Device) string {
	name, _ := blockdev.ReadAttribute(filepath.Join("/sys/block", string(device), "dm", "name"))
	return name
}

// Find returns the device of that name, or "".
func Find(name string) blockdev.Device {
	paths, _ := filepath.Glob("/sys/block/dm-*")
	for _, path := range paths {
		if device := blockdev.Device(filepath.Base(path)); NameOf(device) == name {
			return device
		}
	}
	return ""
}

// Grow has the device of that name, if there is one, take on the size of the one below it. It needs no key.
func Grow(name string, over blockdev.Device) error {
	device := Find(name)
	if device == "" {
		return nil
	}
	size, sizeErr := device.Size()
	room, roomErr := over.Size()
	if err := errors.Join(sizeErr, roomErr); err != nil || size+volume.LUKSHeaderSize >= room {
		return err
	}
	return cryptsetup("", "resize", name)
}

// Close removes the device of that name, if there is one. With lazy, one that is in use goes with its last user.
// It asks the kernel itself, as cryptsetup would first read the header, and so wait for Ceph.
func Close(name string, lazy bool) error {
	device := Find(name)
	if device == "" {
		return nil
	}
	for deadline := time.Now().Add(blockdev.ClosePatience); ; time.Sleep(20 * time.Millisecond) {
		switch err := remove(name, lazy); {
		case err == nil, errors.Is(err, unix.ENXIO):
			// With udev left out, cryptsetup made this node itself.
			if err := os.Remove(filepath.Join(mapperDir, name)); !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			return nil
		case !errors.Is(err, unix.EBUSY):
			return fmt.Errorf("remove %s: %w", device.Path(), err)
		case time.Now().After(deadline):
			return fmt.Errorf("%s: %w", device.Path(), blockdev.ErrInUse)
		}
	}
}

func remove(name string, lazy bool) error {
	control, err := os.OpenFile(filepath.Join(mapperDir, "control"), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { _ = control.Close() }()
	request := unix.DmIoctl{Version: [3]uint32{unix.DM_VERSION_MAJOR}, Data_size: unix.SizeofDmIoctl}
	copy(request.Name[:len(request.Name)-1], name)
	if lazy {
		request.Flags = unix.DM_DEFERRED_REMOVE
	}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), unix.DM_DEV_REMOVE, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		return errno
	}
	return nil
}
