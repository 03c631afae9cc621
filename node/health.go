package node

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

const adviseRestart = ": restart its pod"

// cephReasons are the conditions that only Ceph shows, and that matter to a node.
var cephReasons = []volume.Reason{volume.ForeignClient, volume.ImageMissing, volume.PoolFull, volume.MDSUnavailable}

var errStaleTarget = errors.New("its pod is on an earlier mapping, which has ended")

// NodeGetVolumeHealth says what is wrong with a volume on this node. It takes no lock.
func (s *Service) NodeGetVolumeHealth(
	ctx context.Context, req *csi.NodeGetVolumeHealthRequest,
) (*csi.NodeGetVolumeHealthResponse, error) {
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
	o := s.newOperation(ctx, handle, nil)
	o.attached = a
	health, err := o.examine(filepath.Clean(req.GetVolumePublishPath()))
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: csiconv.Health(handle, health)}, err
}

func (o *operation) examine(targetPath string) (health volume.Health, _ error) {
	a := o.attached
	if a != nil && a.Phase != phaseStaged {
		o.attached = nil
	}
	found, err := o.inspect(o.ctx)
	switch {
	case found.broken != nil:
		health = brokenHealth(found.broken)
	case a != nil && a.Phase == phaseStaged && a.isStaleAt(targetPath):
		health = brokenHealth(errStaleTarget)
	case a != nil:
		mounts, _ := filesystem.ReadMounts()
		health = o.localHealth(a, mounts)
	}
	if o.attached != nil && found.broken == nil {
		health.Merge(o.keys.health(o.ctx, a, heartbeat.Interval))
	}
	var inCephOnly volume.Health
	if err == nil {
		inCephOnly, err = inCeph(o.ctx, o.ceph, o.examineInCeph)
	}
	for _, condition := range inCephOnly {
		if slices.Contains(cephReasons, condition.Reason) {
			health = append(health, condition)
		}
	}
	switch {
	case errors.Is(err, volume.ErrUnavailable) && o.attached != nil:
		health.Merge(state.Unreadable(err))
	case len(health) == 0:
		return nil, err
	}
	return health, nil
}

// examineInCeph asks only the monitors about a CephFS volume: a node's key need not be able to command the MDS.
func (o *operation) examineInCeph(v *state.Volume) (health volume.Health, _ error) {
	if !v.ID.OnCephFS() {
		return o.fencer.Examine(v)
	}
	if _, err := v.Load(); err != nil {
		return nil, err
	}
	if err := v.CheckSpace(); errors.Is(err, volume.ErrExhausted) {
		health.Add(volume.Degraded, volume.PoolFull, err.Error())
	} else if err != nil {
		return nil, err
	}
	err := v.CheckServing()
	if errors.Is(err, volume.ErrUnavailable) {
		health.Add(volume.Inaccessible, volume.MDSUnavailable, err.Error())
		return health, nil
	}
	return health, err
}

func brokenHealth(cause error) volume.Health {
	reason := volume.MappingGone
	if errors.Is(cause, datapath.ErrFenced) {
		reason = volume.MappingFenced
	}
	return volume.Health{{Severity: volume.Inaccessible, Reason: reason, Message: cause.Error() + adviseRestart}}
}

// localHealth is what the node sees of a volume without asking Ceph.
func (s *Service) localHealth(a *attachment, mounts filesystem.Mounts) (health volume.Health) {
	switch {
	case a.Fenced:
		return brokenHealth(errRevoked)
	case a.Phase == phaseLost:
		return brokenHealth(errors.New("its mapping has ended"))
	case a.Phase != phaseStaged:
		return s.stalls.health(a.Mapping, time.Now())
	}
	o := s.newOperation(context.Background(), a.Handle, nil)
	o.mounts = mounts
	return o.stackOf(a).Health()
}

// NodeGetStorageHealth says whether this node reaches Ceph.
func (s *Service) NodeGetStorageHealth(
	context.Context, *csi.NodeGetStorageHealthRequest,
) (*csi.NodeGetStorageHealthResponse, error) {
	response := &csi.NodeGetStorageHealthResponse{}
	if err := s.heartbeat.Check(); err != nil {
		reason := volume.CephUnreachable
		if errors.Is(err, ceph.ErrHostBlocklisted) {
			reason = volume.HostBlocklisted
		}
		response.BackendHealth = []*csi.NodeGetStorageHealthResponse_StorageBackendHealth{{
			Status: csi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: string(reason), Message: err.Error(),
		}}
	}
	return response, nil
}
