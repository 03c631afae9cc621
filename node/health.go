package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

const adviseRestart = ": restart its pod"

var errStaleTarget = errors.New("its pod is on an earlier mapping, which has ended")

// These calls only look, so they do not wait for the volume's running operation.

// NodeGetVolumeStats returns a filesystem's usage, or a block volume's size.
func (s *Service) NodeGetVolumeStats(_ context.Context, req *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), csiconv.Required("volume_path", req.GetVolumePath())); err != nil {
		return nil, err
	}
	a, err := s.state.load(req.GetVolumeId())
	if err := cmp.Or(err, s.checkAt(a, req.GetVolumeId(), req.GetVolumePath())); err != nil {
		return nil, err
	}
	if a.Access.Block {
		size, err := a.Device.Size()
		return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: size}}}, err
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(req.GetVolumePath(), &stat); errors.Is(err, unix.ENOENT) {
		return nil, s.checkAt(nil, a.Handle, req.GetVolumePath())
	} else if err != nil {
		return nil, fmt.Errorf("statfs %s: %w", req.GetVolumePath(), err)
	}
	bytes := func(blocks uint64) int64 { return int64(blocks) * stat.Bsize }
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: bytes(stat.Blocks), Available: bytes(stat.Bavail), Used: bytes(stat.Blocks - stat.Bfree)},
		{Unit: csi.VolumeUsage_INODES, Total: int64(stat.Files), Available: int64(stat.Ffree), Used: int64(stat.Files - stat.Ffree)},
	}}, nil
}

// NodeGetVolumeHealth says what is wrong with a volume on this node.
func (s *Service) NodeGetVolumeHealth(ctx context.Context, req *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	handle := req.GetVolumeId()
	if err := csiconv.Required("volume_id", handle); err != nil {
		return nil, err
	}
	a, err := s.state.load(handle)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	o := s.newOperation(ctx, handle, nil)
	o.attached = a
	health, err := o.examine(filepath.Clean(req.GetVolumePublishPath()))
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: csiconv.Health(handle, health)}, err
}

func (o *operation) examine(targetPath string) (health volume.Health, _ error) {
	a := o.attached
	if a != nil && a.Phase != staged {
		o.attached = nil
	}
	found, err := o.inspect(o.ctx)
	switch {
	case found.broken != nil:
		health = brokenHealth(found.broken)
	case a != nil && a.Phase == staged && slices.ContainsFunc(a.Targets, func(t target) bool { return t.Path == targetPath && t.Stale }):
		health = brokenHealth(errStaleTarget)
	case a != nil:
		mounts, _ := filesystem.ReadMounts()
		health = o.localHealth(a, mounts)
	}
	if o.attached != nil && found.broken == nil {
		health.Merge(o.keyHealth(o.ctx, a, heartbeat.Interval))
	}
	var inCephOnly volume.Health
	if err == nil {
		inCephOnly, err = inCeph(o.ctx, o, func(v *state.Volume) (volume.Health, error) { return o.fencer.Examine(v) })
	}
	for _, condition := range inCephOnly {
		if slices.Contains([]volume.Reason{volume.ForeignClient, volume.ImageMissing, volume.PoolFull}, condition.Reason) {
			health = append(health, condition)
		}
	}
	switch {
	case errors.Is(err, volume.ErrUnavailable) && o.attached != nil:
		health.Merge(state.Unreadable(err))
	case len(health) == 0:
		return nil, err
	}
	return health, nil
}

func brokenHealth(cause error) volume.Health {
	reason := volume.MappingGone
	if errors.Is(cause, datapath.ErrFenced) {
		reason = volume.MappingFenced
	}
	return volume.Health{{Severity: volume.Inaccessible, Reason: reason, Message: cause.Error() + adviseRestart}}
}

// localHealth is what the node sees of a volume without asking Ceph.
func (s *Service) localHealth(a *attachment, mounts filesystem.Mounts) (health volume.Health) {
	switch {
	case a.Phase == lost && a.Fenced:
		return brokenHealth(errRevoked)
	case a.Phase == lost:
		return brokenHealth(errors.New("its mapping has ended"))
	case a.Phase != staged:
		return s.stallHealth(a)
	}
	if err := s.mapperOf(a).Check(a.Mapping, a.Device); err != nil {
		return brokenHealth(err)
	}
	health = s.stallHealth(a)
	if a.Access.Block {
		return health
	}
	switch errs := filesystem.Errors(a.Device); {
	case mounts.Stopped(a.Device, a.writable()):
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

// NodeGetStorageHealth says whether this node reaches Ceph.
func (s *Service) NodeGetStorageHealth(context.Context, *csi.NodeGetStorageHealthRequest) (*csi.NodeGetStorageHealthResponse, error) {
	response := &csi.NodeGetStorageHealthResponse{}
	if err := s.heart.Check(); err != nil {
		reason := volume.CephUnreachable
		if errors.Is(err, ceph.ErrHostBlocklisted) {
			reason = volume.HostBlocklisted
		}
		response.BackendHealth = []*csi.NodeGetStorageHealthResponse_StorageBackendHealth{{
			Status: csi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: string(reason), Message: err.Error(),
		}}
	}
	return response, nil
}
