package controller

import (
	"cmp"
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/provision"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// CreateSnapshot takes an RBD snapshot, which is ready at once. Of a volume in use it is crash-consistent.
func (s *Service) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	class, classErr := volume.ParseSnapshotClass(req.GetParameters())
	if err := cmp.Or(volume.CheckName(req.GetName()), csiconv.Required("source_volume_id", req.GetSourceVolumeId()), classErr); err != nil {
		return nil, err
	}
	s.warn(Warning{Name: req.GetName(), Parameters: req.GetParameters()}, "VolumeSnapshotClass", class.Warnings)
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.CreateSnapshotResponse, error) {
		snapshot, err := s.provisioner.CreateSnapshot(session, req.GetSourceVolumeId(), req.GetName(), class)
		return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, err
	})
}

// DeleteSnapshot deletes a snapshot. Volumes that were restored from it keep their data.
func (s *Service) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	if err := csiconv.Required("snapshot_id", req.GetSnapshotId()); err != nil {
		return nil, err
	}
	return &csi.DeleteSnapshotResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) error {
		return s.provisioner.DeleteSnapshot(session, req.GetSnapshotId())
	})
}

// GetSnapshot describes one snapshot.
func (s *Service) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	if err := csiconv.Required("snapshot_id", req.GetSnapshotId()); err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.GetSnapshotResponse, error) {
		snapshot, err := provision.GetSnapshot(session, req.GetSnapshotId())
		return &csi.GetSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, err
	})
}

// ListSnapshots lists snapshots by page: all of them, those of one volume, or the one of an id.
func (s *Service) ListSnapshots(ctx context.Context, req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	page, err := parsePage(req.GetMaxEntries(), req.GetStartingToken())
	if err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) (*csi.ListSnapshotsResponse, error) {
		snapshots, next, err := findSnapshots(session, req, page)
		response := &csi.ListSnapshotsResponse{NextToken: pageToken(next)}
		for _, snapshot := range snapshots {
			response.Entries = append(response.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(snapshot)})
		}
		return response, err
	})
}

func findSnapshots(session *ceph.Session, req *csi.ListSnapshotsRequest, page provision.Page) ([]provision.Snapshot, string, error) {
	if req.GetSnapshotId() == "" {
		return provision.Snapshots(session, req.GetSourceVolumeId(), page)
	}
	snapshot, err := provision.GetSnapshot(session, req.GetSnapshotId())
	_, source := snapshot.Handles()
	if errors.Is(err, volume.ErrNotFound) || err == nil && req.GetSourceVolumeId() != "" && req.GetSourceVolumeId() != source {
		return nil, "", nil
	}
	return []provision.Snapshot{snapshot}, "", err
}

func describeSnapshot(snapshot provision.Snapshot) *csi.Snapshot {
	id, source := snapshot.Handles()
	return &csi.Snapshot{
		SnapshotId: id, SourceVolumeId: source, GroupSnapshotId: snapshot.Group,
		SizeBytes: snapshot.Size, CreationTime: timestamppb.New(snapshot.Created), ReadyToUse: true,
	}
}
