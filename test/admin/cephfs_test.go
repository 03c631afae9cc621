package admin_test

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	gocephfs "github.com/ceph/go-ceph/cephfs"
	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/test/harness"
)

// TestCephFS has a lab of its own, so that the other tests show the commands where there is no CephFS.
// No other test runs meanwhile: the parallel ones start only once this has ended.
func TestCephFS(t *testing.T) {
	blockOnly := env
	t.Cleanup(func() { env = blockOnly })
	env = harness.Start(t, func(o *lab.Options) { o.Nodes, o.CephFS = 2, true })
	var beside sync.WaitGroup // it has state pools of its own, and mostly waits
	beside.Go(func() { t.Run("MoveState", testSharedMoveState) })
	t.Run("WhoAndRelease", testSharedWhoAndRelease)
	t.Run("ViewsAndUndelete", testSharedViewsAndUndelete)
	t.Run("Inherited", testInheritedFolders)
	beside.Wait()
	t.Run("SetupAndDoctor", testSharedSetupAndDoctor)
	t.Run("RooksSecrets", testRooksSecrets)
	t.Run("Outage", testSharedOutage)
}

func sharedClaim(name string) harness.Claim {
	claim := claimed(name)
	claim.Capability = nil
	return claim.OnCephFS()
}

func subvolumeName(v *harness.Volume) string { return v.GetVolumeContext()["subvolumeName"] }

// mountByHand mounts a volume's folder with libcephfs, as a client that is not Palisade's.
func mountByHand(t *testing.T, v *harness.Volume) (mount *gocephfs.MountInfo) {
	t.Helper()
	harness.Must(t, env.Do(func() (err error) {
		if mount, err = gocephfs.CreateMount(); err != nil {
			return err
		}
		if err := mount.ReadConfigFile(env.CephConf()); err != nil {
			return err
		}
		return mount.MountWithRoot(v.GetVolumeContext()["subvolumePath"])
	}))
	t.Cleanup(func() { _, _ = mount.Unmount(), mount.Release() }) // they may fail once it is blocklisted
	return mount
}

func testSharedWhoAndRelease(t *testing.T) {
	claim := sharedClaim("uploads")
	claim.Parameters["fsName"], claim.Parameters["pool"] = "", "rbd" // a block class, served by the shared filesystem
	v := env.Create(t, claim)
	first, second := v.Attach(node1), v.Attach(node2)
	first.Fill(0)
	firstClient := clientOn(v, node1)
	palisade(t, "status").want(0, v.Image(), "shop/uploads", "node-1, node-2", lab.Filesystem+"-data").wantNo("Problems")
	for _, name := range []string{"shop/uploads", claim.Name, v.ID()} {
		palisade(t, "who", name).want(0, v.ID(), "holder node-1", "holder node-2", "More nodes can share")
	}
	harness.Eventually(t, "the file to be counted", func() error {
		if used := report[admin.Status](t, "status").Volumes[0].Used; used == nil || *used == 0 {
			return errors.New("it is not")
		}
		return nil
	})

	byHand := mountByHand(t, v)
	who := report[admin.Who](t, "who", v.Image())
	i := slices.IndexFunc(who.Clients, func(c admin.Client) bool { return c.Owner == admin.OwnerForeign })
	if i < 0 || len(who.Clients) != 3 || len(who.Health) > 0 {
		t.Fatalf("want two holders and a foreign client that does no harm: %+v", who)
	}
	// These commands ask the MDS in a child process, whose input is not the operator's.
	kubectl := call{throughKubectl: true}
	kubectl.run(t, "release", v.Image(), "--client=10.0.0.2:0/1", "--yes").want(notFound, "has not mounted")
	palisade(t, "release", v.Image(), "--client", firstClient, "--yes").want(refused, "--node node-1")
	kubectl.run(t, "release", v.Image(), "--client", string(who.Clients[i].Address), "--yes").want(0, "Done.")
	if byHand.MakeDir("late", 0o755) == nil {
		t.Fatal("the foreign client can still write")
	}

	// As a refusal prints it, and for a volume that no table lists.
	env.Run(t, "rados", "--pool=rbd", "rmomapkey", "palisade.volumes", v.ID())
	palisade(t, append(strings.Fields(record.ReleaseCommand(subvolumeName(v), node1, 2))[1:], "--yes")...).want(0, "Done.")
	env.Run(t, "rados", "--pool=rbd", "setomapval", "palisade.volumes", v.ID(), "{}")
	wantFenced(t, first)
	second.Fill(1)
	palisade(t, "who", v.Image()).want(0, `Node "node-1" was fenced`, "released by").wantNo("holder node-1")
	kubectl.run(t, "fence", node2, "--yes").want(0, v.Image())
	wantFenced(t, second)

	first.Detach()
	changeEntry(t, firstClient, func(entry *state.Fence) {
		entry.Proof, entry.ProofSeen = state.TornDown, time.Now().Add(-2*state.PruneDelay)
	})
	palisade(t, "fences", "--prune", "--yes").want(0, "lift the fence of client "+firstClient, "Kept 2 fences")
	wantKept(t, map[string]bool{firstClient: false})
}

func testSharedViewsAndUndelete(t *testing.T) {
	claim := sharedClaim("reports")
	claim.Parameters["retainFor"] = "1h"
	v := env.Create(t, claim)
	pod := v.Attach(node1)
	data, snapshot := pod.Fill(0), v.TakeSnapshot()
	readOnly := sharedClaim("yesterday")
	readOnly.Capability, readOnly.FromSnapshot = harness.Filesystem(harness.ROX, ""), snapshot.GetSnapshotId()
	view := env.Create(t, readOnly)
	view.Attach(node2)
	harness.Must(t, env.DeleteSnapshot(t, lab.Controller, snapshot.GetSnapshotId()))
	palisade(t, "who", "shop/yesterday").want(0, "view", "/.snap/", "holder node-2").wantNo("foreign")
	palisade(t, "who", "shop/reports").want(0, "its clone "+view.Image()).wantNo("foreign")

	pod.Detach()
	env.Run(t, "ceph", "fs", "subvolume", "snapshot", "create", lab.Filesystem, subvolumeName(v), "by-hand", "csi")
	harness.Must(t, v.Delete())
	palisade(t, "status").want(0, "DELETED VOLUME", "shop/reports")
	palisade(t, "who", "shop/reports").want(0, "snapshot by-hand, which Palisade did not make", "palisade undelete")
	harness.WantCode(t, v.Publish(node1), codes.NotFound)
	palisade(t, "undelete", "shop/reports", "--yes", "--block").want(badUsage, "is on CephFS")
	spec := report[admin.Plan](t, "undelete", subvolumeName(v), "--yes").PersistentVolume.Spec
	if spec.CSI.VolumeHandle != v.ID() || !maps.Equal(spec.CSI.VolumeAttributes, v.GetVolumeContext()) ||
		spec.AccessModes[0] != corev1.ReadWriteMany || *spec.VolumeMode != corev1.PersistentVolumeFilesystem {
		t.Fatalf("the PV has %+v", spec)
	}
	v.Attach(node2).Want(0, data)

	reached, resume := env.PauseAt(t, lab.Controller, "create.planned")
	created := make(chan error, 1)
	go func() {
		_, err := env.TryCreate(t, sharedClaim("slow"))
		created <- err
	}()
	reached()
	palisade(t, "status").want(0, "shop/slow", "creating").wantNo("DELETED")
	palisade(t, "undelete", "shop/slow", "--yes").want(notFound, "still being created")
	resume()
	harness.Must(t, <-created)
}

func testInheritedFolders(t *testing.T) {
	const uuid = "0b57c472-ed58-4bfe-9f33-58c86c43bf01"
	const subvolume = "csi-vol-" + uuid
	conn := env.Admin(t)
	manager := fsadmin.NewFromConn(conn)
	harness.Must(t, manager.CreateSubVolume(lab.Filesystem, "csi", subvolume, &fsadmin.SubVolumeOptions{Size: 1 << 26}))
	folder, err := manager.SubVolumePath(lab.Filesystem, "csi", subvolume)
	harness.Must(t, err)
	journal, err := conn.OpenIOContext(lab.Filesystem + "-metadata")
	harness.Must(t, err)
	defer journal.Destroy()
	journal.SetNamespace("csi")
	harness.Must(t, journal.SetOmap("csi.volume."+uuid,
		map[string][]byte{"csi.volname": []byte("pvc-old"), "csi.imagename": []byte(subvolume)}))
	pv := func(handle string, attributes map[string]string) *harness.Volume {
		attributes["clusterID"], attributes["fsName"] = "lab", lab.Filesystem
		return env.Existing(t, &csi.Volume{VolumeId: handle, VolumeContext: attributes}, harness.Filesystem(harness.RWX, ""))
	}
	adopted := pv("0001-0003-lab-0000000000000001-"+uuid,
		map[string]string{"subvolumeName": subvolume, "subvolumePath": folder})
	pod := adopted.Attach(node1)
	_, err = pod.Node.Run(harness.Context(t), "mkdir", pod.Path+"/my files")
	harness.Must(t, err)
	static := pv("by hand", map[string]string{"staticVolume": "true", "rootPath": folder + "/my files"})
	inner := static.Attach(node2)

	palisade(t, "status").want(0, adopted.Image(), "/my files").wantNo("Problems")
	palisade(t, "who", "pvc-old").want(0, adopted.ID(), "holder node-1").wantNo("foreign")
	for _, v := range []*harness.Volume{adopted, static} {
		spec := report[admin.Plan](t, "undelete", v.ID()).PersistentVolume.Spec
		if !maps.Equal(spec.CSI.VolumeAttributes, v.GetVolumeContext()) || spec.Capacity.Storage().IsZero() {
			t.Fatalf("the PV has %+v", spec)
		}
	}
	advice := strings.Split(report[admin.Who](t, "who", static.ID()).Next[0], `"`)[1]
	env.Run(t, "sh", "-c", strings.Replace(advice, "NODE", node2, 1)+" --yes")
	wantFenced(t, inner)
	pod.Fill(0)
}

func testSharedMoveState(t *testing.T) {
	s := newSite(t)
	controller, node := s.add("controller", "rbd-a"), s.add("node", "rbd-a")
	claim := harness.Claim{Controller: controller.Name}.OnCephFS()
	alone, held := env.Create(t, claim), env.Create(t, claim)
	harness.Must(t, held.Publish(node.Name))
	harness.Must(t, env.StopDriver(harness.Context(t), node.Name))
	s.start(controller, "rbd-b")
	wantOtherStatePool(t, held.Unpublish(node.Name), "rbd-a", "rbd-b")
	s.palisade("rbd-b", "who", subvolumeName(held)).want(0, "OtherStatePool")

	s.palisade("rbd-b", "move-state", "--from=rbd-a", subvolumeName(alone), "--yes").want(0, alone.Image())
	harness.Eventually(t, "the node to be silent", func() error {
		if forgot := s.palisade("rbd-a", "forget", node.Name, "--yes"); forgot.code != 0 {
			return errors.New(forgot.stderr)
		}
		return nil
	})
	s.palisade("rbd-b", "move-state", "--from=rbd-a", "--yes").want(0, "hand volume "+held.ID()).wantNo(alone.ID())
	s.palisade("rbd-b", "status").want(0, alone.Image(), held.Image()).wantNo("Problems")
}

func testSharedOutage(t *testing.T) {
	v, block := env.Create(t, sharedClaim("stuck")), blockVolume(t)
	pod := v.Attach(node1)
	block.Attach(node2)
	wantBlockAsBefore := func(args ...string) admin.Status {
		status, got := measuredStatus(t, block, args...)
		if len(got.Health) > 0 || got.Holders[0].Node != node2 {
			t.Fatalf("the block volume is %+v", got)
		}
		return status
	}
	blockKey, err := env.NewKey(harness.Context(t), "only-block", lab.MonCaps, lab.OSDCaps("rbd"))
	harness.Must(t, err)
	asBlockKey := "--credentials-dir=" + credentials(t, blockKey)
	wantProblems(t, wantBlockAsBefore(asBlockKey), "palisade setup --filesystem")
	palisade(t, "who", v.ID(), asBlockKey).want(0, "AccessDenied", "palisade doctor")
	// A node's key may not ask either daemon, which is no fault of the volume.
	palisade(t, "who", v.ID(), "--credentials-dir", env.CredentialsDir(node1)).
		want(0, "may not command the MDS", "mgr 'allow rw'").wantNo("MDSUnavailable")

	// The monitors still count both daemons as up.
	env.Break(t, lab.Freeze, lab.MDSName(0))
	env.Break(t, lab.Freeze, lab.Manager)
	wantProblems(t, wantBlockAsBefore(), "sessions of filesystem shared are unknown", "are not checked")
	env.Break(t, lab.Thaw, lab.Manager)
	env.Break(t, lab.Thaw, lab.MDSName(0))

	env.Run(t, "ceph", "fs", "fail", lab.Filesystem)
	palisade(t, "who", "shop/stuck").want(0, "MDSUnavailable", "has no active MDS", node1)
	palisade(t, "doctor").want(unwell, "has no active MDS", "heartbeats come from 2 nodes", "blocklist agrees")
	palisade(t, "release", "shop/stuck", "--yes").want(unreachable, "stays closed", "has no active MDS")
	env.Run(t, "ceph", "fs", "set", lab.Filesystem, "joinable", "true")
	env.Break(t, lab.Restart, lab.MDSName(0))
	_, err = env.ActiveMDS(harness.Context(t))
	harness.Must(t, err)
	palisade(t, "release", "shop/stuck", "--yes").want(0)
	wantFenced(t, pod)
}

func wantProblems(t *testing.T, status admin.Status, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(strings.Join(status.Problems, "\n"), phrase) {
			t.Fatalf("the problems do not say %q: %q", phrase, status.Problems)
		}
	}
}
