package node

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
)

func (t target) String() string {
	if t.Pod == "" {
		return t.Path
	}
	return t.Path + " for pod " + t.Pod
}

// liveTargets returns the targets that are mounted, on the current mapping.
func (a *attachment) liveTargets() ([]target, error) {
	if len(a.Targets) == 0 {
		return nil, nil
	}
	mounts, err := filesystem.ReadMounts()
	return slices.DeleteFunc(slices.Clone(a.Targets), func(t target) bool { return t.Stale || !mounts.Has(t.Path) }), err
}

// hasMountedTarget reports whether any target, stale or not, may still be mounted.
func (a *attachment) hasMountedTarget() bool {
	if len(a.Targets) == 0 {
		return false
	}
	mounts, err := filesystem.ReadMounts()
	return err != nil || slices.ContainsFunc(a.Targets, func(t target) bool { return mounts.Has(t.Path) })
}

// staleTargets returns the targets as the next mapping inherits them.
func (a *attachment) staleTargets() []target {
	targets := slices.Clone(a.Targets)
	for i := range targets {
		targets[i].Stale = true
	}
	return targets
}

func (a *attachment) without(path string) []target {
	return slices.DeleteFunc(slices.Clone(a.Targets), func(t target) bool { return t.Path == path })
}

func (a *attachment) has(path string) bool {
	return a.StagingPath == path || slices.ContainsFunc(a.Targets, func(t target) bool { return t.Path == path })
}

// publishes reports whether a volume other than the one named has that path.
func (d *stateDir) publishes(path, except string) bool {
	return slices.ContainsFunc(d.attachments(), func(a *attachment) bool { return a.Handle != except && a.has(path) })
}

// viewPath is where the device is bound, to give its read-only view a backing file of a name of its own.
func (s *Service) viewPath(a *attachment) string {
	return filepath.Join(s.folderOf(a), a.viewName())
}

func (a *attachment) viewName() string { return a.Mapping + "-ro" }

// showsDevice reports whether path is a block volume's device. The kubelet asks about it at a bind mount of its own.
func (s *Service) showsDevice(a *attachment, path string) bool {
	return a.Access.Block && (a.Device.IsAt(path) || blockdev.FindLoop(filepath.Base(s.viewPath(a))).IsAt(path))
}

// readOnlyView returns a read-only loop device over a writable one. A read-only
// bind mount would not do: it does not stop writes to a device.
func (o *operation) readOnlyView() (blockdev.Device, error) {
	path := o.viewPath(o.attached)
	if view := blockdev.FindLoop(filepath.Base(path)); view != "" {
		return view, nil
	}
	if err := errors.Join(filesystem.Unmount(path, false), bindDevice(o.attached.Device, path)); err != nil {
		return "", err
	}
	return blockdev.AttachLoop(path, true)
}

func (o *operation) removeReadOnlyView(broken bool) error {
	path := o.viewPath(o.attached)
	if _, err := os.Lstat(path); err != nil {
		return ignoreMissing(err)
	}
	err := blockdev.DetachLoop(filepath.Base(path), blockdev.ClosePatience)
	if err != nil && (!broken || !errors.Is(err, blockdev.ErrInUse)) {
		return err
	}
	if err := filesystem.Unmount(path, true); err != nil {
		return err
	}
	return os.Remove(path)
}
