package controller

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// CreateSnapshot takes a snapshot, which is ready at once. That of an image in use is crash-consistent.
func (s *Service) CreateSnapshot(
	ctx context.Context, req *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	class, classErr := volume.ParseSnapshotClass(req.GetParameters())
	sourceErr := csiconv.Required("source_volume_id", req.GetSourceVolumeId())
	if err := cmp.Or(volume.CheckName(req.GetName()), sourceErr, classErr); err != nil {
		return nil, err
	}
	s.warn(Warning{Name: req.GetName(), Parameters: req.GetParameters()}, "VolumeSnapshotClass", class.Warnings)
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.CreateSnapshotResponse, error) {
		v, err := catalog.Enrol(session, req.GetSourceVolumeId())
		if err != nil {
			return nil, err
		}
		snapshot, err := s.backends.Of(v).CreateSnapshot(v, req.GetName(), class)
		if err != nil {
			return nil, err
		}
		return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, nil
	})
}

// DeleteSnapshot deletes a snapshot. Volumes that were restored from it keep their data.
func (s *Service) DeleteSnapshot(
	ctx context.Context, req *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	if err := csiconv.Required("snapshot_id", req.GetSnapshotId()); err != nil {
		return nil, err
	}
	return &csi.DeleteSnapshotResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) error {
		return catalog.DeleteSnapshot(session, req.GetSnapshotId(), s.deleter())
	})
}

// GetSnapshot describes one snapshot.
func (s *Service) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	if err := csiconv.Required("snapshot_id", req.GetSnapshotId()); err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.GetSnapshotResponse, error) {
		snapshot, err := catalog.ReadSnapshot(session, req.GetSnapshotId())
		if err != nil {
			return nil, err
		}
		return &csi.GetSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, nil
	})
}

// ListSnapshots lists snapshots by page: all of them, those of one volume, or the one of an id.
func (s *Service) ListSnapshots(
	ctx context.Context, req *csi.ListSnapshotsRequest,
) (*csi.ListSnapshotsResponse, error) {
	page, err := parsePage(req.GetMaxEntries(), req.GetStartingToken())
	if err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.ListSnapshotsResponse, error) {
		snapshots, next, err := findSnapshots(session, req, page)
		response := &csi.ListSnapshotsResponse{NextToken: pageToken(next)}
		for _, snapshot := range snapshots {
			entry := &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(snapshot)}
			response.Entries = append(response.Entries, entry)
		}
		return response, err
	})
}

func findSnapshots(
	session *ceph.Session, req *csi.ListSnapshotsRequest, page catalog.Page,
) ([]backend.Snapshot, string, error) {
	if req.GetSnapshotId() == "" {
		return catalog.Snapshots(session, req.GetSourceVolumeId(), page)
	}
	snapshot, err := catalog.ReadSnapshot(session, req.GetSnapshotId())
	if err != nil {
		return nil, "", volume.IgnoreNotFound(err)
	}
	if source := req.GetSourceVolumeId(); source != "" && source != snapshot.SourceHandle() {
		return nil, "", nil
	}
	return []backend.Snapshot{snapshot}, "", nil
}

func describeSnapshot(snapshot backend.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: snapshot.Handle(), SourceVolumeId: snapshot.SourceHandle(), GroupSnapshotId: snapshot.Group,
		SizeBytes: snapshot.Size, CreationTime: timestamppb.New(snapshot.Created), ReadyToUse: true,
	}
}
