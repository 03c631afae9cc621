package controller

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// ControllerPublishVolume grants a volume to a node, or refuses and names its holder.
func (s *Service) ControllerPublishVolume(
	ctx context.Context, req *csi.ControllerPublishVolumeRequest,
) (*csi.ControllerPublishVolumeResponse, error) {
	capability, capabilityErr := csiconv.ParseCapability(req.GetVolumeCapability())
	volumeErr := csiconv.Required("volume_id", req.GetVolumeId())
	nodeErr := csiconv.Required("node_id", req.GetNodeId())
	if err := cmp.Or(volumeErr, nodeErr, capabilityErr); err != nil {
		return nil, err
	}
	request := record.Request{Node: req.GetNodeId(), Handle: req.GetVolumeId(), Access: capability.Access}
	request.Access.ReadOnly = request.Access.ReadOnly || req.GetReadonly()
	s.warn(Warning{Handle: request.Handle}, "PV's volumeAttributes", volume.AttributeWarnings(req.GetVolumeContext()))

	work := func(session *ceph.Session) (*csi.ControllerPublishVolumeResponse, error) {
		v, granted, err := catalog.OpenToPublish(session, request, req.GetVolumeContext())
		if err != nil {
			return nil, err
		}
		request := request
		if v.ID.OnCephFS() {
			request.Access.Filesystem = "" // the sidecars send ext4 by default
		}
		holder, err := s.fencer.Publish(v, request, func(rec *record.Record) error {
			if err := admit(session, rec, request); err != nil {
				return err
			}
			return s.backends.Of(v).CheckGrant(v, rec, request.Access)
		})
		if err != nil {
			return nil, err
		}
		failpoint.Reach("publish.granted")
		key := state.HoldingKey(request.Node, request.Handle)
		if err := state.Holdings.Put(session, key, state.Listed{}); err != nil {
			return nil, err
		}
		if err := granted(); err != nil {
			return nil, err
		}
		err = s.backends.Of(v).PrepareGrant(v, holder)
		publishContext := map[string]string{"epoch": strconv.FormatUint(holder.Epoch, 10)}
		return &csi.ControllerPublishVolumeResponse{PublishContext: publishContext}, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

// admit refuses a node that is unknown, outside the volume's topology, or full.
func admit(session *ceph.Session, rec *record.Record, request record.Request) error {
	row, err := state.Nodes.Get(session, request.Node)
	switch node := row.Value; {
	case err != nil:
		return err
	case !row.Exists():
		return volume.ErrNotFound.Errorf("node %.256q is unknown: its node plugin has never reached Ceph", request.Node)
	case !rec.Spec.Topology.Covers(node.Topology):
		return volume.ErrRefused.Errorf("volume %s is pinned to %s, and node %q is in %s: "+
			"run its pod on a node that matches", rec.Spec, rec.Spec.Topology, request.Node, node.Topology)
	case node.MaxVolumes > 0:
		return checkRoom(session, request.Node, node.MaxVolumes)
	}
	return nil
}

// checkRoom refuses a node that is at its volume limit. The table may have stale rows, so it checks each volume's
// record before it refuses.
func checkRoom(session *ceph.Session, node string, limit int) error {
	prefix := state.HoldingKey(node, "")
	rows, err := state.Holdings.List(session, prefix, "", 0)
	if err != nil || len(rows) < limit {
		return err
	}
	held := 0
	for _, row := range rows {
		holds, err := checkHolding(session, node, strings.TrimPrefix(row.Key, prefix))
		if err != nil {
			return err
		}
		if holds {
			held++
		}
	}
	if held >= limit {
		return volume.ErrExhausted.Errorf("node %q has %d volumes, and its --max-volumes is %d", node, held, limit)
	}
	return nil
}

// checkHolding reports whether the node holds the volume, and removes its row from Holdings if not.
// A volume whose record cannot be read counts as held.
func checkHolding(session *ceph.Session, node, handle string) (holds bool, _ error) {
	_, rec, err := catalog.Read(session, handle)
	gone := errors.Is(err, volume.ErrNotFound)
	mayHold := err != nil || rec.Holder(node, handle) != nil
	if !gone && mayHold {
		return true, nil
	}
	return false, state.Holdings.Remove(session, state.HoldingKey(node, handle))
}

// unlistLeftover removes the row in Holdings that a controller left by dying just after it changed the record.
// It only logs a failure, which is no reason to fail a detach.
func unlistLeftover(session *ceph.Session, node, handle string) {
	row, err := state.Holdings.Get(session, state.HoldingKey(node, handle))
	if err == nil && row.Exists() {
		_, err = checkHolding(session, node, handle)
	}
	if err != nil {
		slog.Warn("could not unlist a holding", "node", node, "volume", handle, "error", err)
	}
}

// ControllerUnpublishVolume takes a volume from a node, and fences the node's client unless it closed cleanly.
// The volume's record alone decides: the node need not be alive, or even known.
func (s *Service) ControllerUnpublishVolume(
	ctx context.Context, req *csi.ControllerUnpublishVolumeRequest,
) (*csi.ControllerUnpublishVolumeResponse, error) {
	if err := csiconv.Required("volume_id", req.GetVolumeId()); err != nil {
		return nil, err
	}
	work := func(session *ceph.Session) error {
		v, err := catalog.Locate(session, req.GetVolumeId())
		if err == nil {
			err = s.fencer.Unpublish(v, req.GetNodeId(), req.GetVolumeId())
		} else if errors.Is(err, volume.ErrNotFound) {
			err = nil
		}
		if err == nil {
			unlistLeftover(session, req.GetNodeId(), req.GetVolumeId())
		}
		return err
	}
	return &csi.ControllerUnpublishVolumeResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), work)
}
