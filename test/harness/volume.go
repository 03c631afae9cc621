package harness

import (
	"cmp"
	"maps"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
)

// MiB is in bytes.
const MiB = 1 << 20

// The access modes, as Kubernetes sends them.
const (
	RWO  = csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	RWOP = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	ROX  = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	RWX  = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
)

// Block returns the capability of a raw block volume.
func Block(mode csi.VolumeCapability_AccessMode_Mode) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
	}
}

// Filesystem returns the capability of a mounted volume.
func Filesystem(mode csi.VolumeCapability_AccessMode_Mode, fsType string, flags ...string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType, MountFlags: flags}},
	}
}

// Claim asks for a volume. The zero value is 64 MiB of ReadWriteOnce ext4 in pool rbd, under a new name.
type Claim struct {
	Name       string
	Size       int64
	Capability *csi.VolumeCapability
	// Parameters are added to pool: rbd. An empty value takes a parameter out.
	Parameters map[string]string
	Secrets    map[string]string
	Topology   *csi.TopologyRequirement
	// FromSnapshot or FromVolume is the id of the source.
	FromSnapshot, FromVolume string
	// Controller is the driver to call, by default the first controller.
	Controller string
}

// OnCephFS returns the claim for a class of the lab's filesystem. Its default capability is ReadWriteMany.
func (c Claim) OnCephFS() Claim {
	parameters := map[string]string{"pool": "", "fsName": lab.Filesystem}
	maps.Copy(parameters, c.Parameters)
	c.Parameters, c.Capability = parameters, cmp.Or(c.Capability, Filesystem(RWX, "ext4"))
	return c
}

// Request returns the CreateVolume request of a claim.
func (c Claim) Request() *csi.CreateVolumeRequest {
	request := &csi.CreateVolumeRequest{
		Name: cmp.Or(c.Name, Name("pvc")), CapacityRange: &csi.CapacityRange{RequiredBytes: cmp.Or(c.Size, 64*MiB)},
		VolumeCapabilities: []*csi.VolumeCapability{cmp.Or(c.Capability, Filesystem(RWO, "ext4"))},
		Parameters:         map[string]string{"pool": "rbd"}, Secrets: c.Secrets, AccessibilityRequirements: c.Topology,
	}
	if AllEncrypted() && c.Parameters["fsName"] == "" {
		request.Parameters["encrypted"] = "true"
	}
	maps.Copy(request.Parameters, c.Parameters)
	maps.DeleteFunc(request.Parameters, func(_, value string) bool { return value == "" })
	if c.FromSnapshot != "" {
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: c.FromSnapshot},
		}}
	}
	if c.FromVolume != "" {
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: c.FromVolume},
		}}
	}
	return request
}

// Volume makes the CSI calls about one volume. Copy it, and change a field, to make them differently.
type Volume struct {
	*csi.Volume
	Capability *csi.VolumeCapability
	Secrets    map[string]string
	// NodeSecrets are sent with NodeStageVolume, beside Secrets, and with NodePublishVolume.
	NodeSecrets map[string]string
	// ReadOnly is sent with ControllerPublishVolume and NodePublishVolume.
	ReadOnly bool
	// Controller is the driver to call.
	Controller string
	// Folder is the parent of its staging and target paths, by default the node's Scratch.
	Folder string

	t   testing.TB
	env *Env
	// prefix starts the names of its staging and target paths.
	prefix string
	// touched holds the pods that have had the volume, by node.
	touched *sync.Map
}

type visit struct{ node, pod string }

// Create makes a volume that is detached and deleted when the test ends.
func (e *Env) Create(t testing.TB, claim Claim) *Volume {
	t.Helper()
	v, err := e.TryCreate(t, claim)
	Must(t, err)
	return v
}

// TryCreate is Create, but returns the driver's error.
func (e *Env) TryCreate(t testing.TB, claim Claim) (*Volume, error) {
	request, controller := claim.Request(), cmp.Or(claim.Controller, lab.Controller)
	response, err := e.ControllerAt(controller).CreateVolume(Context(t), request)
	if err != nil {
		return nil, err
	}
	v := e.Existing(t, response.GetVolume(), request.GetVolumeCapabilities()[0])
	v.Secrets, v.Controller = claim.Secrets, controller
	return v, nil
}

// Existing takes on a volume that was made some other way. It is detached and deleted when the test ends.
func (e *Env) Existing(t testing.TB, volume *csi.Volume, capability *csi.VolumeCapability) *Volume {
	v := &Volume{Volume: volume, Capability: capability, Controller: lab.Controller, t: t, env: e, prefix: Name("volume"), touched: &sync.Map{}}
	if volume.GetVolumeContext()["encrypted"] == "true" {
		v.NodeSecrets = map[string]string{"encryptionPassphrase": Passphrase}
	}
	t.Cleanup(v.cleanUp)
	return v
}

// cleanUp fails the test unless the driver can undo whatever the test left, so every node must be up by then.
func (v *Volume) cleanUp() {
	if v.t.Failed() {
		return // a node may be frozen or cut, and the lab's end clears all
	}
	for each := range v.touched.Range {
		if at := each.(visit); at.pod != "" {
			Must(v.t, v.NodeUnpublish(at.node, at.pod))
		}
	}
	for each := range v.touched.Range {
		if at := each.(visit); at.pod == "" {
			Must(v.t, v.Unstage(at.node))
		}
	}
	Must(v.t, v.Unpublish(""))
	Must(v.t, v.Delete())
}

// ID returns the volume's id.
func (v *Volume) ID() string { return v.GetVolumeId() }

// Image returns the image as rbd names it, such as rbd/pvc-1, or FILESYSTEM/SUBVOLUME.
func (v *Volume) Image() string {
	if attributes := v.GetVolumeContext(); attributes["fsName"] != "" {
		return attributes["fsName"] + "/" + attributes["subvolumeName"]
	}
	return v.GetVolumeContext()["pool"] + "/" + v.GetVolumeContext()["imageName"]
}

// StagingPath returns where the volume is staged on a node.
func (v *Volume) StagingPath(node string) string { return v.TargetPath(node, "staging") }

// TargetPath returns where a pod on a node has the volume.
func (v *Volume) TargetPath(node, pod string) string {
	return filepath.Join(cmp.Or(v.Folder, v.env.Node(node).Scratch), v.prefix+"-"+pod)
}

// Publish calls ControllerPublishVolume.
func (v *Volume) Publish(node string) error {
	_, err := v.env.ControllerAt(v.Controller).ControllerPublishVolume(Context(v.t), &csi.ControllerPublishVolumeRequest{
		VolumeId: v.ID(), NodeId: node, VolumeCapability: v.Capability, Readonly: v.ReadOnly, Secrets: v.Secrets, VolumeContext: v.GetVolumeContext(),
	})
	return err
}

// Unpublish calls ControllerUnpublishVolume.
func (v *Volume) Unpublish(node string) error {
	_, err := v.env.ControllerAt(v.Controller).ControllerUnpublishVolume(Context(v.t),
		&csi.ControllerUnpublishVolumeRequest{VolumeId: v.ID(), NodeId: node, Secrets: v.Secrets})
	return err
}

// Stage calls NodeStageVolume.
func (v *Volume) Stage(node string) error {
	v.touched.Store(visit{node: node}, true)
	_, err := v.env.NodeService(node).NodeStageVolume(Context(v.t), &csi.NodeStageVolumeRequest{
		VolumeId: v.ID(), StagingTargetPath: v.StagingPath(node), VolumeCapability: v.Capability, Secrets: v.stageSecrets(), VolumeContext: v.GetVolumeContext(),
	})
	return err
}

// Unstage calls NodeUnstageVolume.
func (v *Volume) Unstage(node string) error {
	_, err := v.env.NodeService(node).NodeUnstageVolume(Context(v.t), &csi.NodeUnstageVolumeRequest{VolumeId: v.ID(), StagingTargetPath: v.StagingPath(node)})
	return err
}

// NodePublish calls NodePublishVolume for a pod.
func (v *Volume) NodePublish(node, pod string) error {
	v.touched.Store(visit{node, pod}, true)
	_, err := v.env.NodeService(node).NodePublishVolume(Context(v.t), &csi.NodePublishVolumeRequest{
		VolumeId: v.ID(), StagingTargetPath: v.StagingPath(node), TargetPath: v.TargetPath(node, pod),
		VolumeCapability: v.Capability, Readonly: v.ReadOnly, Secrets: v.NodeSecrets, VolumeContext: v.GetVolumeContext(),
	})
	return err
}

// NodeUnpublish calls NodeUnpublishVolume for a pod.
func (v *Volume) NodeUnpublish(node, pod string) error {
	_, err := v.env.NodeService(node).NodeUnpublishVolume(Context(v.t), &csi.NodeUnpublishVolumeRequest{VolumeId: v.ID(), TargetPath: v.TargetPath(node, pod)})
	return err
}

// Expand calls ControllerExpandVolume.
func (v *Volume) Expand(size int64) error {
	_, err := v.env.ControllerAt(v.Controller).ControllerExpandVolume(Context(v.t),
		&csi.ControllerExpandVolumeRequest{VolumeId: v.ID(), CapacityRange: &csi.CapacityRange{RequiredBytes: size}, Secrets: v.Secrets})
	return err
}

// Modify calls ControllerModifyVolume with parameters as NAME=VALUE.
func (v *Volume) Modify(pairs ...string) error {
	request := &csi.ControllerModifyVolumeRequest{VolumeId: v.ID(), MutableParameters: map[string]string{}, Secrets: v.Secrets}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		request.MutableParameters[name] = value
	}
	_, err := v.env.ControllerAt(v.Controller).ControllerModifyVolume(Context(v.t), request)
	return err
}

// Delete calls DeleteVolume.
func (v *Volume) Delete() error {
	_, err := v.env.ControllerAt(v.Controller).DeleteVolume(Context(v.t), &csi.DeleteVolumeRequest{VolumeId: v.ID(), Secrets: v.Secrets})
	return err
}
