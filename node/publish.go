package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// NodePublishVolume gives a staged volume to a pod, unless it allows one pod and another has it.
func (s *Service) NodePublishVolume(
	ctx context.Context, req *csi.NodePublishVolumeRequest,
) (*csi.NodePublishVolumeResponse, error) {
	request, wanted, err := parsePublishRequest(req)
	if err != nil {
		return nil, err
	}
	err = s.operate(ctx, req.GetVolumeId(), req.GetSecrets(), func(o *operation) error {
		return publisher{o}.publish(request, wanted)
	})
	return &csi.NodePublishVolumeResponse{}, err
}

// publisher gives a volume to pods, and takes it back.
type publisher struct{ *operation }

func (o publisher) publish(request stageRequest, wanted target) error {
	a := o.attached
	if a == nil || !a.Promised || a.StagingPath != request.path {
		return o.notStaged(request.path)
	}
	if err := o.checkAsStaged(wanted.Path, request.Capability); err != nil {
		return err
	}
	// The kubelet does not stage again after a fence, so do that here, with the capability of the first staging.
	asStaged := request
	asStaged.Capability = csiconv.Capability{Access: a.Access, MountFlags: a.MountFlags}
	rec, err := stager(o).ensureStaged(asStaged)
	if err != nil {
		return err
	}
	o.step("publishing")
	published, err := o.checkOtherTargets(rec, wanted, request.Access)
	if err != nil || published {
		return err
	}
	if err := rec.Spec.CheckKind(request.Access); err != nil {
		return volume.ErrRefused.Errorf("volume_capability: %w", err)
	}
	return o.addTarget(wanted, request.MountFlags)
}

func (o publisher) notStaged(path string) error {
	rec, err := inCeph(o.ctx, o.ceph, (*state.Volume).Load)
	if err == nil { // a deleted volume keeps its record until it is purged
		_, err = rec.GrantOf(o.config.NodeID, o.handle)
	}
	if errors.Is(err, volume.ErrNotFound) {
		return err
	}
	return volume.ErrRefused.Errorf("volume %s is not staged at %s on node %q: call NodeStageVolume first",
		o.handle, path, o.config.NodeID)
}

// checkAsStaged refuses a capability that the staged volume does not have. Access modes are each pod's own.
func (o publisher) checkAsStaged(path string, asked csiconv.Capability) error {
	a, kind := o.attached, volume.ErrRefused
	if t, _ := a.targetAt(path); t.Ready && !t.Stale {
		kind = volume.ErrExists
	}
	if !a.hasForm(asked.Access) {
		return kind.Errorf("volume %s is staged as (%s), not as (%s)", a.name(), a.Access, asked.Access)
	}
	if err := a.checkLabels(asked.MountFlags); err != nil {
		return kind.Errorf("volume %s: %w", a.name(), err)
	}
	return nil
}

// checkOtherTargets refuses a second pod where only one is allowed. It reports whether the target is there already.
func (o publisher) checkOtherTargets(rec *record.Record, wanted target, asked volume.Access) (published bool, _ error) {
	a := o.attached
	live, err := a.liveTargets()
	if err != nil {
		return false, err
	}
	if i := slices.IndexFunc(live, func(t target) bool { return t.Path == wanted.Path && t.Ready }); i >= 0 {
		if live[i].ReadOnly != wanted.ReadOnly {
			return true, volume.ErrExists.Errorf("volume %s is already published at %s with readonly: %t",
				rec.Spec, wanted.Path, live[i].ReadOnly)
		}
		return true, nil
	}
	holder := rec.Holder(o.config.NodeID, o.handle)
	oneTarget := slices.ContainsFunc([]volume.Access{holder.Access, a.Access, asked},
		func(access volume.Access) bool { return access.OneTarget(rec.Spec.Exclusivity(a.Options)) })
	if i := slices.IndexFunc(live, func(t target) bool { return t.Path != wanted.Path }); i >= 0 && oneTarget {
		refusal := o.fencer.Refuse(rec, *holder, holder.Node)
		return false, fmt.Errorf("%w; it allows one pod, and is published at %s", refusal, live[i])
	}
	return false, nil
}

func (o publisher) addTarget(wanted target, flags []string) error {
	a := o.attached
	if err := o.config.KubeletMounts.CheckParent("target_path", wanted.Path); err != nil {
		return err
	}
	// An older plugin may have staged it without its labels.
	if err := filesystem.CheckLabelled(a.StagingPath, flags); err != nil {
		return err
	}
	if err := o.clearTarget(wanted.Path); err != nil {
		return err
	}
	a.Targets = append(a.without(wanted.Path), wanted)
	if err := o.state.save(a); err != nil {
		return err
	}
	err := o.bind(wanted, flags)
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
func (o publisher) clearTarget(path string) error {
	if _, ours := o.attached.targetAt(path); ours {
		return filesystem.Unmount(path, true)
	}
	return checkUnmounted("target_path", path)
}

func (o publisher) bind(wanted target, flags []string) error {
	a := o.attached
	if a.Access.Block {
		return blockDevice{o.operation, a}.bind(wanted)
	}
	if err := makeMountPoint(wanted.Path); err != nil {
		return err
	}
	source := a.StagingPath
	if a.CephFS != nil {
		source, flags = filepath.Join(source, a.CephFS.Folder), slices.Concat(a.CephFS.BindFlags, flags)
	}
	return filesystem.BindWithOwnFlags(source, wanted.Path, flags, wanted.ReadOnly)
}

// NodeUnpublishVolume takes a volume from a pod. It needs nothing of Ceph.
func (s *Service) NodeUnpublishVolume(
	ctx context.Context, req *csi.NodeUnpublishVolumeRequest,
) (*csi.NodeUnpublishVolumeResponse, error) {
	path, pathErr := checkPath("target_path", req.GetTargetPath())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr); err != nil {
		return nil, err
	}
	err := s.operate(ctx, req.GetVolumeId(), nil, func(o *operation) error { return publisher{o}.unpublish(path) })
	return &csi.NodeUnpublishVolumeResponse{}, err
}

func (o publisher) unpublish(path string) error {
	o.step("unmounting " + path)
	a := o.attached
	t, known := target{}, false
	if a != nil {
		t, known = a.targetAt(path)
	}
	if (t.Stale || !known) && o.state.publishes(path, o.handle) {
		return nil // a late call, and the path has passed to another volume
	}
	// Only a stale target is unmounted lazily. The pod of any other could go on writing beside the next pod.
	if err := filesystem.Unmount(path, t.Stale); err != nil {
		return err
	}
	if err := ignoreMissing(os.Remove(path)); err != nil || a == nil {
		return err
	}
	a.Targets = a.without(path)
	if a.Phase == phaseLost {
		return stateFile{o.operation, a}.Forget()
	}
	o.state.saveIfPossible(a)
	live, err := a.liveTargets()
	if err == nil && len(live) == 0 && known && a.hasOwnFilesystem() {
		stagedFilesystem{o.operation, a}.thaw() // the next pod may come with no unstage between
	}
	return err
}
