package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/csiconv"
	"github.com/palisade-csi/palisade/internal/filesystem"
	"github.com/palisade-csi/palisade/internal/mapper"
	"github.com/palisade-csi/palisade/internal/store"
	"github.com/palisade-csi/palisade/internal/volume"
)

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
	health, err := (&operation{Service: s, ctx: ctx, handle: handle, secrets: s.secretsFor(handle, nil), attached: a}).examine()
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: csiconv.Health(handle, health)}, err
}

func (o *operation) examine() (health volume.Health, err error) {
	if o.attached != nil && o.attached.Phase != staged {
		o.attached = nil
	}
	found, err := o.inspect(o.ctx)
	if errors.Is(found.broken, mapper.ErrFenced) {
		health.Add(volume.Inaccessible, volume.MappingFenced, found.broken.Error()+": restart its pod")
	} else if found.broken != nil {
		health.Add(volume.Inaccessible, volume.MappingGone, found.broken.Error()+": restart its pod")
	}
	if a := o.attached; a != nil && !a.Access.Block && a.writable() {
		if mounts, err := filesystem.ReadMounts(); err == nil && mounts.Stopped(a.StagingPath) {
			health.Add(volume.Degraded, volume.FilesystemReadOnly, "the filesystem has stopped taking writes: see the node's kernel log, then restart its pod")
		}
	}
	var inCephOnly volume.Health
	if err == nil {
		inCephOnly, err = inCeph(o.ctx, o, func(v *store.Volume) (volume.Health, error) { return o.warden.Examine(v) })
	}
	for _, condition := range inCephOnly {
		if condition.Reason == volume.ForeignClient || condition.Reason == volume.ImageMissing {
			health = append(health, condition)
		}
	}
	switch {
	case errors.Is(err, volume.ErrUnavailable) && o.attached != nil:
		health.Add(volume.Inaccessible, volume.CephUnreachable, err.Error())
	case len(health) == 0:
		return nil, err
	}
	return health, nil
}

// NodeGetStorageHealth says whether this node reaches Ceph.
func (s *Service) NodeGetStorageHealth(context.Context, *csi.NodeGetStorageHealthRequest) (*csi.NodeGetStorageHealthResponse, error) {
	response := &csi.NodeGetStorageHealthResponse{}
	if err := s.heart.Check(); err != nil {
		response.BackendHealth = []*csi.NodeGetStorageHealthResponse_StorageBackendHealth{{
			Status: csi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: string(volume.CephUnreachable), Message: err.Error(),
		}}
	}
	return response, nil
}
