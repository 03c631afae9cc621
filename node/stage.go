package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// NodeStageVolume maps a volume that is granted to this node, and mounts it unless it is a block volume.
func (s *Service) NodeStageVolume(
	ctx context.Context, req *csi.NodeStageVolumeRequest,
) (*csi.NodeStageVolumeResponse, error) {
	request, err := parseStageRequest(req)
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), err); err != nil {
		return nil, err
	}
	err = s.operate(ctx, req.GetVolumeId(), req.GetSecrets(), func(o *operation) error {
		if _, err := (stager{o}).ensureStaged(request); err != nil {
			return err
		}
		return filesystem.CheckLabelled(request.path, request.MountFlags) // an older plugin may have staged it
	})
	return &csi.NodeStageVolumeResponse{}, err
}

// stager decides whether a volume must be staged, and clears the way. Package staging then stacks its layers.
type stager struct{ *operation }

// ensureStaged leaves a working mapping as it is, and replaces any other. It returns the record as it was first read.
func (o stager) ensureStaged(request stageRequest) (*record.Record, error) {
	o.step("checking the grant")
	found, err := o.inspect(o.ctx)
	if err != nil {
		return nil, err
	}
	granted, err := o.checkGrant(found.rec, request.Access)
	if err != nil {
		return nil, err
	}
	if err := o.config.KubeletMounts.CheckParent("staging_target_path", request.path); err != nil {
		return nil, err
	}

	if o.attached == nil {
		if err := o.recoverLost(found.rec, request.path, false); err != nil {
			return nil, err
		}
	}
	if a := o.attached; a != nil {
		if a.Phase == phaseStaged && found.broken == nil && !a.filesystemStopped() {
			request.Access.ReadOnly = request.Access.ReadOnly || granted.ReadOnly
			return found.rec, o.confirmStaged(found.rec, request)
		}
		if err := o.removeEarlierStaging(found); err != nil {
			return nil, err
		}
	}

	// The record must show each read-only mapping, as its snapshot is kept for it. So under a writable grant
	// the device is writable, and only its pods have it read-only.
	request.Access.ReadOnly = granted.ReadOnly
	if request.Access.ReadOnly && !request.Access.Block && !found.rec.Spec.OnCephFS() {
		return found.rec, o.stageReader(found.rec, request)
	}
	return found.rec, o.stage(found.rec, request)
}

// checkGrant returns the access that this node was granted, if that covers what is asked.
func (o stager) checkGrant(rec *record.Record, asked volume.Access) (volume.Access, error) {
	holder, err := rec.GrantOf(o.config.NodeID, o.handle)
	if err != nil {
		return volume.Access{}, err
	}
	if holder.Access.Mode == volume.MultiNodeWriter && !asked.Block && !rec.Spec.OnCephFS() {
		return volume.Access{}, volume.ErrRefused.Errorf(
			"volume %s is published as (%s), so it cannot be mounted: other nodes may write to it",
			rec.Spec, holder.Access)
	}
	if err := rec.Spec.CheckKind(asked); err != nil {
		return volume.Access{}, volume.ErrRefused.Errorf("volume_capability: %w", err)
	}
	return holder.Access, nil
}

// stage makes a new mapping with all its layers, and leaves none after a failure.
func (o stager) stage(rec *record.Record, request stageRequest) error {
	options, err := rec.Spec.Node.With(request.attributes)
	if err != nil {
		return err
	}
	a := &attachment{
		Handle: o.handle, Phase: phaseStaging, StagingPath: request.path, Access: request.Access,
		MountFlags: request.MountFlags, Options: options, Mapping: datapath.NewName(), Replay: request.replay,
		Title: rec.Spec.Title(), Encrypted: rec.Spec.Encrypted(),
	}
	if rec.Spec.OnCephFS() {
		a.CephFS = &cephFSMount{Folder: rec.Spec.Subvolume.SnapshotPath}
		a.Access.Filesystem = "" // the sidecars send ext4 by default
	}
	if earlier := o.attached; earlier != nil {
		a.Promised, a.Targets = earlier.Promised, earlier.Targets
	}
	if !a.Access.Block {
		if err := checkUnmounted("staging_target_path", a.StagingPath); err != nil {
			return err
		}
	}
	return o.stackOf(a).Stage()
}

// removeEarlierStaging uses force only where a clean close is not possible.
func (o stager) removeEarlierStaging(found inspection) error {
	if found.broken != nil {
		slog.Warn("staging afresh", "volume", found.rec.Spec.ImagePath(), "because", found.broken)
		return o.tearDown(true)
	}
	if o.attached.Phase != phaseStaged {
		return o.tearDown(false)
	}
	slog.Warn("staging afresh", "volume", found.rec.Spec.ImagePath(), "because", "its filesystem has stopped")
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

// confirmStaged answers a repeated call.
func (o stager) confirmStaged(rec *record.Record, request stageRequest) error {
	a := o.attached
	asked := request.Access
	asked.Mode = a.Access.Mode // the kubelet sends each pod's own
	asked.ReadOnly = asked.ReadOnly && a.Access.ReadOnly
	if a.StagingPath != request.path || !a.Access.Matches(asked) {
		return volume.ErrExists.Errorf("volume %s is already staged at %s as (%s), not at %s as (%s)",
			rec.Spec, a.StagingPath, a.Access, request.path, request.Access)
	}
	if err := a.checkLabels(request.MountFlags); err != nil {
		return volume.ErrExists.Errorf("volume %s: %w", rec.Spec, err)
	}
	mounts, err := filesystem.ReadMounts()
	if err != nil || !a.hasOwnFilesystem() || mounts.DeviceAt(a.StagingPath) == a.Device {
		return err
	}
	if err := checkUnmounted("staging_target_path", a.StagingPath); err != nil {
		return err
	}
	return stagedFilesystem{o.operation, a}.mountStaging()
}

// checkUnmounted refuses a path at which something is mounted. Field is the path's name in the request.
func checkUnmounted(field, path string) error {
	mounts, err := filesystem.ReadMounts()
	if err == nil && mounts.Has(path) {
		return errForeignMount(field, path)
	}
	return err
}

func errForeignMount(field, path string) error {
	return volume.ErrRefused.Errorf("something else is mounted at %s %s", field, path)
}
