package controller

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/backend"
	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// maxExtents keeps a message far below gRPC's limit.
const maxExtents = 4096

// GetMetadataAllocated streams the ranges of a snapshot that hold data. The rest reads as zeroes.
func (s *Service) GetMetadataAllocated(
	req *csi.GetMetadataAllocatedRequest, stream csi.SnapshotMetadata_GetMetadataAllocatedServer,
) error {
	if err := csiconv.Required("snapshot_id", req.GetSnapshotId()); err != nil {
		return err
	}
	send := func(size int64, blocks []*csi.BlockMetadata) error {
		return stream.Send(&csi.GetMetadataAllocatedResponse{
			BlockMetadataType: csi.BlockMetadataType_VARIABLE_LENGTH, VolumeCapacityBytes: size, BlockMetadata: blocks,
		})
	}
	return s.streamChanges(stream.Context(), req, "", req.GetSnapshotId(), send)
}

// GetMetadataDelta streams the ranges that were written or discarded between two snapshots of a volume.
func (s *Service) GetMetadataDelta(
	req *csi.GetMetadataDeltaRequest, stream csi.SnapshotMetadata_GetMetadataDeltaServer,
) error {
	base, target := req.GetBaseSnapshotId(), req.GetTargetSnapshotId()
	err := cmp.Or(csiconv.Required("base_snapshot_id", base), csiconv.Required("target_snapshot_id", target))
	if err != nil {
		return err
	}
	return s.streamChanges(stream.Context(), req, base, target, func(size int64, blocks []*csi.BlockMetadata) error {
		return stream.Send(&csi.GetMetadataDeltaResponse{
			BlockMetadataType: csi.BlockMetadataType_VARIABLE_LENGTH, VolumeCapacityBytes: size, BlockMetadata: blocks,
		})
	})
}

type metadataRequest interface {
	GetStartingOffset() int64
	GetMaxResults() int32
	GetSecrets() map[string]string
}

// streamChanges holds a session only while it reads a window, so a slow reader holds up nobody.
func (s *Service) streamChanges(
	ctx context.Context, req metadataRequest, base, target string, send func(int64, []*csi.BlockMetadata) error,
) error {
	if req.GetMaxResults() < 0 {
		return volume.ErrInvalid.Errorf("max_results is %d: allowed are 0, for the driver's choice, and above",
			req.GetMaxResults())
	}
	perMessage := min(cmp.Or(int(req.GetMaxResults()), maxExtents), maxExtents)
	sent := false
	for offset := req.GetStartingOffset(); ; {
		from := offset // the session may outlive this iteration
		find := func(session *ceph.Session) (rbdbackend.Changes, error) {
			return findChanges(session, base, target, from)
		}
		changes, err := ceph.Run(ctx, s.ceph, req.GetSecrets(), find)
		if err != nil {
			return err
		}
		for extents := range slices.Chunk(changes.Extents, perMessage) {
			blocks := make([]*csi.BlockMetadata, len(extents))
			for i, extent := range extents {
				blocks[i] = &csi.BlockMetadata{ByteOffset: extent.Offset, SizeBytes: extent.Length}
			}
			if err := send(changes.Size, blocks); err != nil {
				return err
			}
			sent = true
		}
		offset = changes.Next
		switch {
		case offset < changes.Size:
		case sent:
			return nil
		default:
			return send(changes.Size, nil) // the caller still needs the size
		}
	}
}

func findChanges(session *ceph.Session, baseHandle, targetHandle string, offset int64) (rbdbackend.Changes, error) {
	var base backend.Snapshot
	target, err := catalog.ReadSnapshot(session, targetHandle)
	if err == nil && baseHandle != "" {
		base, err = catalog.ReadSnapshot(session, baseHandle)
	}
	if err != nil {
		return rbdbackend.Changes{}, err
	}
	return rbdbackend.FindChanges(base, target, offset)
}
