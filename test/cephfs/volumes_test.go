package cephfs

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestADefaultClassServesReadWriteMany(t *testing.T) {
	t.Parallel()
	// The class's Secret is for RBD alone, and its options are ext4's.
	key, err := env.NewKey(harness.Context(t), harness.Name("block"), lab.MonCaps, lab.OSDCaps("rbd"))
	harness.Must(t, err)
	v := env.Create(t, harness.Claim{
		Capability: harness.Filesystem(harness.RWX, "ext4", "discard", "noexec", `context="system_u:object_r:container_file_t:s0:c1,c2"`),
		Parameters: map[string]string{"imageFeatures": "layering", "mapOptions": "krbd:rxbounce,ms_mode=secure"},
		Secrets:    map[string]string{"userID": key.UserID, "userKey": key.UserKey},
	})
	if !slices.Contains(env.Subvolumes(t), path.Base(v.Image())) {
		t.Fatalf("Ceph does not list the subvolume %s", v.Image())
	}
	a, b := v.Attach(nodeA), v.Attach(nodeB)
	b.Want(0, a.Fill(0))
	a.Want(1, b.Fill(1))
	want := map[bool]string{true: "ceph", false: "fuse.ceph-fuse"}[onKernel()]
	mount := run(t, a, "findmnt", "--noheadings", "--output=FSTYPE,OPTIONS", a.Path)
	if strings.Fields(mount)[0] != want || !strings.Contains(mount, "noexec") || onKernel() && !strings.Contains(mount, "ms_mode=secure") {
		t.Errorf("the pod has %q, want %s with the class's options", mount, want)
	}

	listed, err := env.Controller().ControllerGetVolume(harness.Context(t), &csi.ControllerGetVolumeRequest{VolumeId: v.ID()})
	harness.Must(t, err)
	if nodes := listed.GetStatus().GetPublishedNodeIds(); !slices.Equal(nodes, []string{nodeA, nodeB}) {
		t.Errorf("it is published to %v", nodes)
	}
	v.WantHealth()
	a.WantHealth()
	harness.WantCode(t, v.Delete(), codes.FailedPrecondition, `node "node-1"`)

	// Data that was closed and never fsynced is there after a clean detach, and nobody is fenced.
	client := clientOn(t, v, nodeA)
	run(t, a, "sh", "-c", `echo unsynced >"$0/late"`, a.Path)
	a.Detach()
	wantFenced(t, client, false)
	if hasSession(t, client) || run(t, b, "cat", b.Path+"/late") != "unsynced" {
		t.Error("the clean detach left its session, or lost its data")
	}
	b.Detach()
	harness.Must(t, v.Delete())
	env.WantGone(t, harness.Traces(v)...)
}

func TestEachMountIsAClientOfItsOwn(t *testing.T) {
	t.Parallel()
	first, second := env.Create(t, shared()), env.Create(t, shared())
	a, b := first.Attach(nodeA), second.Attach(nodeA)
	if clientOn(t, first, nodeA) == clientOn(t, second, nodeA) || !hasSession(t, clientOn(t, first, nodeA)) {
		t.Fatal("the record does not have each mount's own address")
	}
	a.Fill(0)
	if listing := run(t, b, "ls", "-A", b.Path); listing != "" {
		t.Errorf("another volume shows %q", listing)
	}
	key, err := env.Key(nodeA)
	harness.Must(t, err)
	for _, place := range [][]string{
		{"sh", "-c", "cat /proc/[0-9]*/cmdline /proc/self/mountinfo 2>/dev/null; true"},
		{"sh", "-c", `find "$0" -type f -exec cat {} +`, a.Node.StateDir},
	} {
		if strings.Contains(run(t, a, place...), key.UserKey) {
			t.Errorf("%v shows the key", place)
		}
	}
}

func TestTheQuotaHoldsAndGrows(t *testing.T) {
	t.Parallel()
	claim := shared()
	claim.Size = 6 * harness.MiB
	v := env.Create(t, claim)
	pod := v.Attach(nodeA)
	if v.GetCapacityBytes() != 8*harness.MiB || pod.Size() != 8*harness.MiB {
		t.Fatalf("it has %d bytes, and its node shows %d", v.GetCapacityBytes(), pod.Size())
	}
	fill := func() error {
		_, err := pod.Node.Run(harness.Context(t), "dd", "if=/dev/zero", "of="+pod.Path+"/big", "bs=1M", "count=12", "conv=fsync")
		return err
	}
	if err := fill(); err == nil || !strings.Contains(err.Error(), "quota exceeded") {
		t.Fatalf("writing past the quota gave %v", err)
	}
	harness.Must(t, v.Expand(64*harness.MiB))
	harness.Must(t, v.Expand(32*harness.MiB)) // a late call shrinks nothing
	harness.Eventually(t, "the mount to grow", func() error {
		if size := pod.Size(); size != 64*harness.MiB {
			return fmt.Errorf("it has %d bytes", size)
		}
		return fill()
	})

	capacity, err := env.Controller().GetCapacity(harness.Context(t), &csi.GetCapacityRequest{Parameters: claim.Request().GetParameters()})
	if err != nil || capacity.GetAvailableCapacity() < 1<<30 {
		t.Errorf("the capacity is %v, %v", capacity, err)
	}
}

func TestSingleNodeModesAreEnforced(t *testing.T) {
	t.Parallel()
	for _, mode := range []csi.VolumeCapability_AccessMode_Mode{harness.RWO, harness.RWOP} {
		v := env.Create(t, withMode(mode))
		pod := v.Attach(nodeA)
		data := pod.Fill(0)
		harness.WantCode(t, v.Publish(nodeB), codes.FailedPrecondition, `still being used by node "node-1"`, clientOn(t, v, nodeA))
		harness.WantCode(t, v.As(harness.Filesystem(harness.RWX, "")).Publish(nodeB), codes.FailedPrecondition, `node "node-1"`)
		harness.WantCode(t, v.Stage(nodeB), codes.FailedPrecondition, `node "node-1"`)
		if err := v.NodePublish(nodeA, "second"); mode == harness.RWOP {
			harness.WantCode(t, err, codes.FailedPrecondition, "it allows one pod")
		} else {
			harness.Must(t, errors.Join(err, v.NodeUnpublish(nodeA, "second")))
		}
		pod.Detach()
		v.Attach(nodeB).Want(0, data)
	}
}

func TestRooksClassWorksWithRooksKeys(t *testing.T) {
	t.Parallel()
	secrets := func(mon, osd, mds string) map[string]string {
		key, err := env.NewKey(harness.Context(t), harness.Name("csi-cephfs"), mon, osd, "mgr", "allow rw", "mds", mds)
		harness.Must(t, err)
		return map[string]string{"adminID": key.UserID, "adminKey": key.UserKey}
	}
	claim := withClass(map[string]string{
		"clusterID": lab.ClusterID, "pool": lab.Filesystem + "-data", "kernelMountOptions": "readdir_max_bytes=1048576,norbytes",
		"fuseMountOptions": "debug", "volumeNamePrefix": "csi-vol-",
		"csi.storage.k8s.io/provisioner-secret-name": "rook-csi-cephfs-provisioner",
	})
	claim.Secrets = secrets(`allow r, allow command "osd blocklist"`, "allow rw tag cephfs metadata=*", "allow *")
	v := env.Create(t, claim)
	asNode := v.In(t)
	asNode.Secrets = secrets("allow r", "allow rwx tag cephfs metadata=*, allow rw tag cephfs data=*", "allow rw")
	harness.Must(t, errors.Join(v.Publish(nodeA), asNode.Stage(nodeA), v.NodePublish(nodeA, "pod")))
	v.Pod(nodeA, "pod").Fill(0)
	harness.Must(t, v.Expand(128*harness.MiB))
	client := clientOn(t, v, nodeA)
	harness.Must(t, v.Unpublish(nodeA))
	wantFenced(t, client, true)
}

func TestWhatCephFSCannotDoIsRefused(t *testing.T) {
	v, image := env.Create(t, shared()), env.Create(t, harness.Claim{})
	snapshot, imageSnapshot := v.TakeSnapshot().GetSnapshotId(), image.TakeSnapshot().GetSnapshotId()
	before := env.Subvolumes(t)
	manyWriters := harness.Filesystem(harness.RWX, "ext4")
	for phrase, claim := range map[string]harness.Claim{
		"files and no device":        harness.Claim{Capability: harness.Block(harness.RWX)}.OnCephFS(),
		"fscrypt":                    withClass(map[string]string{"encrypted": "true"}),
		"CephFS has no I/O limits":   withClass(map[string]string{"maxWriteIops": "100"}),
		"the class has I/O limits":   {Capability: manyWriters, Parameters: map[string]string{"maxReadIops": "100"}},
		"the source is on CephFS":    {FromSnapshot: snapshot},
		"the source is an RBD image": {FromSnapshot: imageSnapshot, Capability: manyWriters},
		"under a new address":        withClass(map[string]string{"kernelMountOptions": "recover_session=clean"}),
		"client_reconnect_stale":     withClass(map[string]string{"fuseMountOptions": "client_reconnect_stale=true"}),
		"mountOptions: recover_sess": harness.Claim{Capability: harness.Filesystem(harness.RWX, "", "recover_session=clean")}.OnCephFS(),
		"allowed are shared":         withClass(map[string]string{"fsName": "myfs"}),
		"allowed are shared-data":    withClass(map[string]string{"pool": "rbd"}),
		`did you mean "fsName"`:      {Parameters: map[string]string{"fsname": "shared"}},
		"needs a class with fsName":  {Capability: harness.Filesystem(harness.RWO, "ceph")},
	} {
		_, err := env.TryCreate(t, claim)
		harness.WantCode(t, err, codes.InvalidArgument, phrase)
	}
	harness.WantCode(t, v.Modify("maxWriteIops=100"), codes.InvalidArgument, "CephFS has no I/O limits")
	harness.WantCode(t, v.As(harness.Block(harness.RWX)).Publish(nodeA), codes.InvalidArgument, "files and no device")
	_, err := csi.NewGroupControllerClient(env.Conn(lab.Controller)).CreateVolumeGroupSnapshot(harness.Context(t),
		&csi.CreateVolumeGroupSnapshotRequest{Name: harness.Name("group"), SourceVolumeIds: []string{image.ID(), v.ID()}})
	harness.WantCode(t, err, codes.InvalidArgument, "is on CephFS")
	if made := slices.DeleteFunc(env.Subvolumes(t), func(name string) bool { return slices.Contains(before, name) }); len(made) > 0 {
		t.Errorf("the refusals left %v", made)
	}
}

// The capability was once refused as it was parsed. Two mounts of ext4 would destroy it.
func TestAnImageIsNeverMountedByMany(t *testing.T) {
	t.Parallel()
	asFiles := harness.Filesystem(harness.RWX, "ext4")
	image := env.Create(t, harness.Claim{Capability: harness.Block(harness.RWX)})
	harness.WantCode(t, image.As(asFiles).Publish(nodeA), codes.InvalidArgument, "ext4 and XFS are destroyed")
	harness.Must(t, image.Publish(nodeA))
	harness.WantCode(t, image.As(asFiles).Stage(nodeA), codes.FailedPrecondition, "cannot be mounted")
}

func TestHealthSaysThatASubvolumeIsGone(t *testing.T) {
	t.Parallel()
	v := env.Create(t, shared())
	env.Run(t, "ceph", "fs", "subvolume", "rm", lab.Filesystem, path.Base(v.Image()), "csi")
	v.WantHealth("ImageMissing")
	harness.Must(t, v.Publish(nodeA))
	harness.WantCode(t, v.Stage(nodeA), codes.NotFound, "has no folder")
	harness.Must(t, errors.Join(v.Unpublish(nodeA), v.Delete()))
	env.WantGone(t, harness.Traces(v)...)
}
