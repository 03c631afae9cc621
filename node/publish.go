package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// NodePublishVolume gives a staged volume to a pod, unless it allows one pod and another has it.
func (s *Service) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	path, pathErr := checkPath("target_path", req.GetTargetPath())
	order, orderErr := parseStageOrder(req.GetStagingTargetPath(), req.GetVolumeCapability(), req.GetVolumeContext())
	if _, err := parseCapability(req.GetVolumeCapability()); err == nil && req.GetStagingTargetPath() == "" {
		orderErr = volume.ErrRefused.Errorf("staging_target_path is not set: call NodeStageVolume first")
	}
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr, orderErr); err != nil {
		return nil, err
	}
	wanted := target{Path: path, ReadOnly: req.GetReadonly() || order.Access.ReadOnly}
	if pod := req.GetVolumeContext()["csi.storage.k8s.io/pod.name"]; pod != "" {
		wanted.Pod = req.GetVolumeContext()["csi.storage.k8s.io/pod.namespace"] + "/" + pod
	}
	return &csi.NodePublishVolumeResponse{}, s.operate(ctx, req.GetVolumeId(), req.GetSecrets(), func(o *operation) error {
		if a := o.attached; a == nil || !a.Promised || a.StagingPath != order.path {
			return o.notStaged(order.path)
		}
		if err := o.checkAsStaged(path, order.Capability); err != nil {
			return err
		}
		// The kubelet does not stage again after a fence, so that is done here, as it was done before.
		rec, err := o.ensureStaged(stageOrder{
			Capability: csiconv.Capability{Access: o.attached.Access, MountFlags: o.attached.MountFlags},
			path:       order.path, attributes: order.attributes,
		})
		if err != nil {
			return err
		}
		return o.publish(rec, wanted, order.Capability)
	})
}

func (o *operation) notStaged(path string) error {
	rec, err := inCeph(o.ctx, o, (*state.Volume).Load)
	if err == nil { // a deleted volume keeps its record until it is purged
		_, err = rec.GrantOf(o.config.NodeID, o.handle)
	}
	if errors.Is(err, volume.ErrNotFound) {
		return err
	}
	return volume.ErrRefused.Errorf("volume %s is not staged at %s on node %q: call NodeStageVolume first", o.handle, path, o.config.NodeID)
}

// checkAsStaged refuses a capability that the staged volume does not have. Access modes are each pod's own.
func (o *operation) checkAsStaged(path string, asked csiconv.Capability) error {
	a, kind := o.attached, volume.ErrRefused
	if slices.ContainsFunc(a.Targets, func(t target) bool { return t.Path == path && t.Ready && !t.Stale }) {
		kind = volume.ErrExists
	}
	if !a.hasForm(asked.Access) {
		return kind.Errorf("volume %s is staged as (%s), not as (%s)", o.handle, a.Access, asked.Access)
	}
	if err := a.checkLabels(asked.MountFlags); err != nil {
		return kind.Errorf("volume %s: %w", o.handle, err)
	}
	return nil
}

// hasForm reports whether the volume is staged as block, or with the filesystem, that access asks for.
func (a *attachment) hasForm(access volume.Access) bool {
	access.Mode, access.ReadOnly = a.Access.Mode, a.Access.ReadOnly
	return a.Access.Matches(access)
}

func (o *operation) publish(rec *record.Record, wanted target, capability csiconv.Capability) error {
	a := o.attached
	o.step("publishing")
	live, err := a.liveTargets()
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(live, func(t target) bool { return t.Path == wanted.Path && t.Ready }); i >= 0 {
		if live[i].ReadOnly != wanted.ReadOnly {
			return volume.ErrExists.Errorf("volume %s is already published at %s with readonly: %t", rec.Spec, wanted.Path, live[i].ReadOnly)
		}
		return nil
	}
	holder := rec.Holder(o.config.NodeID, o.handle)
	oneTarget := slices.ContainsFunc([]volume.Access{holder.Access, a.Access, capability.Access},
		func(access volume.Access) bool { return access.OneTarget(rec.Spec.Exclusivity(a.Options)) })
	if i := slices.IndexFunc(live, func(t target) bool { return t.Path != wanted.Path }); i >= 0 && oneTarget {
		return fmt.Errorf("%w; it allows one pod, and is published at %s", o.fencer.Refuse(rec, *holder, holder.Node), live[i])
	}
	if err := o.config.KubeletMounts.CheckParent("target_path", wanted.Path); err != nil {
		return err
	}
	// An older plugin may have staged it without its labels.
	if err := filesystem.CheckLabelled(a.StagingPath, capability.MountFlags); err != nil {
		return err
	}
	if err := o.clearTarget(wanted.Path); err != nil {
		return err
	}
	a.Targets = append(a.without(wanted.Path), wanted)
	if err := o.state.save(a); err != nil {
		return err
	}
	err = o.bind(wanted, capability.MountFlags)
	if err == nil {
		err = o.config.KubeletMounts.CheckSeen("target_path", wanted.Path)
	}
	if err != nil {
		return errors.Join(err, o.unpublish(wanted.Path))
	}
	a.Targets[len(a.Targets)-1].Ready = true
	return o.state.save(a)
}

// clearTarget removes what an interrupted call or a fenced mapping left at path, and nothing else.
func (o *operation) clearTarget(path string) error {
	if slices.ContainsFunc(o.attached.Targets, func(t target) bool { return t.Path == path }) {
		return filesystem.Unmount(path, true)
	}
	mounts, err := filesystem.ReadMounts()
	if err == nil && mounts.Has(path) {
		return volume.ErrRefused.Errorf("something else is mounted at target_path %s", path)
	}
	return err
}

func (o *operation) bind(wanted target, flags []string) error {
	a := o.attached
	if !a.Access.Block {
		if err := makeMountPoint(wanted.Path); err != nil {
			return err
		}
		return filesystem.Bind(a.StagingPath, wanted.Path, flags, wanted.ReadOnly)
	}
	device := a.Device
	if wanted.ReadOnly && !a.Access.ReadOnly {
		var err error
		if device, err = o.readOnlyView(); err != nil {
			return err
		}
	}
	return bindDevice(device, wanted.Path)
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

// NodeUnpublishVolume takes a volume from a pod. It needs nothing of Ceph.
func (s *Service) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	path, pathErr := checkPath("target_path", req.GetTargetPath())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr); err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, s.operate(ctx, req.GetVolumeId(), nil, func(o *operation) error { return o.unpublish(path) })
}

func (o *operation) unpublish(path string) error {
	o.step("unmounting " + path)
	a := o.attached
	known := a != nil && slices.ContainsFunc(a.Targets, func(t target) bool { return t.Path == path })
	stale := known && slices.ContainsFunc(a.Targets, func(t target) bool { return t.Path == path && t.Stale })
	if (stale || !known) && o.state.publishes(path, o.handle) {
		return nil // a late call, and the path has passed to another volume
	}
	// Any other target is never unmounted lazily: its pod could go on writing beside the next.
	if err := filesystem.Unmount(path, stale); err != nil {
		return err
	}
	if err := ignoreMissing(os.Remove(path)); err != nil || a == nil {
		return err
	}
	if a.Targets = a.without(path); a.Phase == lost {
		return o.forgetMapping()
	}
	o.state.saveIfPossible(a)
	live, err := a.liveTargets()
	if err == nil && len(live) == 0 && known && !a.Access.Block {
		a.thaw() // the next pod may come with no unstage between
	}
	return err
}
