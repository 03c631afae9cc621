package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// stageOrder is how a call wants the volume staged.
type stageOrder struct {
	csiconv.Capability
	path string
	// attributes are the PV's. They may override the class's node options.
	attributes map[string]string
	// replay asks for the writable mapping that replays a read-only volume's journal.
	replay bool
}

func parseStageOrder(path string, capability *csi.VolumeCapability, attributes map[string]string) (order stageOrder, err error) {
	var pathErr, capabilityErr error
	order.path, pathErr = checkPath("staging_target_path", path)
	order.Capability, capabilityErr = parseCapability(capability)
	_, err = volume.DefaultNodeOptions().With(attributes)
	order.attributes = attributes
	return order, cmp.Or(capabilityErr, pathErr, err)
}

// parseCapability gives a capability that is well formed, but that no volume has, the code that CSI wants of a node.
func parseCapability(capability *csi.VolumeCapability) (csiconv.Capability, error) {
	parsed, err := csiconv.ParseCapability(capability)
	mode := capability.GetAccessMode().GetMode()
	if err == nil || capability.GetAccessType() == nil || mode == csi.VolumeCapability_AccessMode_UNKNOWN {
		return parsed, err
	}
	block, fsType := capability.GetBlock() != nil, capability.GetMount().GetFsType()
	if _, unsupported := volume.NewAccess(volume.Mode(mode.String()), block, fsType); unsupported != nil {
		return parsed, volume.ErrRefused.Errorf("%w", err)
	}
	return parsed, err
}

// NodeStageVolume maps a volume that is granted to this node, and mounts it unless it is a block volume.
func (s *Service) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	order, err := parseStageOrder(req.GetStagingTargetPath(), req.GetVolumeCapability(), req.GetVolumeContext())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), err); err != nil {
		return nil, err
	}
	return &csi.NodeStageVolumeResponse{}, s.operate(ctx, req.GetVolumeId(), req.GetSecrets(), func(o *operation) error {
		if _, err := o.ensureStaged(order); err != nil {
			return err
		}
		return filesystem.CheckLabelled(order.path, order.MountFlags) // an older plugin may have staged it
	})
}

// ensureStaged leaves a working mapping as it is, and replaces any other. It returns the record as it was first read.
func (o *operation) ensureStaged(order stageOrder) (*record.Record, error) {
	o.step("checking the grant")
	found, err := o.inspect(o.ctx)
	if err != nil {
		return nil, err
	}
	holder, err := found.rec.GrantOf(o.config.NodeID, o.handle)
	if err != nil {
		return nil, err
	}
	if err := checkWithin(found.rec, holder.Access, order.Access); err != nil {
		return nil, err
	}
	if err := o.config.KubeletMounts.CheckParent("staging_target_path", order.path); err != nil {
		return nil, err
	}
	order.Access.ReadOnly = order.Access.ReadOnly || holder.Access.ReadOnly

	if o.attached == nil {
		if err := o.recoverLost(found.rec, order.path, false); err != nil {
			return nil, err
		}
	}
	if a := o.attached; a != nil {
		if a.Phase == staged && found.broken == nil && !a.filesystemStopped() {
			return found.rec, o.confirmStaged(found.rec, order)
		}
		if err := o.makeWayToStage(found); err != nil {
			return nil, err
		}
	}
	// The record must show each read-only mapping, as its snapshot is kept for it. So under a writable grant
	// the device is writable, and only its pods have it read-only.
	order.Access.ReadOnly = holder.Access.ReadOnly
	if order.Access.ReadOnly && !order.Access.Block {
		return found.rec, o.stageReader(found.rec, order)
	}
	return found.rec, o.stageOrUndo(found.rec, order)
}

// makeWayToStage takes down what an earlier staging left.
func (o *operation) makeWayToStage(found standing) error {
	if found.broken != nil {
		slog.Warn("staging afresh", "volume", found.rec.Spec.String(), "because", found.broken)
		return o.tearDown(true)
	}
	if o.attached.Phase != staged {
		return o.tearDown(false)
	}
	slog.Warn("staging afresh", "volume", found.rec.Spec.String(), "because", "its filesystem has stopped")
	live, err := o.attached.liveTargets()
	if err != nil {
		return err
	}
	if len(live) == 0 {
		// A clean close spares a fence.
		if err := o.tearDown(false); !errors.Is(err, volume.ErrRefused) {
			return err
		}
	}
	return o.tearDown(true)
}

// stageOrUndo leaves no mapping after a failure.
func (o *operation) stageOrUndo(rec *record.Record, order stageOrder) error {
	err := o.stage(rec, order)
	if err == nil || o.attached == nil {
		return err
	}
	return errors.Join(o.explainFailure(err), o.tearDown(false))
}

// explainFailure names the cause if a step failed because this node lost the volume meanwhile, or its pool filled up.
// Either shows as any kind of error: of librbd, of a read, of mkfs or of mount.
func (o *operation) explainFailure(failure error) error {
	cause, err := inCeph(o.ctx, o, func(v *state.Volume) (cause error, _ error) {
		rec, err := v.Load()
		if err != nil {
			return nil, err
		}
		if _, cause = rec.GrantOf(o.config.NodeID, o.handle); cause == nil && errors.Is(failure, volume.ErrUnavailable) {
			if err := v.CheckSpace(); errors.Is(err, volume.ErrExhausted) {
				cause = err
			}
		}
		return cause, nil
	})
	if err == nil && cause != nil && cause.Error() != failure.Error() {
		return fmt.Errorf("%w (its staging here ended with: %s)", cause, failure.Error())
	}
	return failure
}

// checkWithin refuses to use a volume in a way that its grant does not cover.
func checkWithin(rec *record.Record, granted, asked volume.Access) error {
	if granted.Mode == volume.MultiNodeWriter && !asked.Block {
		return volume.ErrRefused.Errorf("volume %s is published as (%s), so it cannot be mounted: other nodes may write to it", rec.Spec, granted)
	}
	return nil
}

// confirmStaged answers a repeated call.
func (o *operation) confirmStaged(rec *record.Record, order stageOrder) error {
	a := o.attached
	asked := order.Access
	asked.Mode = a.Access.Mode // the kubelet sends each pod's own
	asked.ReadOnly = asked.ReadOnly && a.Access.ReadOnly
	if a.StagingPath != order.path || !a.Access.Matches(asked) {
		return volume.ErrExists.Errorf("volume %s is already staged at %s as (%s), not at %s as (%s)",
			rec.Spec, a.StagingPath, a.Access, order.path, order.Access)
	}
	if err := a.checkLabels(order.MountFlags); err != nil {
		return volume.ErrExists.Errorf("volume %s: %w", rec.Spec, err)
	}
	mounts, err := filesystem.ReadMounts()
	if err != nil || a.Access.Block || mounts.DeviceAt(a.StagingPath) == a.Device {
		return err
	}
	if err := checkUnmounted(a); err != nil {
		return err
	}
	return o.mountStaging()
}

// checkLabels refuses an SELinux context that the filesystem was not staged with. It has one for all its mounts.
func (a *attachment) checkLabels(flags []string) error {
	staged, asked := filesystem.Labels(a.MountFlags), filesystem.Labels(flags)
	if len(asked) > 0 && !slices.Equal(asked, staged) {
		return fmt.Errorf("it is staged with the SELinux options %q, not %q: stop its other pods first", staged, asked)
	}
	return nil
}

func (o *operation) stage(rec *record.Record, order stageOrder) error {
	a := &attachment{
		Handle: o.handle, Phase: staging, StagingPath: order.path, Access: order.Access,
		MountFlags: order.MountFlags, Mapping: datapath.NewName(), Replay: order.replay,
	}
	if earlier := o.attached; earlier != nil {
		a.Promised, a.Targets = earlier.Promised, earlier.Targets
	}
	var err error
	if a.Options, err = rec.Spec.Node.With(order.attributes); err != nil {
		return err
	}
	if err := checkUnmounted(a); err != nil {
		return err
	}
	if err := o.mapVolume(a); err != nil {
		return err
	}
	failpoint.Reach("stage.mapped")
	if err := o.prepare(); err != nil {
		return fmt.Errorf("volume %s: %w", rec.Spec, err)
	}
	if a.Replay {
		failpoint.Reach("stage.replayed")
		return o.tearDown(false)
	}
	failpoint.Reach("stage.mounted")
	if err := o.applyLimits(false); err != nil {
		return fmt.Errorf("volume %s: %w", rec.Spec, err)
	}
	a.Phase, a.Promised = staged, true
	return o.state.save(a)
}

func checkUnmounted(a *attachment) error {
	mounts, err := filesystem.ReadMounts()
	if err == nil && !a.Access.Block && mounts.Has(a.StagingPath) {
		return volume.ErrRefused.Errorf("something else is mounted at staging_target_path %s", a.StagingPath)
	}
	return err
}
