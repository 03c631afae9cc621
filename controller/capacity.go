package controller

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// GetCapacity returns the free space, within its quota, of the class's pool for that topology.
func (s *Service) GetCapacity(ctx context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	parameters := map[string]string{}
	if !volume.NamesFilesystem(req.GetParameters()) && volume.Clean(req.GetParameters()["poolPrefix"]) == "" {
		parameters["pool"] = s.ceph.StatePool // for a request that names none
	}
	maps.Copy(parameters, req.GetParameters())
	class, err := volume.ParseClass(parameters)
	if err != nil {
		return nil, err
	}
	class, supported := s.classForCapacity(class, req.GetVolumeCapabilities())
	placements, err := s.placements(class, req.GetAccessibleTopology())
	if errors.Is(err, volume.ErrExhausted) || !supported {
		return &csi.GetCapacityResponse{}, nil
	}
	return ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (*csi.GetCapacityResponse, error) {
		// Pools may share their disks, so the roomiest counts, not the sum.
		response := &csi.GetCapacityResponse{MinimumVolumeSize: wrapperspb.Int64(volume.MinSize)}
		for _, placement := range placements {
			available, err := s.backends.For(class.Backing).Capacity(session, class, placement)
			if err != nil && !errors.Is(err, volume.ErrExhausted) {
				return nil, err
			}
			response.AvailableCapacity = max(response.AvailableCapacity, available)
		}
		return response, nil
	})
}

func (s *Service) placements(class volume.Class, topology *csi.Topology) ([]volume.Placement, error) {
	switch {
	case len(topology.GetSegments()) > 0:
		placement, err := class.Place([]volume.Segment{volume.SegmentOf(s.driverName, topology.GetSegments())})
		return []volume.Placement{placement}, err
	case len(class.ConstrainedPools) > 0 || class.PoolPrefix != "":
		return class.ConstrainedPools, nil
	}
	return []volume.Placement{{Pool: class.Pool, DataPool: class.DataPool}}, nil
}

// classForCapacity is classFor. It ignores capabilities with no access mode, which is what external-provisioner sends.
func (s *Service) classForCapacity(
	class volume.Class, capabilities []*csi.VolumeCapability,
) (_ volume.Class, supported bool) {
	capabilities = slices.DeleteFunc(slices.Clone(capabilities), func(c *csi.VolumeCapability) bool {
		return c.GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_UNKNOWN
	})
	if len(capabilities) == 0 {
		return class, true
	}
	asked, err := parseCapabilities(capabilities)
	if err == nil {
		class, err = s.classFor(class, asked, volume.Source{})
	}
	return class, err == nil
}
