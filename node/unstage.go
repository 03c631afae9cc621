package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/blockdev"
	"github.com/palisade-csi/palisade/internal/csiconv"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/filesystem"
	"github.com/palisade-csi/palisade/internal/mapper"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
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
		if o.attached == nil || o.attached.StagingPath != path {
			return nil
		}
		o.attached.Promised = false
		return o.unstage()
	})
}

func (o *operation) unstage() error {
	o.step("checking the mapping")
	ctx, cancel := context.WithTimeout(context.WithoutCancel(o.ctx), inspectTimeout)
	defer cancel()
	found, _ := o.inspect(ctx)
	if found.broken != nil {
		// A loop device that an earlier try found in use goes by itself with its last user.
		return o.tearDown(!errors.Is(found.broken, mapper.ErrDetached))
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
		// A full disk must not keep a volume on this node.
		if err := o.state.save(a); err != nil {
			slog.Warn("could not save the node's state", "error", err)
		}
	}
	o.step("unmounting")
	if err := o.unmountAll(broken); err != nil {
		return err
	}
	failpoint.Reach("unstage.unmounted")

	o.step("unmapping")
	clean, err := o.mapper(a.Mounter).Unmap(a.Mapping, broken)
	if errors.Is(err, blockdev.ErrInUse) && !a.Access.Block && filesystem.DropCopies(a.StagingPath) == nil {
		clean, err = o.mapper(a.Mounter).Unmap(a.Mapping, broken)
	}
	if errors.Is(err, blockdev.ErrInUse) && a.Options.ForceUnmap {
		clean, err = o.mapper(a.Mounter).Unmap(a.Mapping, true)
	}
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
	if clean || a.Address == "" || a.Phase == staging {
		o.step("updating the record")
		err := o.record(func(v *store.Volume) error { return o.warden.EndStage(v, ticket, closed) })
		if err != nil && !errors.Is(err, volume.ErrNotFound) {
			slog.Warn("a closed client stays in the record, and will be fenced", "volume", o.handle, "client", a.Address, "error", err)
		}
	}
	return o.forgetMapping()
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
		Handle: a.Handle, Phase: lost, Promised: a.Promised,
		StagingPath: a.StagingPath, Access: a.Access, MountFlags: a.MountFlags, Targets: a.staleTargets(),
	}
	return o.state.save(o.attached)
}

func (o *operation) unmountAll(broken bool) error {
	a := o.attached
	if !a.Access.Block {
		if a.Device == "" {
			return nil
		}
		// Targets stay on a broken mapping. Their pods get errors, not an empty folder on the node's own disk.
		return filesystem.Unmount(a.StagingPath, broken)
	}
	// A bound device node does not hold its device, whose number may pass to another volume.
	for _, target := range a.Targets {
		if err := filesystem.Unmount(target.Path, broken); err != nil {
			return err
		}
	}
	return o.removeReadOnlyView(broken)
}
