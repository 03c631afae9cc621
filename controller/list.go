package controller

import (
	"context"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// A page token is this prefix and the last id listed, so it stays valid when volumes come and go between pages.
const pageTokenPrefix = "after/"

func pageToken(last string) string {
	if last == "" {
		return ""
	}
	return pageTokenPrefix + last
}

func parsePage(maxEntries int32, token string) (catalog.Page, error) {
	after, ours := strings.CutPrefix(token, pageTokenPrefix)
	switch {
	case maxEntries < 0:
		return catalog.Page{}, volume.ErrInvalid.Errorf("max_entries is %d: allowed are 0, for all, and above",
			maxEntries)
	case token != "" && (!ours || len(after) > volume.MaxIDLength):
		return catalog.Page{}, volume.ErrBusy.Errorf("starting_token %.64q is not one that this driver gave out: "+
			"list from the start", token)
	}
	return catalog.Page{After: after, Size: int(maxEntries)}, nil
}

// ListVolumes lists volumes by page, each with the nodes that it is published to.
func (s *Service) ListVolumes(ctx context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	page, err := parsePage(req.GetMaxEntries(), req.GetStartingToken())
	if err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (*csi.ListVolumesResponse, error) {
		response := &csi.ListVolumesResponse{}
		next, err := catalog.EachVolume(session, page, func(entry catalog.Entry) error {
			listed := &csi.ListVolumesResponse_Entry{
				Volume: &csi.Volume{VolumeId: entry.Handle},
				// Without its nodes, the attacher would publish an unreadable volume again after every listing.
				Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: entry.Nodes},
			}
			if entry.Record != nil {
				listed.Volume = s.describe(entry.Handle, entry.Record.Spec)
				listed.Status.PublishedNodeIds = publishedNodes(entry.Record, entry.Handle)
			}
			response.Entries = append(response.Entries, listed)
			return nil
		})
		response.NextToken = pageToken(next)
		return response, err
	})
}

// publishedNodes includes released holders, or the attacher would publish the volume to their nodes again.
func publishedNodes(rec *record.Record, handle string) []string {
	var nodes []string
	for _, holder := range rec.Holders {
		if holder.Handle == handle {
			nodes = append(nodes, holder.Node)
		}
	}
	return nodes
}

// ControllerGetVolume describes one volume.
func (s *Service) ControllerGetVolume(
	ctx context.Context, req *csi.ControllerGetVolumeRequest,
) (*csi.ControllerGetVolumeResponse, error) {
	if err := csiconv.Required("volume_id", req.GetVolumeId()); err != nil {
		return nil, err
	}
	return ceph.Run(ctx, s.ceph, nil, func(session *ceph.Session) (*csi.ControllerGetVolumeResponse, error) {
		_, rec, err := catalog.Read(session, req.GetVolumeId())
		if err != nil {
			return nil, err
		}
		nodes := publishedNodes(rec, req.GetVolumeId())
		return &csi.ControllerGetVolumeResponse{
			Volume: s.describe(req.GetVolumeId(), rec.Spec),
			Status: &csi.ControllerGetVolumeResponse_VolumeStatus{PublishedNodeIds: nodes},
		}, nil
	})
}
