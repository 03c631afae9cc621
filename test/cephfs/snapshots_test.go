package cephfs

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func restoreOf(snapshot *csi.Snapshot, claim harness.Claim) harness.Claim {
	claim.FromSnapshot = snapshot.GetSnapshotId()
	return claim
}

func TestRestoresAndClonesHaveTheirSourcesData(t *testing.T) {
	t.Parallel()
	v := env.Create(t, shared())
	pod := v.Attach(nodeA)
	before := pod.Fill(0)
	snapshot := v.TakeSnapshot()
	after := pod.Fill(0)

	larger := restoreOf(snapshot, shared())
	larger.Size = 128 * harness.MiB
	restored := create(t, larger).Attach(nodeB)
	restored.Want(0, before)
	restored.Fill(0)
	if size := restored.Size(); size != larger.Size {
		t.Errorf("the restore has %d bytes", size)
	}
	create(t, harness.Claim{FromVolume: v.ID()}.OnCephFS()).Attach(nodeB).Want(0, after)
	pod.Want(0, after)
	awaitSnapshots(t, v, 1) // the clone's own has gone

	smaller := restoreOf(snapshot, shared())
	smaller.Size = 8 * harness.MiB
	_, err := env.TryCreate(t, smaller)
	harness.WantCode(t, err, codes.OutOfRange, "a copy needs at least")
}

func TestAReadOnlyRestoreShowsTheSnapshotItself(t *testing.T) {
	t.Parallel()
	v := env.Create(t, shared())
	pod := v.Attach(nodeA)
	data := pod.Fill(0)
	snapshot := v.TakeSnapshot()
	pod.Fill(0)
	pod.Fill(1)

	// A block class serves it too, as only CephFS can.
	view := env.Create(t, restoreOf(snapshot, harness.Claim{Capability: harness.Filesystem(harness.ROX, "ext4")}))
	if slices.Contains(env.Subvolumes(t), path.Base(view.Image())) {
		t.Fatal("the snapshot was copied")
	}
	harness.WantCode(t, view.As(harness.Filesystem(harness.RWX, "")).Publish(nodeA), codes.InvalidArgument, "cannot be written")
	harness.WantCode(t, view.Expand(128*harness.MiB), codes.InvalidArgument, "only shows a snapshot")
	reader := view.Attach(nodeB)
	if listing := run(t, reader, "ls", "-A", reader.Path); listing != "slot-0" {
		t.Errorf("the view shows %q", listing)
	}
	if err := reader.Write(0, data); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write gave %v", err)
	}

	// The view outlives its snapshot and that one's volume, and can still be copied.
	pod.Detach()
	harness.Must(t, errors.Join(env.DeleteSnapshot(t, lab.Controller, snapshot.GetSnapshotId()), v.Delete()))
	copied := create(t, harness.Claim{FromVolume: view.ID()}.OnCephFS())
	copied.Attach(nodeA).Want(0, data)
	reader.Want(0, data)
	reader.Detach()
	harness.Must(t, view.Delete())
	env.WantGone(t, harness.Traces(v, view)...)
}

func TestASnapshotOutlivesItsVolume(t *testing.T) {
	t.Parallel()
	v := env.Create(t, shared())
	pod := v.Attach(nodeA)
	data := pod.Fill(0)
	snapshot := v.TakeSnapshot()
	pod.Detach()
	harness.Must(t, v.Delete())
	claim := restoreOf(snapshot, withMode(harness.ROX))
	claim.Parameters["backingSnapshot"] = "false"
	copied := create(t, claim)
	harness.Must(t, env.DeleteSnapshot(t, lab.Controller, snapshot.GetSnapshotId()))
	env.WantGone(t, harness.Traces(v)...)
	copied.Attach(nodeB).Want(0, data)
}

// delayCopies has the manager wait before each copy, until the test ends.
func delayCopies(t *testing.T, seconds string) {
	const setting = "mgr/volumes/snapshot_clone_delay"
	env.Run(t, "ceph", "config", "set", "mgr", setting, seconds)
	t.Cleanup(func() { env.Run(t, "ceph", "config", "rm", "mgr", setting) })
}

// The manager can take this long over an empty volume, and csi-sanity calls only once.
func TestASlowCopyOfNothingTakesOneCall(t *testing.T) {
	v := env.Create(t, shared())
	delayCopies(t, "11")
	_, err := env.TryCreate(t, harness.Claim{FromVolume: v.ID()}.OnCephFS())
	harness.Must(t, err)
}

func TestASlowCopySurvivesItsControllerAndItsSource(t *testing.T) {
	v := env.Create(t, shared())
	pod := v.Attach(nodeA)
	data := pod.Fill(0)
	pod.Detach()
	delayCopies(t, "40")

	claim := harness.Claim{Name: harness.Name("pvc"), FromVolume: v.ID()}.OnCephFS()
	_, err := env.TryCreate(t, claim)
	harness.WantCode(t, err, codes.Aborted, "still copying")
	env.Break(t, lab.Restart, lab.Controller)
	harness.Must(t, v.Delete())
	claim.Controller = lab.ControllerName(2)
	create(t, claim).Attach(nodeB).Want(0, data)
	env.WantGone(t, harness.Traces(v)...)
}

func TestAViewKeepsItsSnapshotAfterTheNamespaceHasChanged(t *testing.T) {
	admin, err := env.Key(lab.ClientHost)
	harness.Must(t, err)
	clusters, err := os.ReadFile(env.ClusterFile())
	harness.Must(t, err)
	changed := strings.Replace(string(clusters), "{", `{"cephFS": {"radosNamespace": "other"}, `, 1)
	harness.Must(t, os.WriteFile(filepath.Join(filepath.Dir(env.ClusterFile()), "other.json"), []byte(changed), 0o644))
	const later = "other-namespace"
	env.Extra(t, lab.Driver{Name: later, Key: admin, Args: []string{"--cluster-file=other.json"}})

	v := env.Create(t, harness.Claim{Controller: later}.OnCephFS())
	snapshot, err := v.Snapshot(harness.Name("snapshot"))
	harness.Must(t, err)
	claim := restoreOf(snapshot, withMode(harness.ROX))
	claim.Secrets = map[string]string{"userID": admin.UserID, "userKey": admin.UserKey}
	view := env.Create(t, claim)
	harness.Must(t, env.DeleteSnapshot(t, later, snapshot.GetSnapshotId()))
	if len(snapshotsOf(t, v)) != 1 {
		t.Error("the snapshot was removed under its view")
	}
	harness.Must(t, errors.Join(view.Delete(), v.Delete()))
	env.WantGone(t, harness.Traces(v, view)...)
}
