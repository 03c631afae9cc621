package controller

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	cephfsbackend "github.com/palisade-csi/palisade/internal/backend/cephfs"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// ControllerGetVolumeHealth says what is wrong with a volume, as Ceph shows it.
func (s *Service) ControllerGetVolumeHealth(
	ctx context.Context, req *csi.ControllerGetVolumeHealthRequest,
) (*csi.ControllerGetVolumeHealthResponse, error) {
	if err := csiconv.Required("volume_id", req.GetVolumeId()); err != nil {
		return nil, err
	}
	work := func(session *ceph.Session) (*csi.ControllerGetVolumeHealthResponse, error) {
		v, _, readErr := catalog.Read(session, req.GetVolumeId())
		health, err := s.examine(v, readErr)
		return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: csiconv.Health(req.GetVolumeId(), health)}, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

// ControllerListVolumeHealth is ControllerGetVolumeHealth for a page of volumes.
func (s *Service) ControllerListVolumeHealth(
	ctx context.Context, req *csi.ControllerListVolumeHealthRequest,
) (*csi.ControllerListVolumeHealthResponse, error) {
	page, err := parsePage(req.GetMaxEntries(), req.GetStartingToken())
	if err != nil {
		return nil, err
	}
	work := func(session *ceph.Session) (*csi.ControllerListVolumeHealthResponse, error) {
		response := &csi.ControllerListVolumeHealthResponse{}
		next, err := catalog.EachVolume(session, page, func(entry catalog.Entry) error {
			if entry.Err != nil {
				response.Entries = append(response.Entries, csiconv.Health(entry.Handle, state.Unreadable(entry.Err)))
				return nil
			}
			health, err := s.examine(entry.Volume, nil)
			if err == nil {
				response.Entries = append(response.Entries, csiconv.Health(entry.Handle, health))
			}
			return err
		})
		response.NextToken = pageToken(next)
		return response, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

func (s *Service) examine(v *state.Volume, readErr error) (volume.Health, error) {
	switch {
	case errors.Is(readErr, record.ErrUnreadable):
		return state.Unreadable(readErr), nil
	case readErr != nil:
		return nil, readErr
	}
	health, err := s.fencer.Examine(v)
	if err == nil && v.ID.OnCephFS() {
		health.Merge(cephfsbackend.Examine(v))
	}
	return health, err
}
