package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// Unstaging and health checks ask Ceph for this long, then go by what the node knows.
const inspectTimeout = 3 * time.Second

// NodeUnstageVolume unmounts and unmaps a volume. It succeeds on a fenced or dead mapping too.
func (s *Service) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	path, pathErr := checkPath("staging_target_path", req.GetStagingTargetPath())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr); err != nil {
		return nil, err
	}
	return &csi.NodeUnstageVolumeResponse{}, s.operate(ctx, req.GetVolumeId(), nil, func(o *operation) error {
		if o.attached == nil {
			return o.unstageUnknown(path)
		}
		if o.attached.StagingPath != path {
			return nil
		}
		o.attached.Promised = false
		return o.unstage()
	})
}

// unstageUnknown answers for a volume that the state folder does not have. Most often the call is a repeat.
func (o *operation) unstageUnknown(path string) error {
	if o.state.publishes(path, o.handle) {
		return nil // a late call, and the path has passed to another volume
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(o.ctx), inspectTimeout)
	defer cancel()
	rec, loadErr := inCeph(ctx, o, (*state.Volume).Load) // without it, the staging path is all there is to go by
	if err := o.recoverLost(rec, path, true); err != nil {
		return err
	}
	if o.attached != nil {
		return o.tearDown(false)
	}
	if err := checkUnmounted(&attachment{StagingPath: path}); err != nil {
		return err
	}
	if errors.Is(loadErr, volume.ErrUnavailable) && o.hasUnknownMapping() {
		return fmt.Errorf("node %q has a mapping that is not in its state folder, and only Ceph can tell whether it is volume %s: %w",
			o.config.NodeID, o.handle, loadErr)
	}
	return o.state.forget(o.handle) // it may be damaged
}

func (o *operation) unstage() error {
	o.step("checking the mapping")
	ctx, cancel := context.WithTimeout(context.WithoutCancel(o.ctx), inspectTimeout)
	defer cancel()
	found, _ := o.inspect(ctx)
	if found.broken != nil {
		// A loop device that an earlier try found in use goes by itself with its last user.
		return o.tearDown(!errors.Is(found.broken, datapath.ErrDetached))
	}
	live, err := o.attached.liveTargets()
	if err != nil {
		return err
	}
	if len(live) > 0 {
		return volume.ErrRefused.Errorf("volume %s is still published at %s: unpublish it there first", o.handle, live[0])
	}
	return o.tearDown(false)
}

// abandonUnfinished clears away a staging that no caller was told had succeeded.
func (o *operation) abandonUnfinished() error {
	if o.attached == nil || o.attached.Phase != staging {
		return nil
	}
	return o.unstage()
}

// tearDown removes all that the attachment stands for. A broken mapping is removed even from under its users.
func (o *operation) tearDown(broken bool) error {
	a := o.attached
	if a.Phase == lost {
		return o.forgetMapping()
	}
	if a.Phase == staged {
		a.Phase = unstaging
		o.state.saveIfPossible(a)
	}
	o.liftLimits(broken)
	clean, err := o.unmountAndUnmap(broken)
	if errors.Is(err, blockdev.ErrInUse) {
		return volume.ErrRefused.Errorf("volume %s cannot be unmapped: %w", o.handle, err)
	}
	if err != nil {
		return err
	}
	failpoint.Reach("unstage.unmapped")

	// A client that did not close cleanly may have writes in flight, so it stays in the record, to be fenced.
	ticket, closed := a.Ticket, a.Address
	if !clean {
		closed = ""
	}
	if replay := a.Replay; clean || a.Address == "" || a.Phase == staging || replay {
		o.step("updating the record")
		err := o.rec(func(v *state.Volume) error {
			if err := o.fencer.EndStage(v, ticket, closed); err != nil || !replay {
				return err
			}
			return o.fencer.EndReplay(v, ticket)
		})
		if err != nil && !errors.Is(err, volume.ErrNotFound) {
			slog.Warn("a closed client stays in the record, and will be fenced", "volume", o.handle, "client", a.Address, "error", err)
		}
	}
	return o.forgetMapping()
}

// liftLimits lets the unmount write out its dirty data at full speed. A broken mapper is killed instead.
func (o *operation) liftLimits(broken bool) {
	a := o.attached
	if a.Device != "" && (!broken || a.Mounter == volume.KRBD) && o.mapperOf(a).Check(a.Mapping, a.Device) == nil {
		_ = o.mapperOf(a).Limit(a.Mapping, a.Device, volume.Limits{}) // a mapping that cannot lift limits has none
	}
}

func (o *operation) unmountAndUnmap(broken bool) (clean bool, err error) {
	a, path := o.attached, o.mapperOf(o.attached)
	if broken && !a.Access.Block {
		// The mapping goes first, or the unmount would wait for it to take the dirty data.
		o.step("unmapping")
		if clean, err = path.Unmap(a.Mapping, true); err != nil {
			return false, err
		}
		return clean, o.unmountAll(true)
	}
	o.step("unmounting")
	if err := o.unmountAll(broken); err != nil {
		return false, err
	}
	failpoint.Reach("unstage.unmounted")

	o.step("unmapping")
	clean, err = path.Unmap(a.Mapping, broken)
	if errors.Is(err, blockdev.ErrInUse) && !a.Access.Block && filesystem.DropCopies(a.StagingPath) == nil {
		o.thawUnmounted()
		clean, err = path.Unmap(a.Mapping, broken)
	}
	if errors.Is(err, blockdev.ErrInUse) && a.Options.ForceUnmap {
		clean, err = path.Unmap(a.Mapping, true)
	}
	return clean, err
}

// thawUnmounted is for a filesystem that was unmounted while it was frozen. It can be thawed only through a mount.
func (o *operation) thawUnmounted() {
	a := o.attached
	kind := filesystem.LiveOn(a.Device)
	if kind == "" {
		return // a first mount could write to a filesystem that staging has refused
	}
	err := a.Device.Hold(func() error {
		if err := o.mapperOf(a).Check(a.Mapping, a.Device); err != nil {
			return err
		}
		if err := filesystem.Mount(a.Device, a.StagingPath, kind, a.stagingFlags(), a.mapsReadOnly()); err != nil {
			return err
		}
		filesystem.Thaw(a.StagingPath)
		return filesystem.Unmount(a.StagingPath, false)
	})
	slog.Debug("tried to thaw a filesystem whose device is still in use", "volume", o.handle, "error", err)
}

// thaw ends a freeze that a backup hook left, if the volume's own filesystem is at the staging path.
func (a *attachment) thaw() {
	if mounts, err := filesystem.ReadMounts(); err == nil && mounts.Has(a.StagingPath) {
		filesystem.Thaw(a.StagingPath)
	}
}

// forgetMapping keeps what it takes to stage a promised volume afresh, however many tries
// that needs, and the targets that are still mounted, so that they are known to be ours.
func (o *operation) forgetMapping() error {
	a := o.attached
	if !a.Promised && !a.hasMountedTarget() {
		o.attached = nil
		return o.state.forget(o.handle)
	}
	o.attached = &attachment{
		Handle: a.Handle, Phase: lost, Promised: a.Promised, Fenced: a.Fenced,
		StagingPath: a.StagingPath, Access: a.Access, MountFlags: a.MountFlags, Targets: a.staleTargets(),
	}
	o.state.saveIfPossible(o.attached)
	return nil
}

func (o *operation) unmountAll(broken bool) error {
	a := o.attached
	if !a.Access.Block {
		if a.Device == "" {
			return nil
		}
		a.thaw()
		// Targets stay on a broken mapping. Their pods get errors, not an empty folder on the node's own disk.
		return filesystem.Unmount(a.StagingPath, broken)
	}
	// A bound device node does not hold its device, whose number may pass to another volume.
	for _, target := range a.Targets {
		if err := filesystem.Unmount(target.Path, broken); err != nil {
			return err
		}
		// What is left is a file on the node's own disk, which would take a pod's writes.
		if err := ignoreMissing(os.Remove(target.Path)); err != nil {
			return err
		}
	}
	return o.removeReadOnlyView(broken)
}
