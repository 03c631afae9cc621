package controller

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	driverName = "palisade.rbd.csi"
	someID     = "v1:lab:1::10a3c5e8f2d1"
	oneWriter  = csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	manyWrite  = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
)

func capability(mode csi.VolumeCapability_AccessMode_Mode, filesystem string) []*csi.VolumeCapability {
	made := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
	}
	if filesystem != "" {
		made.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: filesystem}}
	}
	return []*csi.VolumeCapability{made}
}

func errorOf[Request, Response any](handler func(context.Context, *Request) (*Response, error), req *Request) error {
	_, err := handler(context.Background(), req)
	return err
}

func createRequest(change func(*csi.CreateVolumeRequest)) *csi.CreateVolumeRequest {
	req := &csi.CreateVolumeRequest{
		Name: "pvc", Parameters: map[string]string{"pool": "rbd"}, VolumeCapabilities: capability(oneWriter, "ext4"),
	}
	change(req)
	return req
}

// The service has no Ceph, so a request that got past its checks would panic.
func TestABadRequestIsRefusedBeforeCephIsAsked(t *testing.T) {
	s := &Service{driverName: driverName}
	create := func(change func(*csi.CreateVolumeRequest)) error {
		return errorOf(s.CreateVolume, createRequest(change))
	}
	for _, test := range []struct {
		err   error
		words string
	}{
		{create(func(r *csi.CreateVolumeRequest) { r.Name = "" }), "name"},
		{create(func(r *csi.CreateVolumeRequest) { r.VolumeCapabilities = nil }), "volume_capabilities"},
		{create(func(r *csi.CreateVolumeRequest) { r.Parameters = nil }), "pool"},
		{create(func(r *csi.CreateVolumeRequest) { r.VolumeCapabilities = capability(manyWrite, "ext4") }), "volumeMode: Block"},
		{create(func(r *csi.CreateVolumeRequest) { r.VolumeContentSource = &csi.VolumeContentSource{} }), "snapshot_id or a volume_id"},
		{create(func(r *csi.CreateVolumeRequest) { r.MutableParameters = map[string]string{"pool": "other"} }), "pool"},
		{create(func(r *csi.CreateVolumeRequest) {
			r.VolumeCapabilities, r.Parameters["mapOptions"] = capability(manyWrite, ""), "exclusive"
		}), "has no lock"},
		{errorOf((&Service{driverName: driverName, sharedFilesystem: "shared"}).CreateVolume, createRequest(func(r *csi.CreateVolumeRequest) {
			r.VolumeCapabilities, r.Parameters["encrypted"] = capability(manyWrite, "ext4"), "true"
		})), "the class is encrypted, and this claim needs CephFS"},
		{errorOf(s.DeleteVolume, nil), "volume_id"},
		{errorOf(s.ControllerGetVolume, nil), "volume_id"},
		{errorOf(s.ControllerGetVolumeHealth, nil), "volume_id"},
		{errorOf(s.ControllerModifyVolume, nil), "volume_id"},
		{errorOf(s.ControllerUnpublishVolume, nil), "volume_id"},
		{errorOf(s.ControllerPublishVolume, &csi.ControllerPublishVolumeRequest{VolumeId: someID}), "node_id"},
		{errorOf(s.ControllerPublishVolume, &csi.ControllerPublishVolumeRequest{VolumeId: someID, NodeId: "a"}), "volume_capability"},
		{errorOf(s.ControllerExpandVolume, &csi.ControllerExpandVolumeRequest{VolumeId: someID}), "capacity_range"},
		{errorOf(s.ValidateVolumeCapabilities, &csi.ValidateVolumeCapabilitiesRequest{VolumeId: someID}), "volume_capabilities"},
		{errorOf(s.ListVolumes, &csi.ListVolumesRequest{MaxEntries: -1}), "max_entries"},
		{errorOf(s.ListSnapshots, &csi.ListSnapshotsRequest{MaxEntries: -1}), "max_entries"},
		{errorOf(s.CreateSnapshot, &csi.CreateSnapshotRequest{Name: "snapshot"}), "source_volume_id"},
		{errorOf(s.DeleteSnapshot, nil), "snapshot_id"},
		{errorOf(s.GetSnapshot, nil), "snapshot_id"},
		{errorOf(s.CreateVolumeGroupSnapshot, &csi.CreateVolumeGroupSnapshotRequest{Name: "group"}), "source_volume_ids"},
		{errorOf(s.DeleteVolumeGroupSnapshot, nil), "group_snapshot_id"},
		{errorOf(s.GetVolumeGroupSnapshot, nil), "group_snapshot_id"},
		{s.GetMetadataAllocated(nil, nil), "snapshot_id"},
		{s.GetMetadataDelta(&csi.GetMetadataDeltaRequest{BaseSnapshotId: "base"}, nil), "target_snapshot_id"},
	} {
		if volume.KindOf(test.err) != volume.ErrInvalid || !strings.Contains(test.err.Error(), test.words) {
			t.Errorf("got %v, want an invalid argument with %q", test.err, test.words)
		}
	}
}

func TestOnlyOurOwnPageTokensAreTaken(t *testing.T) {
	if page, err := parsePage(2, pageToken(someID)); page.After != someID || page.Size != 2 || err != nil {
		t.Errorf("got %+v and %v", page, err)
	}
	// CSI asks for ABORTED here.
	if _, err := parsePage(0, "17"); !errors.Is(err, volume.ErrBusy) {
		t.Errorf("another driver's token gave %v", err)
	}
}

// orderTaker is a backend that keeps its last order, and whose pools have as many bytes as their names have letters.
type orderTaker struct {
	backend.Backend
	order backend.Order
}

func (b *orderTaker) Create(_ *ceph.Session, order backend.Order) (volume.ID, volume.Spec, error) {
	b.order = order
	id, err := volume.ParseID(someID)
	return id, volume.Spec{Size: 4096, Source: order.Source, Topology: order.Topologies[0]}, err
}

func (*orderTaker) Capacity(_ *ceph.Session, _ volume.Class, placement volume.Placement) (int64, error) {
	return int64(len(placement.Pool)), nil
}

func inZone(zone string) *csi.Topology {
	return &csi.Topology{Segments: volume.Segment{"zone": zone}.Labels(driverName)}
}

func TestCreateVolumePassesOnItsOrderAndWarnsOfWhatItIgnores(t *testing.T) {
	var warnings []Warning
	taker := &orderTaker{}
	s := New(Config{DriverName: driverName, Ceph: ceph.NewClient(ceph.Config{}), OnWarning: func(w Warning) { warnings = append(warnings, w) }})
	s.backends.RBD = taker
	made, err := s.CreateVolume(t.Context(), createRequest(func(r *csi.CreateVolumeRequest) {
		r.VolumeCapabilities = slices.Concat(capability(oneWriter, "xfs"), capability(manyWrite, ""))
		r.Parameters["reclaimPolicy"] = "true"
		r.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{inZone("east")}, Preferred: []*csi.Topology{inZone("west")}}
		r.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: "source"},
		}}
	}))
	if err != nil {
		t.Fatal(err)
	}
	if order := taker.order; !order.Shared || order.MinSize != volume.MinXFSSize || order.Topologies[0]["zone"] != "west" {
		t.Errorf("the order is %+v", order)
	}
	if v := made.GetVolume(); v.GetVolumeId() != someID || v.GetCapacityBytes() != 4096 || v.GetContentSource().GetVolume().GetVolumeId() != "source" {
		t.Errorf("the volume is %v", v)
	}
	if len(warnings) != 1 || warnings[0].Name != "pvc" || !strings.Contains(warnings[0].Message, "reclaimPolicy") {
		t.Errorf("the warnings are %+v", warnings)
	}
}

func TestCapacityIsThatOfTheRoomiestPoolInReach(t *testing.T) {
	s := &Service{driverName: driverName, ceph: ceph.NewClient(ceph.Config{}), backends: backend.Kinds{RBD: &orderTaker{}}}
	class := map[string]string{"pool": "rbd", "topologyConstrainedPools": `[
		{"poolName": "large", "domainSegments": [{"domainLabel": "zone", "value": "east"}]},
		{"poolName": "wee", "domainSegments": [{"domainLabel": "zone", "value": "west"}]}]`}
	for want, requests := range map[int64][]*csi.GetCapacityRequest{
		5: {{Parameters: class}},
		3: {{Parameters: class, AccessibleTopology: inZone("west")}},
		0: {{Parameters: class, AccessibleTopology: inZone("north")}, {Parameters: class, VolumeCapabilities: capability(manyWrite, "ext4")}},
	} {
		for _, req := range requests {
			if got, err := s.GetCapacity(t.Context(), req); got.GetAvailableCapacity() != want || err != nil {
				t.Errorf("%v gave %v and %v, want %d", req, got, err, want)
			}
		}
	}
}
