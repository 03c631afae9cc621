package node

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// prepare takes a registered mapping to where pods can have it: formatted if it is blank, checked, mounted and grown.
func (o *operation) prepare() error {
	a := o.attached
	if a.Access.Block {
		if a.Access.ReadOnly {
			return nil
		}
		return o.advance(volume.Used)
	}
	// Read only now: until this client was registered, another could change it.
	rec, err := o.reload()
	if err != nil {
		return err
	}
	if err := o.formatIfBlank(rec); err != nil {
		return err
	}
	o.step("checking the filesystem")
	superblock, err := filesystem.ReadSuperblock(a.Device)
	if err == nil && rec.Growing && superblock.Filesystem == volume.Ext4 && !a.mapsReadOnly() {
		superblock, err = o.mendGrowth()
	}
	switch {
	case err != nil:
		return err
	case superblock.Filesystem == "":
		return volume.ErrRefused.Errorf("it has been used, but shows no ext4 or XFS filesystem, and Palisade never formats over data: " +
			"snapshot it and repair it, or use it as a block volume")
	case a.Access.Filesystem != "" && a.Access.Filesystem != superblock.Filesystem:
		return volume.ErrRefused.Errorf("it holds %s, not the fs_type %s that was asked for, and Palisade never formats over data",
			superblock.Filesystem, a.Access.Filesystem)
	}
	a.Access.Filesystem = superblock.Filesystem
	if !a.mapsReadOnly() {
		return o.mountWritable(superblock)
	}
	if err := o.checkJournal(rec); err != nil {
		return err
	}
	return o.mountStaging()
}

// mountStaging leaves the filesystem mounted only if the kubelet sees it too, and it has its SELinux labels.
func (o *operation) mountStaging() error {
	a := o.attached
	if err := makeMountPoint(a.StagingPath); err != nil {
		return err
	}
	err := filesystem.Mount(a.Device, a.StagingPath, a.Access.Filesystem, a.stagingFlags(), a.mapsReadOnly())
	if err != nil {
		return err
	}
	unseen := o.config.KubeletMounts.CheckSeen("staging_target_path", a.StagingPath)
	if err := cmp.Or(unseen, filesystem.CheckLabelled(a.StagingPath, a.MountFlags)); err != nil {
		return errors.Join(err, filesystem.Unmount(a.StagingPath, false))
	}
	return nil
}

// mountWritable also grows the filesystem to its device. One that cannot be grown is mounted as it is.
func (o *operation) mountWritable(superblock filesystem.Superblock) error {
	a, kind := o.attached, superblock.Filesystem
	size, err := a.Device.Size()
	if err != nil {
		return err
	}
	lags := superblock.LagsBehind(size)
	// An older release's growth past Room moved inodes, and any unattended repair of that could drop files without a word.
	if lags && size > superblock.Room && superblock.Flagged {
		return volume.ErrRefused.Errorf("its filesystem is damaged, perhaps by a large growth that was cut short, and is left as it is: " +
			"snapshot the volume, then repair it with e2fsck")
	}
	if lags && !filesystem.GrowsMounted(kind) {
		lags, err = false, o.growUnmounted(superblock, size)
	} else {
		err = filesystem.Check(a.Device, kind)
	}
	if err != nil {
		return err
	}
	o.step("mounting")
	if err := o.mountStaging(); err != nil || !lags || !a.writable() {
		return err
	}
	o.step("growing the filesystem")
	a.noteGrowth(filesystem.GrowMounted(a.Device, a.StagingPath, kind))
	if a.GrowthFailure != "" && a.filesystemStopped() {
		return errors.New(a.GrowthFailure)
	}
	return nil
}

// makeMountPoint never makes the parent: that is the caller's, and shows that both mean the same place.
func makeMountPoint(path string) error {
	if err := os.Mkdir(path, 0o750); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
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
	return err == nil && mounts.Stopped(a.Device, a.writable())
}

// formatIfBlank formats a volume whose record says that it has never been used, and marks it used.
func (o *operation) formatIfBlank(rec *record.Record) error {
	a := o.attached
	if rec.Content == volume.Used {
		return nil
	}
	if rec.Content == volume.Blank {
		// Somebody may have filled the image by hand.
		if blank, err := filesystem.StartsBlank(a.Device); err != nil {
			return err
		} else if !blank {
			return o.advance(volume.Used)
		}
	}
	if a.Access.ReadOnly {
		return volume.ErrRefused.Errorf("it has no filesystem yet, and is published read-only: mount it for writing once")
	}
	format, err := filesystem.Formatter(cmp.Or(a.Access.Filesystem, volume.Ext4), a.Options.MkfsOptions)
	if err != nil {
		return err
	}
	if err := o.advance(volume.Formatting); err != nil {
		return err
	}
	failpoint.Reach("stage.formatting")
	o.step("formatting")
	if err := format(a.Device); err != nil {
		return err
	}
	failpoint.Reach("stage.formatted")
	err = o.advance(volume.Used)
	failpoint.Reach("stage.used")
	return err
}

func (o *operation) advance(content volume.Content) error {
	address := o.attached.Address
	return o.rec(func(v *state.Volume) error { return fencing.Advance(v, address, content) })
}
