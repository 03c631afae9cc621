package node

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// stageRequest is how a call wants the volume staged.
type stageRequest struct {
	csiconv.Capability
	path string
	// attributes are the PV's. They may override the class's node options.
	attributes map[string]string
	// replay asks for the writable mapping that replays a read-only volume's journal.
	replay bool
}

// stagingFields are the fields that the requests to stage and to publish share.
type stagingFields interface {
	GetStagingTargetPath() string
	GetVolumeCapability() *csi.VolumeCapability
	GetVolumeContext() map[string]string
}

func parseStageRequest(req stagingFields) (stageRequest, error) {
	path, pathErr := checkPath("staging_target_path", req.GetStagingTargetPath())
	capability, capabilityErr := parseCapability(req.GetVolumeCapability())
	_, optionsErr := volume.DefaultNodeOptions().With(req.GetVolumeContext())
	request := stageRequest{Capability: capability, path: path, attributes: req.GetVolumeContext()}
	return request, cmp.Or(capabilityErr, pathErr, optionsErr)
}

func parsePublishRequest(req *csi.NodePublishVolumeRequest) (stageRequest, target, error) {
	path, pathErr := checkPath("target_path", req.GetTargetPath())
	request, requestErr := parseStageRequest(req)
	if _, err := parseCapability(req.GetVolumeCapability()); err == nil && req.GetStagingTargetPath() == "" {
		requestErr = volume.ErrRefused.Errorf("staging_target_path is not set: call NodeStageVolume first")
	}
	wanted := target{Path: path, ReadOnly: req.GetReadonly() || request.Access.ReadOnly}
	if pod := request.attributes["csi.storage.k8s.io/pod.name"]; pod != "" {
		wanted.Pod = request.attributes["csi.storage.k8s.io/pod.namespace"] + "/" + pod
	}
	return request, wanted, cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), pathErr, requestErr)
}

// parseCapability gives ErrRefused for a capability that is well formed and unsupported, as CSI asks of a node.
func parseCapability(capability *csi.VolumeCapability) (csiconv.Capability, error) {
	parsed, err := csiconv.ParseCapability(capability)
	mode := capability.GetAccessMode().GetMode()
	if err == nil || capability.GetAccessType() == nil || mode == csi.VolumeCapability_AccessMode_UNKNOWN {
		return parsed, err
	}
	block, fsType := capability.GetBlock() != nil, capability.GetMount().GetFsType()
	if _, unsupported := volume.NewAccess(volume.Mode(mode.String()), block, fsType); unsupported != nil {
		return parsed, volume.ErrRefused.Errorf("%w", err)
	}
	return parsed, err
}

// checkPath refuses a path that is empty or relative, and returns it clean.
func checkPath(field, path string) (string, error) {
	if err := csiconv.Required(field, path); err != nil {
		return "", err
	}
	if clean := filepath.Clean(path); filepath.IsAbs(clean) && clean != "/" && !strings.ContainsRune(clean, 0) {
		return clean, nil
	}
	return "", volume.ErrInvalid.Errorf("%s is %.256q: allowed is an absolute path below /", field, path)
}

func requireIDAndPath(id, path string) error {
	return cmp.Or(csiconv.Required("volume_id", id), csiconv.Required("volume_path", path))
}
