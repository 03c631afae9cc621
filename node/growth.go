package node

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

const lacksCapability = "the node plugin lacks CAP_SYS_RESOURCE, which the kernel requires to grow a mounted ext4"

func errNoRoom(superblock filesystem.Superblock) error {
	return fmt.Errorf("%s, and unmounted this one cannot safely grow past %d MiB: give the plugin that capability",
		lacksCapability, superblock.Room/volume.MiB)
}

// growUnmounted is not protected by the journal, and a fence can interrupt it. So it is marked in the record, and it
// never grows so far that inodes must move. It returns an error only if the filesystem must not be mounted.
func (f stagedFilesystem) growUnmounted(superblock filesystem.Superblock, size int64) error {
	a := f.a
	if size > superblock.Room {
		a.noteGrowth(errNoRoom(superblock))
		size = superblock.Room
		if !superblock.LagsBehind(size) {
			return filesystem.Check(a.Device, volume.Ext4)
		}
	}
	if err := filesystem.Check(a.Device, volume.Ext4, "-f"); err != nil {
		return err
	}
	if err := f.changeRecord(fencing.BeginGrowth); err != nil {
		return err
	}
	failpoint.Reach("stage.growing")
	f.o.step("growing the filesystem")
	failure := filesystem.GrowUnmounted(a.Device, size)
	if failure == nil {
		return f.changeRecord(fencing.EndGrowth)
	}
	if _, err := f.mendGrowth(); err != nil {
		return errors.Join(failure, err)
	}
	a.noteGrowth(failure)
	return nil
}

func (f stagedFilesystem) mendGrowth() (filesystem.Superblock, error) {
	f.o.step("mending an interrupted growth")
	if err := filesystem.MendGrowth(f.a.Device); err != nil {
		return filesystem.Superblock{}, err
	}
	if err := f.changeRecord(fencing.EndGrowth); err != nil {
		return filesystem.Superblock{}, err
	}
	return filesystem.ReadSuperblock(f.a.Device)
}

// growInUse gives FAILED_PRECONDITION for every failure: at any other code, the kubelet does not start the pod.
func (f stagedFilesystem) growInUse(superblock filesystem.Superblock, size int64) error {
	a := f.a
	f.o.step("growing the filesystem")
	err := filesystem.GrowMounted(a.Device, a.StagingPath, superblock.Filesystem)
	switch {
	case err == nil || filesystem.GrowsMounted(superblock.Filesystem):
	case size > superblock.Room:
		err = errNoRoom(superblock)
	default:
		err = errors.New(lacksCapability + ": the filesystem grows when the volume is next staged, so restart its pod")
	}
	a.noteGrowth(err)
	f.o.state.saveIfPossible(a)
	if err != nil {
		return volume.ErrRefused.Errorf("%w", err)
	}
	return nil
}

// noteGrowth keeps the outcome of a growth for the volume's health.
func (a *attachment) noteGrowth(failure error) {
	a.GrowthFailure = ""
	if failure != nil {
		a.GrowthFailure = fmt.Sprintf("the filesystem has not grown to the volume's size: %.500s", failure.Error())
		slog.Warn("a filesystem has not grown", "volume", a.Handle, "error", failure)
	}
}
