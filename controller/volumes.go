package controller

import (
	"cmp"
	"context"
	"path"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/internal/volume/csiconv"
)

// CreateVolume makes a volume: empty, from a snapshot, or as a clone.
func (s *Service) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	order, err := s.parseOrder(req)
	if err != nil {
		return nil, err
	}
	secrets := req.GetSecrets()
	if order.Class.Backing == volume.SharedFilesystem {
		secrets = nil // they are for RBD, and would not open a source on CephFS either
	}
	return ceph.Run(ctx, s.ceph, secrets, func(session *ceph.Session) (*csi.CreateVolumeResponse, error) {
		id, spec, err := s.backends.For(order.Class.Backing).Create(session, order)
		if err == nil {
			go s.warnIfTooLarge(Warning{Name: order.Name, Parameters: req.GetParameters()}, id.Cluster, spec)
		}
		return &csi.CreateVolumeResponse{Volume: s.describe(id.String(), spec)}, err
	})
}

func (s *Service) parseOrder(req *csi.CreateVolumeRequest) (backend.Order, error) {
	order := backend.Order{
		Name: req.GetName(), Sizes: csiconv.SizeRange(req.GetCapacityRange()), Mutable: req.GetMutableParameters(),
		Sources: catalog.Sources{},
	}
	capabilities, accessErr := parseCapabilities(req.GetVolumeCapabilities())
	var classErr, sourceErr error
	order.Class, classErr = volume.ParseClass(req.GetParameters())
	order.Source, sourceErr = parseSource(req.GetVolumeContentSource())
	mutableWarnings, mutableErr := volume.CheckAttributesClass(order.Mutable)
	err := cmp.Or(volume.CheckName(order.Name), accessErr, classErr, sourceErr, order.Sizes.Check(), mutableErr)
	if err != nil {
		return order, err
	}
	if order.Class, err = s.classFor(order.Class, capabilities, order.Source); err != nil {
		return order, err
	}
	if order.Class.Encryption.KMS, err = s.kmsFile.Resolve(order.Class.Encryption.KMS); err != nil {
		return order, volume.ErrInvalid.Errorf("encryptionKMSID: %w", err)
	}
	order.ReadOnly = true
	for _, capability := range capabilities {
		access := capability.Access
		order.Shared = order.Shared || access.Mode == volume.MultiNodeWriter
		order.ReadOnly = order.ReadOnly && access.ReadOnly
		if access.Filesystem == volume.XFS && order.Class.Backing == volume.RBD {
			order.MinSize = volume.MinXFSSize
		}
	}
	for _, option := range []string{"exclusive", "lock_on_read"} {
		if _, set := order.Class.Node.MapOption(option); set && order.Shared {
			return order, volume.ErrInvalid.Errorf("mapOptions: %s is not allowed for a ReadWriteMany volume, "+
				"which has no lock", option)
		}
	}
	wanted := req.GetAccessibilityRequirements()
	for _, topology := range slices.Concat(wanted.GetPreferred(), wanted.GetRequisite()) {
		order.Topologies = append(order.Topologies, volume.SegmentOf(s.driverName, topology.GetSegments()))
	}
	about := Warning{Name: order.Name, Parameters: req.GetParameters()}
	s.warn(about, "StorageClass", order.Class.Warnings)
	s.warn(about, "VolumeAttributesClass", mutableWarnings)
	return order, nil
}

// classFor returns the class that serves those capabilities, or refuses them.
// That is the shared filesystem for a claim of a block class which only CephFS can serve.
func (s *Service) classFor(
	class volume.Class, capabilities []csiconv.Capability, source volume.Source,
) (_ volume.Class, err error) {
	needsCephFS := func(c csiconv.Capability) bool {
		readsSharedFiles := c.Access.Mode == volume.MultiNodeReader && !c.Access.Block && source.OnCephFS()
		return c.Access.SharesFiles() || readsSharedFiles
	}
	if class.Backing == volume.RBD && s.sharedFilesystem != "" && slices.ContainsFunc(capabilities, needsCephFS) {
		class, err = class.OnSharedFilesystem(s.sharedFilesystem)
	}
	for _, capability := range capabilities {
		err = cmp.Or(err, class.Allows(capability.Access))
		if err == nil && class.Backing != volume.RBD {
			_, err = volume.SortClientOptions(capability.MountFlags, class.Node)
		}
	}
	return class, err
}

func parseCapabilities(capabilities []*csi.VolumeCapability) (parsed []csiconv.Capability, _ error) {
	if len(capabilities) == 0 {
		return nil, volume.Missing("volume_capabilities")
	}
	for _, capability := range capabilities {
		each, err := csiconv.ParseCapability(capability)
		if err != nil {
			return nil, err
		}
		parsed = append(parsed, each)
	}
	return parsed, nil
}

func parseSource(content *csi.VolumeContentSource) (volume.Source, error) {
	source := volume.Source{Snapshot: content.GetSnapshot().GetSnapshotId(), Volume: content.GetVolume().GetVolumeId()}
	if content != nil && source == (volume.Source{}) {
		return source, volume.ErrInvalid.Errorf("volume_content_source needs a snapshot_id or a volume_id")
	}
	return source, nil
}

func (s *Service) describe(handle string, spec volume.Spec) *csi.Volume {
	described := &csi.Volume{
		VolumeId: handle, CapacityBytes: spec.Size,
		VolumeContext:      map[string]string{"pool": spec.Pool, "imageName": spec.Image},
		AccessibleTopology: []*csi.Topology{{Segments: spec.Topology.Labels(s.driverName)}},
	}
	if spec.Encrypted() {
		described.VolumeContext["encrypted"] = "true"
	}
	if spec.OnCephFS() {
		described.VolumeContext = map[string]string{
			"fsName": spec.Pool, "subvolumeName": spec.Image,
			"subvolumePath": path.Join(spec.Subvolume.Path, spec.Subvolume.SnapshotPath),
		}
	}
	switch {
	case spec.Source.Snapshot != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: spec.Source.Snapshot},
		}}
	case spec.Source.Volume != "":
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: spec.Source.Volume},
		}}
	}
	return described
}

// DeleteVolume moves a volume that nobody uses to the trash.
func (s *Service) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if err := csiconv.Required("volume_id", req.GetVolumeId()); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), func(session *ceph.Session) error {
		return catalog.DeleteVolume(session, req.GetVolumeId(), s.deleter())
	})
}

// ValidateVolumeCapabilities says whether a volume can be used in those ways.
func (s *Service) ValidateVolumeCapabilities(
	ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if err := csiconv.Required("volume_id", req.GetVolumeId()); err != nil {
		return nil, err
	}
	if len(req.GetVolumeCapabilities()) == 0 {
		return nil, volume.Missing("volume_capabilities")
	}
	work := func(session *ceph.Session) (*csi.ValidateVolumeCapabilitiesResponse, error) {
		_, rec, err := catalog.Read(session, req.GetVolumeId())
		if err != nil {
			return nil, err
		}
		if objection := checkSupported(req, rec.Spec); objection != nil {
			return &csi.ValidateVolumeCapabilitiesResponse{Message: objection.Error()}, nil
		}
		return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
			VolumeContext:      req.GetVolumeContext(),
			VolumeCapabilities: req.GetVolumeCapabilities(),
			Parameters:         req.GetParameters(),
			MutableParameters:  req.GetMutableParameters(),
		}}, nil
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

func checkSupported(req *csi.ValidateVolumeCapabilitiesRequest, spec volume.Spec) error {
	capabilities, err := parseCapabilities(req.GetVolumeCapabilities())
	for _, capability := range capabilities {
		err = cmp.Or(err, spec.Allows(capability.Access))
	}
	if len(req.GetParameters()) > 0 {
		_, classErr := volume.ParseClass(req.GetParameters())
		err = cmp.Or(err, classErr)
	}
	_, mutableErr := volume.CheckAttributesClass(req.GetMutableParameters())
	return cmp.Or(err, mutableErr)
}

// ControllerExpandVolume grows a volume's image or quota, in use or not.
func (s *Service) ControllerExpandVolume(
	ctx context.Context, req *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	sizes := csiconv.SizeRange(req.GetCapacityRange())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), sizes.Check()); err != nil {
		return nil, err
	}
	if sizes == (volume.SizeRange{}) {
		return nil, volume.Missing("capacity_range")
	}
	work := func(session *ceph.Session) (*csi.ControllerExpandVolumeResponse, error) {
		v, err := catalog.Enrol(session, req.GetVolumeId())
		if err != nil {
			return nil, err
		}
		size, err := s.backends.Of(v).Expand(v, sizes)
		if err == nil {
			go s.warnIfGrownTooLarge(req.GetVolumeId())
		}
		// A block volume needs the node too: a loop device does not notice by itself.
		return &csi.ControllerExpandVolumeResponse{CapacityBytes: size, NodeExpansionRequired: !v.ID.OnCephFS()}, err
	}
	return ceph.Run(ctx, s.ceph, req.GetSecrets(), work)
}

// ControllerModifyVolume applies a VolumeAttributesClass to a volume, in use or not.
func (s *Service) ControllerModifyVolume(
	ctx context.Context, req *csi.ControllerModifyVolumeRequest,
) (*csi.ControllerModifyVolumeResponse, error) {
	warnings, classErr := volume.CheckAttributesClass(req.GetMutableParameters())
	if err := cmp.Or(csiconv.Required("volume_id", req.GetVolumeId()), classErr); err != nil {
		return nil, err
	}
	s.warn(Warning{Handle: req.GetVolumeId()}, "VolumeAttributesClass", warnings)
	work := func(session *ceph.Session) error {
		v, err := catalog.Enrol(session, req.GetVolumeId())
		if err != nil {
			return err
		}
		return s.backends.Of(v).Modify(v, req.GetMutableParameters())
	}
	return &csi.ControllerModifyVolumeResponse{}, ceph.Do(ctx, s.ceph, req.GetSecrets(), work)
}
