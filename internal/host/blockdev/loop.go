package blockdev

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// ErrInUse reports a device that somebody still has open or mounted.
var ErrInUse = errors.New("the device is still open or mounted somewhere")

// ClosePatience covers those who open a device for a moment, as udev does.
const ClosePatience = 3 * time.Second

// AttachLoop puts a direct-I/O loop device over a file. Its base name must be unique: FindLoop goes by it.
func AttachLoop(path string, sectorSize int, readOnly bool) (device Device, err error) {
	mode, flags := unix.O_RDWR, uint32(unix.LO_FLAGS_DIRECT_IO)
	if readOnly {
		mode, flags = unix.O_RDONLY, flags|unix.LO_FLAGS_READ_ONLY
	}
	err = open(path, mode|unix.O_DIRECT, func(backing int) error {
		config := &unix.LoopConfig{Fd: uint32(backing), Size: uint32(sectorSize), Info: unix.LoopInfo64{Flags: flags}}
		copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], path)
		return open("/dev/loop-control", unix.O_RDWR, func(control int) error {
			for range 1000 { // others may be quicker to take the free device
				number, err := unix.IoctlRetInt(control, unix.LOOP_CTL_GET_FREE)
				if err != nil {
					return err
				}
				device = Device(fmt.Sprintf("loop%d", number))
				err = device.EnsureNode()
				if err == nil {
					err = open(device.Path(), mode, func(fd int) error { return unix.IoctlLoopConfigure(fd, config) })
				}
				if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
					return err
				}
			}
			return unix.EBUSY
		})
	})
	if err != nil {
		return "", fmt.Errorf("attach a loop device: %w", err)
	}
	return device, nil
}

// FindLoop returns the loop device over the file with that base name, or "".
// The rest of the path differs from one mount namespace to the next.
func FindLoop(baseName string) Device {
	paths, _ := filepath.Glob("/sys/block/loop*")
	for _, path := range paths {
		if device := Device(filepath.Base(path)); device.Backs(baseName) {
			return device
		}
	}
	return ""
}

// Backs reports whether this is the loop device over the file with that base name.
func (d Device) Backs(baseName string) bool { return d.BackingName() == baseName }

// BackingName returns the base name of a loop device's file, or "." for any other device.
func (d Device) BackingName() string {
	backing, _ := d.attribute("loop/backing_file")
	return filepath.Base(strings.TrimSuffix(backing, " (deleted)"))
}

// GrowLoop has a loop device take on the size of its file.
func GrowLoop(path string) error {
	device := FindLoop(filepath.Base(path))
	if device == "" {
		return nil
	}
	// An older kernel uses the cached size of the file, which this refreshes.
	if _, err := os.Stat(path); err != nil {
		return err
	}
	return open(device.Path(), unix.O_RDONLY, func(fd int) error {
		return unix.IoctlSetInt(fd, unix.LOOP_SET_CAPACITY, 0)
	})
}

// DetachLoop detaches the loop device over the file with that base name, if there is one.
// One that is still in use goes when its last user does, and gives ErrInUse after the patience.
func DetachLoop(baseName string, patience time.Duration) error {
	device := FindLoop(baseName)
	if device == "" {
		return nil
	}
	if err := device.EnsureNode(); err != nil {
		return err
	}
	err := open(device.Path(), unix.O_RDONLY, func(fd int) error {
		// While it is open, the device cannot pass to another file.
		if !device.Backs(baseName) {
			return nil
		}
		return unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0)
	})
	if err != nil && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("detach %s: %w", device.Path(), err)
	}
	for deadline := time.Now().Add(patience); device.Backs(baseName); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s: %w", device.Path(), ErrInUse)
		}
	}
	return nil
}
