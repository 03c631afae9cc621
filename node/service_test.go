package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

const testHandle = "v1:cluster:1::10a3c5e8f2d1"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, err error, kind volume.Kind, text string) {
	t.Helper()
	if err == nil || volume.KindOf(err) != kind || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, of the kind %q; want %q and %q", err, volume.KindOf(err), kind, text)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func openTestState(t *testing.T, root, boot string) (*stateDir, error) {
	t.Helper()
	bootID := filepath.Join(t.TempDir(), "boot_id")
	must(t, os.WriteFile(bootID, []byte(boot+"\n"), 0o600))
	return openStateDir(root, bootID)
}

// newTestService returns a node with those attachments. It has no cluster file, so each call to Ceph fails at once.
func newTestService(t *testing.T, attachments ...*attachment) *Service {
	t.Helper()
	folder, err := openTestState(t, t.TempDir(), "1")
	must(t, err)
	for _, a := range attachments {
		must(t, folder.save(a))
	}
	config := Config{
		DriverName: "palisade.test", NodeID: "node-1", Mounter: volume.FUSE, MaxVolumes: 7,
		Topology: volume.Segment{"zone": "a"},
		Ceph:     ceph.NewClient(ceph.Config{ClusterFile: filepath.Join(t.TempDir(), "missing")}),
	}
	return newService(config, folder, &dataPaths{config: config, folder: folder.current, preferred: volume.FUSE})
}

// stagedAt returns a volume that is staged as ext4, and whose mapper has died.
func stagedAt(path string, targets ...target) *attachment {
	return &attachment{
		Handle: testHandle, Phase: phaseStaged, Promised: true, StagingPath: path, Targets: targets,
		Access:  volume.Access{Mode: volume.SingleNodeWriter, Filesystem: volume.Ext4},
		Mounter: volume.FUSE, Mapping: "palisade-1", Address: "10.0.0.1:0/1", Device: "no-such-device",
	}
}

const (
	oneWriter   = csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	manyWriters = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
)

func mountAs(mode csi.VolumeCapability_AccessMode_Mode, fsType string, flags ...string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Mount{
			Mount: &csi.VolumeCapability_MountVolume{FsType: fsType, MountFlags: flags},
		},
	}
}

func TestBadRequestsToStage(t *testing.T) {
	type request = csi.NodeStageVolumeRequest
	s := newTestService(t)
	for _, c := range []struct {
		spoil func(*request)
		kind  volume.Kind
		text  string
	}{
		{func(r *request) { r.VolumeId = "" }, volume.ErrInvalid, "volume_id is required"},
		{func(r *request) { r.StagingTargetPath = "" }, volume.ErrInvalid, "staging_target_path is required"},
		{func(r *request) { r.StagingTargetPath = "relative" }, volume.ErrInvalid, "an absolute path"},
		{func(r *request) { r.StagingTargetPath = "/a/.." }, volume.ErrInvalid, "an absolute path"},
		{func(r *request) { r.StagingTargetPath = "/a\x00" }, volume.ErrInvalid, "an absolute path"},
		{func(r *request) { r.VolumeCapability = nil }, volume.ErrInvalid, "volume_capability is required"},
		{func(r *request) { r.VolumeCapability.AccessType = nil }, volume.ErrInvalid, "access_type"},
		{func(r *request) { r.VolumeCapability.AccessMode = nil }, volume.ErrInvalid, "access_mode"},
		{func(r *request) { r.VolumeCapability = mountAs(oneWriter, "btrfs") }, volume.ErrRefused, "fs_type"},
		{func(r *request) { r.VolumeCapability = mountAs(manyWriters, "btrfs") }, volume.ErrRefused, "btrfs"},
		{func(r *request) { r.VolumeContext = map[string]string{"exclusivity": "x"} }, volume.ErrInvalid, "pod"},
	} {
		r := &request{VolumeId: testHandle, StagingTargetPath: t.TempDir(), VolumeCapability: mountAs(oneWriter, "")}
		c.spoil(r)
		expect(t, errorOf(s.NodeStageVolume(t.Context(), r)), c.kind, c.text)
	}
}

func TestBadRequestsToPublish(t *testing.T) {
	type request = csi.NodePublishVolumeRequest
	staging, published := t.TempDir(), t.TempDir()
	s := newTestService(t, stagedAt(staging, target{Path: published, Ready: true}))
	xfs, labelled := mountAs(oneWriter, "xfs"), mountAs(oneWriter, "", `context="u:r:t:s0"`)
	for _, c := range []struct {
		spoil func(*request)
		kind  volume.Kind
		text  string
	}{
		{func(r *request) { r.VolumeId = "" }, volume.ErrInvalid, "volume_id is required"},
		{func(r *request) { r.TargetPath = "" }, volume.ErrInvalid, "target_path is required"},
		{func(r *request) { r.StagingTargetPath = "" }, volume.ErrRefused, "call NodeStageVolume first"},
		{func(r *request) { r.StagingTargetPath, r.VolumeCapability = "", nil }, volume.ErrInvalid, "capability"},
		{func(r *request) { r.StagingTargetPath = t.TempDir() }, volume.ErrRefused, "is not staged at"},
		{func(r *request) { r.VolumeCapability = xfs }, volume.ErrRefused, "is staged as"},
		{func(r *request) { r.VolumeCapability, r.TargetPath = xfs, published }, volume.ErrExists, "is staged as"},
		{func(r *request) { r.VolumeCapability = labelled }, volume.ErrRefused, "SELinux"},
	} {
		r := &request{
			VolumeId: testHandle, StagingTargetPath: staging, TargetPath: t.TempDir(),
			VolumeCapability: mountAs(oneWriter, ""),
		}
		c.spoil(r)
		expect(t, errorOf(s.NodePublishVolume(t.Context(), r)), c.kind, c.text)
	}
}

func TestATargetIsParsed(t *testing.T) {
	_, got, err := parsePublishRequest(&csi.NodePublishVolumeRequest{
		VolumeId: testHandle, StagingTargetPath: "/staging", TargetPath: "/pods//1/",
		VolumeCapability: mountAs(csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY, ""),
		VolumeContext: map[string]string{
			"csi.storage.k8s.io/pod.namespace": "shop", "csi.storage.k8s.io/pod.name": "db-0",
		},
	})
	if err != nil || !got.ReadOnly || got.String() != "/pods/1 for pod shop/db-0" {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestBadRequestsToTheOtherCalls(t *testing.T) {
	staging, ctx := t.TempDir(), t.Context()
	s := newTestService(t, stagedAt(staging))
	expand := func(path string, capability *csi.VolumeCapability) error {
		r := &csi.NodeExpandVolumeRequest{VolumeId: testHandle, VolumePath: path, VolumeCapability: capability}
		return errorOf(s.NodeExpandVolume(ctx, r))
	}
	stats := func(id, path string) error {
		return errorOf(s.NodeGetVolumeStats(ctx, &csi.NodeGetVolumeStatsRequest{VolumeId: id, VolumePath: path}))
	}
	expect(t, expand("", nil), volume.ErrInvalid, "volume_path")
	expect(t, expand(t.TempDir(), nil), volume.ErrNotFound, "is not at")
	expect(t, expand(staging, mountAs(oneWriter, "xfs")), volume.ErrInvalid, "is staged as")
	expect(t, stats("", staging), volume.ErrInvalid, "volume_id")
	expect(t, stats("other", staging), volume.ErrNotFound, "is not at")
	must(t, stats(testHandle, staging))
	must(t, os.Remove(staging))
	expect(t, stats(testHandle, staging), volume.ErrNotFound, "is not at")

	unstage := &csi.NodeUnstageVolumeRequest{VolumeId: testHandle}
	expect(t, errorOf(s.NodeUnstageVolume(ctx, unstage)), volume.ErrInvalid, "staging_target_path")
	unpublish := &csi.NodeUnpublishVolumeRequest{TargetPath: staging}
	expect(t, errorOf(s.NodeUnpublishVolume(ctx, unpublish)), volume.ErrInvalid, "volume_id")
	expect(t, errorOf(s.NodeGetVolumeHealth(ctx, &csi.NodeGetVolumeHealthRequest{})), volume.ErrInvalid, "volume_id")
}

func TestALateCallLeavesAnotherVolumesPathAlone(t *testing.T) {
	staging, published := t.TempDir(), t.TempDir()
	s := newTestService(t, stagedAt(staging, target{Path: published}))
	unpublish := &csi.NodeUnpublishVolumeRequest{VolumeId: "earlier", TargetPath: published}
	must(t, errorOf(s.NodeUnpublishVolume(t.Context(), unpublish)))
	for id, path := range map[string]string{"earlier": staging, testHandle: t.TempDir()} {
		unstage := &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: path}
		must(t, errorOf(s.NodeUnstageVolume(t.Context(), unstage)))
	}
	must(t, errorOf(os.Stat(published)))
	if a, _ := s.state.load(testHandle); a == nil || a.Phase != phaseStaged || len(a.Targets) != 1 {
		t.Errorf("the volume is now %+v", a)
	}
}

func TestAnEndedMappingIsRememberedUntilItIsUnstaged(t *testing.T) {
	a := stagedAt(t.TempDir(), target{Path: t.TempDir(), Ready: true})
	s := newTestService(t, a)
	must(t, stateFile{s.newOperation(t.Context(), testHandle, nil), a}.Forget())
	lost, _ := s.state.load(testHandle)
	if lost == nil || lost.Phase != phaseLost || lost.Mapping != "" || !lost.Targets[0].Stale {
		t.Fatalf("the volume is now %+v", lost)
	}
	unstage := &csi.NodeUnstageVolumeRequest{VolumeId: testHandle, StagingTargetPath: a.StagingPath}
	must(t, errorOf(s.NodeUnstageVolume(t.Context(), unstage)))
	if left := s.state.attachments(); len(left) > 0 {
		t.Errorf("left: %+v", left[0])
	}
}

func TestWorkOutlastsItsCall(t *testing.T) {
	s := newTestService(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		formatted := false
		format := func(o *operation) error {
			o.step("formatting")
			time.Sleep(time.Minute)
			formatted = true
			return nil
		}
		expect(t, s.operate(ctx, testHandle, nil, format), volume.ErrUnavailable, "(formatting)")
		expect(t, s.operate(ctx, testHandle, nil, format), volume.ErrUnavailable, "still busy")
		must(t, s.operate(t.Context(), testHandle, nil, func(*operation) error {
			if !formatted {
				return errors.New("a retry ran beside the first call")
			}
			return nil
		}))
	})
}

func TestAPanicFreesTheVolume(t *testing.T) {
	s := newTestService(t)
	for range 2 {
		expect(t, s.operate(t.Context(), testHandle, nil, func(*operation) error { panic("bug") }), "", "panic: bug")
	}
}

func TestSecretsAreKeptWhileTheVolumeIsHere(t *testing.T) {
	s := newTestService(t, stagedAt(t.TempDir()))
	for handle, want := range map[string]string{testHandle: "u", "other": ""} {
		must(t, s.operate(t.Context(), handle, ceph.Secrets{"userID": "u"}, func(*operation) error { return nil }))
		if got := s.keys.secretsFor(handle, nil)["userID"]; got != want {
			t.Errorf("%s: a later call has the user %q", handle, got)
		}
	}
}

func TestAControllersRequestNeedsTheClientThatItNames(t *testing.T) {
	a := stagedAt(t.TempDir())
	a.Mounter = volume.KRBD
	s := newTestService(t, a)
	for _, verb := range []noderequest.Verb{noderequest.Limit, noderequest.Pause} {
		request := noderequest.Request{Verb: verb, Handle: testHandle, Client: "10.0.0.1:0/2"}
		expect(t, s.handleRequest(t.Context(), request), volume.ErrUnavailable, "no mapping with client")
	}
	pause := noderequest.Request{Verb: noderequest.Pause, Handle: testHandle, Client: a.Address}
	expect(t, s.handleRequest(t.Context(), pause), volume.ErrRefused, "cannot pause a krbd mapping")
}

func TestANodeDescribesItselfBeforeItReachesCeph(t *testing.T) {
	s := newTestService(t)
	expect(t, s.Ready(), volume.ErrUnavailable, "has not reached Ceph")
	info, err := s.NodeGetInfo(t.Context(), nil)
	must(t, err)
	if info.NodeId != "node-1" || info.MaxVolumesPerNode != 7 || len(info.AccessibleTopology.Segments) != 2 {
		t.Errorf("got %v", info)
	}
}
