package cephfs

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// The other controller is stopped, so that the one which is killed does the background work too.
func withOneController(t *testing.T) {
	env.Break(t, lab.Kill, lab.ControllerName(2))
	t.Cleanup(func() { env.Break(t, lab.Restart, lab.ControllerName(2)) })
}

// crashAt kills a driver at a failpoint during the call, and starts it again.
func crashAt(t *testing.T, driver, point string, call func() error) {
	t.Helper()
	env.KillAt(t, driver, point)
	_ = call() // it succeeds if the point is in the background
	env.AwaitDeath(t, driver)
	env.Break(t, lab.Restart, driver)
	env.Conn(driver).ResetConnectBackoff()
	harness.Eventually(t, driver+" to answer", func() error {
		_, err := csi.NewIdentityClient(env.Conn(driver)).Probe(harness.Context(t), &csi.ProbeRequest{})
		return err
	})
}

func TestAControllerDiesAtEachStep(t *testing.T) {
	withOneController(t)
	claim := shared()
	claim.Name = harness.Name("pvc")
	tryCreate := func() error { _, err := env.TryCreate(t, claim); return err }
	for _, point := range []string{"create.named", "create.planned", "create.image", "create.recorded"} {
		crashAt(t, lab.Controller, point, tryCreate)
	}
	v := env.Create(t, claim)
	pod := v.Attach(nodeA)
	data := pod.Fill(0)

	crashAt(t, lab.Controller, "expand.grown", func() error { return v.Expand(128 * harness.MiB) })
	harness.Must(t, v.Expand(128*harness.MiB))
	harness.Eventually(t, "the quota", func() error {
		if size := pod.Size(); size != 128*harness.MiB {
			return fmt.Errorf("it is %d", size)
		}
		return nil
	})

	name := harness.Name("snapshot")
	for _, point := range []string{"snapshot.planned", "snapshot.taken", "snapshot.recorded"} {
		crashAt(t, lab.Controller, point, func() error { _, err := v.Snapshot(name); return err })
	}
	snapshot, err := v.Snapshot(name)
	harness.Must(t, err)
	awaitSnapshots(t, v, 1)

	claim = harness.Claim{Name: harness.Name("pvc"), Size: 128 * harness.MiB, FromVolume: v.ID()}.OnCephFS()
	for _, point := range []string{"snapshot.taken", "clone.cloned"} {
		crashAt(t, lab.Controller, point, tryCreate)
	}
	clone := create(t, claim)
	awaitSnapshots(t, v, 1)

	for _, point := range []string{"deletesnapshot.marked", "deletesnapshot.removed"} {
		crashAt(t, lab.Controller, point, func() error { return env.DeleteSnapshot(t, lab.Controller, snapshot.GetSnapshotId()) })
		if snapshot, err = v.Snapshot(harness.Name("snapshot")); err != nil {
			t.Fatal(err)
		}
		awaitSnapshots(t, v, 1)
	}
	harness.Must(t, env.DeleteSnapshot(t, lab.Controller, snapshot.GetSnapshotId()))

	client := clientOn(t, v, nodeA)
	for _, point := range []string{"unpublish.revoking", "fence.noted", "fence.unlocked"} {
		crashAt(t, lab.Controller, point, func() error { return v.Unpublish(nodeA) })
	}
	harness.Must(t, v.Unpublish(nodeA))
	wantFenced(t, client, true)
	pod.Detach()

	for _, point := range []string{"delete.marked", "purge.marked"} {
		crashAt(t, lab.Controller, point, v.Delete)
	}
	reader := clone.Attach(nodeB)
	reader.Want(0, data)
	reader.Detach()
	// This point needs a purge of its own: a controller that starts again ends the first one unasked.
	crashAt(t, lab.Controller, "purge.removed", clone.Delete)
	harness.Must(t, clone.Delete())
	env.WantGone(t, append(harness.Traces(v, clone), claim.Name)...)
}

func TestAVeryLateCreateLeavesNothing(t *testing.T) {
	for _, point := range []string{"create.named", "create.planned"} {
		claim := shared()
		claim.Name = harness.Name("pvc")
		reached, resume := env.PauseAt(t, lab.Controller, point)
		type outcome struct {
			v   *harness.Volume
			err error
		}
		late := make(chan outcome)
		go func() {
			v, err := env.TryCreate(t, claim)
			late <- outcome{v, err}
		}()
		reached()
		again := claim
		again.Controller = lab.ControllerName(2)
		v := env.Create(t, again)
		harness.Must(t, v.Delete())
		env.WantGone(t, harness.Traces(v)...)
		resume()
		if got := <-late; got.err == nil {
			if got.v.ID() == v.ID() {
				t.Errorf("at %s, the id of a deleted volume came back", point)
			}
			harness.Must(t, got.v.Delete())
		}
		env.WantGone(t, append(harness.Traces(v), claim.Name)...)
	}
}

func TestAPluginDiesAtEachStep(t *testing.T) {
	v := env.Create(t, shared())
	data := v.Attach(nodeB).Fill(0)
	harness.Must(t, v.Publish(nodeA))
	for _, point := range []string{"stage.begun", "stage.client", "stage.registered", "stage.mapped"} {
		crashAt(t, nodeA, point, func() error { return v.Stage(nodeA) })
	}
	pod := v.Attach(nodeA)
	pod.Want(0, data)
	harness.Must(t, v.NodeUnpublish(nodeA, "pod"))
	crashAt(t, nodeA, "unstage.unmapped", func() error { return v.Unstage(nodeA) })
	pod.Detach()
	mappers, err := pod.Node.Mappers(harness.Context(t))
	if mounts := run(t, pod, "cat", "/proc/self/mountinfo"); err != nil || len(mappers) > 0 || strings.Contains(mounts, v.StagingPath(nodeA)) {
		t.Errorf("a mount is left, or the mappers %v (%v)", mappers, err)
	}
	sessions := env.Run(t, "ceph", "tell", "mds."+lab.Filesystem+":0", "session", "ls")
	if count := strings.Count(sessions, path.Base(v.Image())); count != 1 {
		t.Errorf("the MDS has %d sessions for the volume, want only node-2's", count)
	}
}

// The plugin gets signals from its runtime, and from each child that ends. The kernel's clients wake up for them.
func TestASignalFailsNoStage(t *testing.T) {
	// Idle threads are left out, as a signal that is pending swallows the next.
	toBusyThreads := fmt.Sprintf(`cd /proc/%d/task || exit
		for round in 1 2 3 4; do
			sleep 0.5
			for file in $(grep -LE 'futex|poll' */wchan); do kill -URG ${file%%/*} || true; done
		done`, env.PID(nodeA))
	for _, claim := range []harness.Claim{shared(), {}} {
		v := env.Create(t, claim)
		harness.Must(t, v.Publish(nodeA))
		reached, resume := env.PauseAt(t, nodeA, "stage.begun")
		staged := make(chan error)
		go func() { staged <- v.Stage(nodeA) }()
		reached()
		env.Break(t, lab.Freeze, lab.Mon) // so the new client waits
		resume()
		_, err := env.Node(nodeA).Run(harness.Context(t), "sh", "-c", toBusyThreads)
		env.Break(t, lab.Thaw, lab.Mon)
		harness.Must(t, errors.Join(err, <-staged))
		v.Attach(nodeA).Detach()
	}
}
