package node

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

// blockDevice gives the device of a block volume to pods. It implements staging.BlockDevice.
type blockDevice machine

// bind shows the device at a target.
func (b blockDevice) bind(wanted target) error {
	if !wanted.ReadOnly || b.a.Access.ReadOnly {
		return bindDevice(b.a.Device, wanted.Path)
	}
	view, err := b.readOnlyView()
	if err != nil {
		return err
	}
	return bindDevice(view, wanted.Path)
}

func bindDevice(device blockdev.Device, path string) error {
	if err := device.EnsureNode(); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), filesystem.Bind(device.Path(), path, nil, false))
}

// Unbind removes every target: a bound node does not hold its device, whose number may pass to another volume.
func (b blockDevice) Unbind(lazy bool) error {
	for _, target := range b.a.Targets {
		if err := filesystem.Unmount(target.Path, lazy); err != nil {
			return err
		}
		// What is left is a file on the node's own disk, which would take a pod's writes.
		if err := ignoreMissing(os.Remove(target.Path)); err != nil {
			return err
		}
	}
	return refuseInUse(b.a.name(), b.removeReadOnlyView(lazy))
}

// viewPath is where the device is bound, to give its read-only view a backing file of a name of its own.
func (b blockDevice) viewPath() string { return filepath.Join(b.o.paths.folderOf(b.a), b.a.viewName()) }

func (a *attachment) viewName() string { return a.Mapping + "-ro" }

// showsDevice reports whether path is a block volume's device. The kubelet asks about it at a bind mount of its own.
func (a *attachment) showsDevice(path string) bool {
	return a.Access.Block && (a.Device.IsAt(path) || blockdev.FindLoop(a.viewName()).IsAt(path))
}

// readOnlyView returns a read-only loop device over a writable one. A read-only
// bind mount would not do: it does not stop writes to a device.
func (b blockDevice) readOnlyView() (blockdev.Device, error) {
	if view := blockdev.FindLoop(b.a.viewName()); view != "" {
		return view, nil
	}
	path := b.viewPath()
	if err := errors.Join(filesystem.Unmount(path, false), bindDevice(b.a.Device, path)); err != nil {
		return "", err
	}
	sectorSize, err := b.a.Device.SectorSize()
	if err != nil {
		return "", err
	}
	return blockdev.AttachLoop(path, sectorSize, true)
}

func (b blockDevice) removeReadOnlyView(lazy bool) error {
	path := b.viewPath()
	if _, err := os.Lstat(path); err != nil {
		return ignoreMissing(err)
	}
	err := blockdev.DetachLoop(b.a.viewName(), blockdev.ClosePatience)
	if err != nil && (!lazy || !errors.Is(err, blockdev.ErrInUse)) {
		return err
	}
	if err := filesystem.Unmount(path, true); err != nil {
		return err
	}
	return os.Remove(path)
}
