package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// NodeUnstageVolume unmounts and unmaps a volume. It succeeds on a fenced or dead mapping too.
func (s *Service) NodeUnstageVolume(
	ctx context.Context, req *csi.NodeUnstageVolumeRequest,
) (*csi.NodeUnstageVolumeResponse, error) {
	path, pathErr := checkPath("staging_target_path", req.GetStagingTargetPath())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr); err != nil {
		return nil, err
	}
	err := s.operate(ctx, req.GetVolumeId(), nil, func(o *operation) error {
		if o.attached == nil {
			return o.unstageUnknown(path)
		}
		if o.attached.StagingPath != path {
			return nil
		}
		o.attached.Promised = false
		return o.unstage()
	})
	return &csi.NodeUnstageVolumeResponse{}, err
}

// unstageUnknown answers for a volume that the state folder does not have. Most often the call is a repeat.
func (o *operation) unstageUnknown(path string) error {
	if o.state.publishes(path, o.handle) {
		return nil // a late call, and the path has passed to another volume
	}
	ctx, cancel := o.ceph.detached(inspectTimeout)
	defer cancel()
	// Without the record, only the staging path can lead to the mapping.
	rec, loadErr := inCeph(ctx, o.ceph, (*state.Volume).Load)
	if err := o.recoverLost(rec, path, true); err != nil {
		return err
	}
	if o.attached != nil {
		return o.tearDown(false)
	}
	if err := checkUnmounted("staging_target_path", path); err != nil {
		return err
	}
	if errors.Is(loadErr, volume.ErrUnavailable) && o.state.hasUnknownMapping() {
		return fmt.Errorf("node %q has a mapping that is not in its state folder, "+
			"and only Ceph can tell whether it is volume %s: %w",
			o.config.NodeID, o.handle, loadErr)
	}
	return o.state.forget(o.handle) // there may be a state file that could not be read
}

func (o *operation) unstage() error {
	o.step("checking the mapping")
	ctx, cancel := o.ceph.detached(inspectTimeout)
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
		return volume.ErrRefused.Errorf("volume %s is still published at %s: unpublish it there first",
			o.attached.name(), live[0])
	}
	return o.tearDown(false)
}

// abandonUnfinished clears away a staging that no caller was told had succeeded.
func (o *operation) abandonUnfinished() error {
	if o.attached == nil || o.attached.Phase != phaseStaging {
		return nil
	}
	return o.unstage()
}

// tearDown removes every layer of the attachment. With force it does so even from under its users.
func (o *operation) tearDown(force bool) error {
	a := o.attached
	if a.Phase == phaseLost {
		return stateFile{o, a}.Forget()
	}
	if a.Phase == phaseStaged {
		a.Phase = phaseUnstaging
		o.state.saveIfPossible(a)
	}
	return o.stackOf(a).Unstage(force)
}
