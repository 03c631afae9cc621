package node

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// stagedFilesystem implements staging.Filesystem.
type stagedFilesystem machine

func (f stagedFilesystem) StartsBlank() (bool, error) {
	return filesystem.StartsBlank(f.a.Device.Path())
}

func (f stagedFilesystem) Formatter() (func() error, error) {
	format, err := filesystem.Formatter(cmp.Or(f.a.Access.Filesystem, volume.Ext4), f.a.Options.MkfsOptions)
	return func() error { return format(f.a.Device) }, err
}

func (f stagedFilesystem) Mount(rec *record.Record) error {
	a := f.a
	f.o.step("checking the filesystem")
	superblock, err := filesystem.ReadSuperblock(a.Device)
	if err == nil && rec.Growing && superblock.Filesystem == volume.Ext4 && !a.mapsReadOnly() {
		superblock, err = f.mendGrowth()
	}
	switch {
	case err != nil:
		return err
	case superblock.Filesystem == "":
		return volume.ErrRefused.Errorf("it has been used, but shows no ext4 or XFS filesystem, " +
			"and Palisade never formats over data: snapshot it and repair it, or use it as a block volume")
	case a.Access.Filesystem != "" && a.Access.Filesystem != superblock.Filesystem:
		return volume.ErrRefused.Errorf(
			"it holds %s, not the fs_type %s that was asked for, and Palisade never formats over data",
			superblock.Filesystem, a.Access.Filesystem)
	}
	a.Access.Filesystem = superblock.Filesystem
	if !a.mapsReadOnly() {
		return f.mountWritable(superblock)
	}
	if err := f.checkJournal(rec); err != nil {
		return err
	}
	return f.mountStaging()
}

// mountStaging leaves the filesystem mounted only if the kubelet sees it too, and it has its SELinux labels.
func (f stagedFilesystem) mountStaging() error {
	a := f.a
	if err := makeMountPoint(a.StagingPath); err != nil {
		return err
	}
	err := filesystem.Mount(a.Device, a.StagingPath, a.Access.Filesystem, a.stagingFlags(), a.mapsReadOnly())
	if err != nil {
		return err
	}
	unseen := f.o.config.KubeletMounts.CheckSeen("staging_target_path", a.StagingPath)
	if err := cmp.Or(unseen, filesystem.CheckLabelled(a.StagingPath, a.MountFlags)); err != nil {
		return errors.Join(err, filesystem.Unmount(a.StagingPath, false))
	}
	return nil
}

// mountWritable also grows the filesystem to its device. One that cannot be grown is mounted as it is.
func (f stagedFilesystem) mountWritable(superblock filesystem.Superblock) error {
	a, kind := f.a, superblock.Filesystem
	size, err := a.Device.Size()
	if err != nil {
		return err
	}
	lags := superblock.LagsBehind(size)
	// An older release grew past Room, which moves inodes. If that was cut short, a repair could silently drop files.
	if lags && size > superblock.Room && superblock.Flagged {
		return volume.ErrRefused.Errorf("its filesystem is damaged, perhaps by a large growth that was cut short, " +
			"and is left as it is: snapshot the volume, then repair it with e2fsck")
	}
	if lags && !filesystem.GrowsMounted(kind) {
		err = f.growUnmounted(superblock, size)
		lags = false
	} else {
		err = filesystem.Check(a.Device, kind)
	}
	if err != nil {
		return err
	}
	f.o.step("mounting")
	if err := f.mountStaging(); err != nil || !lags || !a.writable() {
		return err
	}
	f.o.step("growing the filesystem")
	a.noteGrowth(filesystem.GrowMounted(a.Device, a.StagingPath, kind))
	if a.GrowthFailure != "" && a.filesystemStopped() {
		return errors.New(a.GrowthFailure)
	}
	return nil
}

// makeMountPoint never makes the parent. The caller does, so a missing one means that the two see different files.
func makeMountPoint(path string) error {
	if err := os.Mkdir(path, 0o750); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Unmount leaves the targets of a broken mapping, so that their pods get errors and not the node's own disk.
func (f stagedFilesystem) Unmount(lazy bool) error {
	if f.a.Device == "" {
		return nil
	}
	f.thaw()
	if !lazy {
		release := f.o.holdTrims(f.a)
		defer release()
	}
	return filesystem.Unmount(f.a.StagingPath, lazy)
}

// thaw ends a freeze that a backup hook left.
func (f stagedFilesystem) thaw() {
	// With nothing mounted there, this would thaw the node's own filesystem.
	if mounts, err := filesystem.ReadMounts(); err == nil && mounts.Has(f.a.StagingPath) {
		filesystem.Thaw(f.a.StagingPath)
	}
}

// releaseDevice ends what can keep the device open after the unmount: copies of the mount, and a freeze.
func (f stagedFilesystem) releaseDevice() error {
	a := f.a
	if err := filesystem.DropCopies(a.StagingPath); err != nil {
		return err
	}
	kind := filesystem.LiveOn(a.Device)
	if kind == "" {
		return nil // a first mount could write to a filesystem that staging has refused
	}
	// A filesystem that was unmounted while it was frozen can be thawed only through a new mount.
	err := a.Device.Hold(func() error {
		if err := f.o.paths.check(a); err != nil {
			return err
		}
		if err := filesystem.Mount(a.Device, a.StagingPath, kind, a.stagingFlags(), a.mapsReadOnly()); err != nil {
			return err
		}
		filesystem.Thaw(a.StagingPath)
		return filesystem.Unmount(a.StagingPath, false)
	})
	slog.Debug("tried to thaw a filesystem whose device is still in use", "volume", a.Handle, "error", err)
	return nil
}

func (f stagedFilesystem) Health() (health volume.Health) {
	a := f.a
	switch errs := filesystem.Errors(a.Device); {
	case f.o.mounts.Stopped(a.Device, a.writable()):
		health.Add(volume.Degraded, volume.FilesystemReadOnly, fmt.Sprintf(
			"the filesystem has stopped taking writes (%s): see the node's kernel log, then restart its pod",
			cmp.Or(errs, "it was shut down or remounted")))
	case errs != "":
		health.Add(volume.Degraded, volume.FilesystemErrors, fmt.Sprintf(
			"the filesystem is damaged and still in use (%s): restart its pod, which has it checked", errs))
	}
	if a.GrowthFailure != "" {
		health.Add(volume.Degraded, volume.GrowthFailed, a.GrowthFailure)
	}
	return health
}

// changeRecord applies a rule that holds only while this mapping's client is registered.
func (f stagedFilesystem) changeRecord(change func(fencing.Records, entity.Address) error) error {
	address := f.a.Address
	return f.o.ceph.Regardless(func(v fencing.Volume) error { return change(v, address) })
}
