package controller

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// GroupControllerGetCapabilities lists what the controller does with groups.
func (s *Service) GroupControllerGetCapabilities(
	context.Context, *csi.GroupControllerGetCapabilitiesRequest,
) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	return &csi.GroupControllerGetCapabilitiesResponse{Capabilities: []*csi.GroupControllerServiceCapability{{
		Type: &csi.GroupControllerServiceCapability_Rpc{Rpc: &csi.GroupControllerServiceCapability_RPC{
			Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT,
		}},
	}}}, nil
}

// CreateVolumeGroupSnapshot snapshots volumes, in use or not, as a power cut would have left them all.
func (s *Service) CreateVolumeGroupSnapshot(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	class, classErr := volume.ParseGroupClass(req.GetParameters())
	if err := cmp.Or(volume.CheckName(req.GetName()), classErr); err != nil {
		return nil, err
	}
	if count := len(req.GetSourceVolumeIds()); count == 0 || count > volume.MaxGroupSize {
		return nil, volume.ErrInvalid.Errorf("source_volume_ids has %d volumes: allowed are 1 to %d",
			count, volume.MaxGroupSize)
	}
	s.warn(Warning{Name: req.GetName(), Parameters: req.GetParameters()}, "VolumeGroupSnapshotClass", class.Warnings)
	work := func(session *ceph.Session) (*csi.CreateVolumeGroupSnapshotResponse, error) {
		var volumes []*state.Volume
		for _, handle := range req.GetSourceVolumeIds() {
			v, err := catalog.Enrol(session, handle)
			if err != nil {
				return nil, err
			}
			if v.ID.OnCephFS() {
				return nil, volume.ErrInvalid.Errorf("volume %s is on CephFS, whose writers cannot all be stopped at "+
					"one moment: leave it out of the group, and snapshot it alone", handle)
			}
			volumes = append(volumes, v)
		}
		group, err := s.groups.Create(session, req.GetName(), volumes, class)
		return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: describeGroup(group)}, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

// DeleteVolumeGroupSnapshot deletes a group snapshot and its members.
func (s *Service) DeleteVolumeGroupSnapshot(
	ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	if err := csiconv.Required("group_snapshot_id", req.GetGroupSnapshotId()); err != nil {
		return nil, err
	}
	work := func(session *ceph.Session) error {
		return s.groups.Delete(session, req.GetGroupSnapshotId(), req.GetSnapshotIds())
	}
	return &csi.DeleteVolumeGroupSnapshotResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), work)
}

// GetVolumeGroupSnapshot describes a group snapshot.
func (s *Service) GetVolumeGroupSnapshot(
	ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	if err := csiconv.Required("group_snapshot_id", req.GetGroupSnapshotId()); err != nil {
		return nil, err
	}
	work := func(session *ceph.Session) (*csi.GetVolumeGroupSnapshotResponse, error) {
		group, err := s.groups.Get(session, req.GetGroupSnapshotId())
		if err != nil {
			return nil, err
		}
		response := &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: describeGroup(group)}
		return response, group.CheckMembers(req.GetSnapshotIds())
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

func describeGroup(group rbdbackend.Group) *csi.VolumeGroupSnapshot {
	described := &csi.VolumeGroupSnapshot{
		GroupSnapshotId: group.ID.String(), CreationTime: timestamppb.New(group.Created), ReadyToUse: true,
	}
	for _, snapshot := range group.Snapshots {
		described.Snapshots = append(described.Snapshots, describeSnapshot(snapshot))
	}
	return described
}
