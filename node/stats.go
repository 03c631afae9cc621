package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/palisade-csi/palisade/internal/volume"
)

// NodeGetVolumeStats returns a filesystem's usage, or a block volume's size. It takes no lock.
func (s *Service) NodeGetVolumeStats(
	_ context.Context, req *csi.NodeGetVolumeStatsRequest,
) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := requireIDAndPath(req.GetVolumeId(), req.GetVolumePath()); err != nil {
		return nil, err
	}
	a, err := s.state.load(req.GetVolumeId())
	if err := cmp.Or(err, s.checkAt(a, req.GetVolumeId(), req.GetVolumePath())); err != nil {
		return nil, err
	}
	if a.Access.Block {
		size, err := a.Device.Size()
		usage := &csi.VolumeUsage{Unit: csi.VolumeUsage_BYTES, Total: size}
		return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{usage}}, err
	}
	if a.CephFS != nil {
		// A client that is cut off never answers, and each call that waited for it would keep a thread.
		unlock, idle := s.measuring.TryLock(req.GetVolumePath())
		if !idle {
			return nil, volume.ErrUnavailable.Errorf("the CephFS mount of volume %s has not answered the last call",
				a.name())
		}
		defer unlock()
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(req.GetVolumePath(), &stat); errors.Is(err, unix.ENOENT) {
		return nil, s.checkAt(nil, a.Handle, req.GetVolumePath())
	} else if err != nil {
		return nil, fmt.Errorf("statfs %s: %w", req.GetVolumePath(), err)
	}
	bytes := func(blocks uint64) int64 { return int64(blocks) * stat.Bsize }
	usage := []*csi.VolumeUsage{{
		Unit:  csi.VolumeUsage_BYTES,
		Total: bytes(stat.Blocks), Available: bytes(stat.Bavail), Used: bytes(stat.Blocks - stat.Bfree),
	}}
	if a.CephFS == nil { // CephFS has no limit on inodes
		usage = append(usage, &csi.VolumeUsage{
			Unit:  csi.VolumeUsage_INODES,
			Total: int64(stat.Files), Available: int64(stat.Ffree), Used: int64(stat.Files - stat.Ffree),
		})
	}
	return &csi.NodeGetVolumeStatsResponse{Usage: usage}, nil
}
