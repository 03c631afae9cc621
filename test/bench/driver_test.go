package bench

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/lab/guest"
	h "github.com/palisade-csi/palisade/test/harness"
)

const (
	gib      = 1 << 30
	features = "layering,exclusive-lock,object-map,fast-diff,deep-flatten"
)

var (
	blockAccess = h.Block(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER)
	ext4Access  = h.Filesystem(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, "ext4")
)

// driver is any CSI driver for RBD. Each gets the same requests.
type driver struct {
	b          *testing.B
	env        *h.Env
	name       string
	pid        int
	controller csi.ControllerClient
	// node is where its node plugin runs.
	node    string
	secrets map[string]string
}

func must[T any](b *testing.B) func(T, error) T {
	return func(value T, err error) T {
		b.Helper()
		h.Must(b, err)
		return value
	}
}

func palisade(b *testing.B, env *h.Env) *driver {
	return &driver{b: b, env: env, name: "Palisade", pid: env.PID(lab.Controller), controller: env.Controller(), node: node1}
}

// startOther starts the other driver's controller, or returns nil if there is none.
func startOther(b *testing.B, env *h.Env) *driver {
	if *otherDir == "" {
		return nil
	}
	socket := filepath.Join(env.Dir(), "other.sock")
	cmd := env.Command(context.Background(), "env", "CSI_ENDPOINT=unix://"+socket, "CLUSTER_FILE="+env.ClusterFile(), filepath.Join(*otherDir, "controller"))
	cmd.Stderr = must[*os.File](b)(os.Create(filepath.Join(b.TempDir(), "other.log")))
	h.Must(b, cmd.Start())
	b.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	conn := must[*grpc.ClientConn](b)(grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials())))
	b.Cleanup(func() { _ = conn.Close() })
	// The admin's key, as the other driver may need more than Palisade's allows.
	key := must[lab.Key](b)(env.Key(lab.ClientHost))
	return &driver{
		b: b, env: env, name: awaitName(b, conn), pid: cmd.Process.Pid, controller: csi.NewControllerClient(conn),
		secrets: map[string]string{"userID": key.UserID, "userKey": key.UserKey},
	}
}

// takeOverGuest has the driver's node plugin serve a guest's socket in place of Palisade's.
func (d *driver) takeOverGuest(name string) {
	dir := filepath.Join(d.env.Dir(), "other")
	h.Must(d.b, os.CopyFS(dir, os.DirFS(*otherDir)))
	h.Must(d.b, d.env.StopDriver(h.Context(d.b), name))
	_, err := d.env.Node(name).Start(h.Context(d.b), dir, filepath.Join(dir, "node.log"),
		[]string{"PATH=/usr/sbin:/usr/bin", "CSI_ENDPOINT=unix://" + guest.CSISocket, "CLUSTER_FILE=" + d.env.ClusterFile(), "NODE_ID=" + name},
		[]string{filepath.Join(dir, "node")})
	h.Must(d.b, err)
	awaitName(d.b, d.env.Conn(name))
	d.node = name
}

func awaitName(b *testing.B, conn *grpc.ClientConn) (name string) {
	h.Eventually(b, "the other driver to answer", func() error {
		conn.ResetConnectBackoff()
		info, err := csi.NewIdentityClient(conn).GetPluginInfo(h.Context(b), &csi.GetPluginInfoRequest{})
		name = info.GetName()
		return err
	})
	return name
}

func (d *driver) tryCreate(claim h.Claim) (*csi.Volume, error) {
	claim.Parameters, claim.Secrets = map[string]string{"clusterID": "lab", "imageFeatures": features}, d.secrets
	if d.secrets["encryptionPassphrase"] != "" {
		claim = claim.Encrypted()
	}
	if claim.Size == 0 {
		claim.Size = gib
	}
	if claim.Capability == nil {
		claim.Capability = blockAccess
	}
	response, err := d.controller.CreateVolume(d.b.Context(), claim.Request())
	return response.GetVolume(), err
}

func (d *driver) create(claim h.Claim) *csi.Volume { return must[*csi.Volume](d.b)(d.tryCreate(claim)) }

func (d *driver) tryDelete(v *csi.Volume) error {
	return errorOf(d.controller.DeleteVolume(d.b.Context(), &csi.DeleteVolumeRequest{VolumeId: v.GetVolumeId(), Secrets: d.secrets}))
}

func (d *driver) expand(v *csi.Volume) {
	h.Must(d.b, errorOf(d.controller.ControllerExpandVolume(d.b.Context(), &csi.ControllerExpandVolumeRequest{
		VolumeId: v.GetVolumeId(), CapacityRange: &csi.CapacityRange{RequiredBytes: 2 * gib}, Secrets: d.secrets,
	})))
}

func (d *driver) snapshot(v *csi.Volume) string {
	response, err := d.controller.CreateSnapshot(d.b.Context(), &csi.CreateSnapshotRequest{
		SourceVolumeId: v.GetVolumeId(), Name: h.Name("snapshot"), Parameters: map[string]string{"clusterID": "lab"}, Secrets: d.secrets,
	})
	h.Must(d.b, err)
	return response.GetSnapshot().GetSnapshotId()
}

// publish does nothing for a driver that has no such call.
func (d *driver) publish(v *csi.Volume, node string, access *csi.VolumeCapability) error {
	return unlessUnimplemented(errorOf(d.controller.ControllerPublishVolume(d.b.Context(), &csi.ControllerPublishVolumeRequest{
		VolumeId: v.GetVolumeId(), NodeId: node, VolumeCapability: access, VolumeContext: v.GetVolumeContext(), Secrets: d.secrets,
	})))
}

func (d *driver) unpublish(v *csi.Volume, node string) error {
	return unlessUnimplemented(errorOf(d.controller.ControllerUnpublishVolume(d.b.Context(),
		&csi.ControllerUnpublishVolumeRequest{VolumeId: v.GetVolumeId(), NodeId: node, Secrets: d.secrets})))
}

// pod is a volume on the driver's node.
type pod struct {
	*driver
	volume          *csi.Volume
	access          *csi.VolumeCapability
	staging, target string
}

func (d *driver) newPod(v *csi.Volume, access *csi.VolumeCapability) pod {
	dir := filepath.Join(d.env.Node(d.node).Scratch, h.Name("volume"))
	p := pod{driver: d, volume: v, access: access, staging: filepath.Join(dir, "staging"), target: filepath.Join(dir, "pod")}
	h.Must(d.b, d.env.Node(d.node).Mkdir(d.b.Context(), p.staging))
	return p
}

func (p pod) attach() {
	ctx, id, service := p.b.Context(), p.volume.GetVolumeId(), p.env.NodeService(p.node)
	h.Must(p.b, p.publish(p.volume, p.node, p.access))
	h.Must(p.b, errorOf(service.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: id, StagingTargetPath: p.staging, VolumeCapability: p.access, VolumeContext: p.volume.GetVolumeContext(), Secrets: p.secrets,
	})))
	h.Must(p.b, errorOf(service.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: id, StagingTargetPath: p.staging, TargetPath: p.target, VolumeCapability: p.access, VolumeContext: p.volume.GetVolumeContext(),
	})))
}

func (p pod) unstage() {
	ctx, id, service := p.b.Context(), p.volume.GetVolumeId(), p.env.NodeService(p.node)
	h.Must(p.b, errorOf(service.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: p.target})))
	h.Must(p.b, errorOf(service.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: p.staging})))
}

func (p pod) detach() {
	p.unstage()
	h.Must(p.b, p.unpublish(p.volume, p.node))
}

func errorOf[T any](_ T, err error) error { return err }

func unlessUnimplemented(err error) error {
	if status.Code(err) == codes.Unimplemented {
		return nil
	}
	return err
}

// procValue adds up numbers in a file of /proc/PID.
func procValue(b *testing.B, pid int, file string, fields ...string) (sum float64) {
	text := must[[]byte](b)(os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), file)))
	for _, field := range fields {
		_, rest, _ := strings.Cut(string(text), "\n"+field+":")
		sum += must[float64](b)(strconv.ParseFloat(strings.Fields(rest + " missing")[0], 64))
	}
	return sum
}

func (d *driver) memory() sample    { return d.megabytes("VmRSS") }
func (d *driver) anonymous() sample { return d.megabytes("RssAnon") }

// megabytes returns a figure of the controller's, or nothing if there is no such driver.
func (d *driver) megabytes(field string) sample {
	if d == nil {
		return nil
	}
	return sample{procValue(d.b, d.pid, "status", field) * 1024 / 1e6}
}
