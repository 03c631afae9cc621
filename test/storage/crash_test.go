package storage

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ceph/go-ceph/rbd"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

// interrupt makes a call on a controller that dies at the failpoint, then again on the lab's own.
func interrupt(t *testing.T, failpoint string, call func(controller string) error) {
	t.Helper()
	doomed := h.Name("doomed")
	env.Extra(t, lab.Driver{Name: doomed})
	env.KillAt(t, doomed, failpoint)
	if err := call(doomed); err == nil {
		t.Fatalf("the call did not pass %s", failpoint)
	}
	env.AwaitDeath(t, doomed)
	h.Must(t, call(lab.Controller))
}

func createInterrupted(t *testing.T, failpoint string, claim h.Claim) *h.Volume {
	t.Helper()
	claim.Name = h.Name("pvc")
	var v *h.Volume
	interrupt(t, failpoint, func(controller string) (err error) {
		claim.Controller = controller
		v, err = env.TryCreate(t, claim)
		return err
	})
	if again := env.Create(t, claim); again.ID() != v.ID() {
		t.Fatalf("one name gave %s and %s", v.ID(), again.ID())
	}
	return v
}

func each(t *testing.T, failpoints string, test func(t *testing.T, failpoint string)) {
	t.Parallel()
	for failpoint := range strings.FieldsSeq(failpoints) {
		t.Run(failpoint, func(t *testing.T) {
			t.Parallel()
			test(t, failpoint)
		})
	}
}

func TestControllerKilledInCreate(t *testing.T) {
	each(t, "create.image create.recorded", func(t *testing.T, failpoint string) {
		v := createInterrupted(t, failpoint, blockClaim())
		pod := v.Attach(node1)
		pod.Want(0, pod.Fill(0))
		pod.Detach()
		h.Must(t, v.Delete())
		env.WantGone(t, h.Traces(v)...)
	})
}

func TestControllerKilledInClone(t *testing.T) {
	each(t, "snapshot.taken clone.cloned create.recorded", func(t *testing.T, failpoint string) {
		source, data := filled(t, blockClaim())
		v := createInterrupted(t, failpoint, h.Claim{Size: 32 * h.MiB, Capability: h.Block(h.RWO), FromVolume: source.ID()})
		wantData(t, v, data)
		if size, snapshots := info(t, env, v.Image()).Size, info(t, env, source.Image()).SnapshotCount; size != 32*h.MiB || snapshots != 1 {
			t.Errorf("the clone has %d bytes, and its source %d snapshots", size, snapshots)
		}
		h.Must(t, source.Delete())
		h.Must(t, v.Delete())
		env.WantGone(t, h.Traces(source, v)...)
	})
}

func TestControllerKilledInRestoreFromADeletedVolume(t *testing.T) {
	each(t, "clone.borrowed clone.cloned", func(t *testing.T, failpoint string) {
		source, data := filled(t, blockClaim())
		taken := source.TakeSnapshot()
		h.Must(t, source.Delete())
		claim := blockClaim()
		claim.FromSnapshot = taken.GetSnapshotId()
		v := createInterrupted(t, failpoint, claim)
		wantData(t, v, data)
		h.Must(t, env.DeleteSnapshot(t, lab.Controller, taken.GetSnapshotId()))
		h.Must(t, v.Delete())
		env.WantGone(t, h.Traces(source, v)...)
	})
}

func TestControllerKilledInSnapshot(t *testing.T) {
	each(t, "snapshot.planned snapshot.taken snapshot.recorded", func(t *testing.T, failpoint string) {
		v, data := filled(t, blockClaim())
		name := h.Name("snapshot")
		var taken *csi.Snapshot
		interrupt(t, failpoint, func(controller string) (err error) {
			v.Controller = controller
			taken, err = v.Snapshot(name)
			return err
		})
		if count := info(t, env, v.Image()).SnapshotCount; count != 1 {
			t.Errorf("the image has %d snapshots, want 1", count)
		}
		restored := restore(t, taken)
		wantData(t, restored, data)
		h.Must(t, restored.Delete())
		h.Must(t, v.Delete())
		h.Must(t, env.DeleteSnapshot(t, lab.Controller, taken.GetSnapshotId()))
		env.WantGone(t, append(h.Traces(v, restored), name)...)
	})
}

func TestControllerKilledInExpand(t *testing.T) {
	each(t, "expand.grown", func(t *testing.T, failpoint string) {
		v := env.Create(t, blockClaim())
		pod := v.Attach(node1)
		interrupt(t, failpoint, func(controller string) error {
			v.Controller = controller
			return v.Expand(32 * h.MiB)
		})
		h.Must(t, pod.Expand(32*h.MiB))
		pod.Want(31, pod.Fill(31))
	})
}

// Any controller's background work can pass these failpoints, so this test has the lab, and its one controller, to itself.
func TestControllerKilledInDeleteOrBackgroundWork(t *testing.T) {
	killDuring := func(t *testing.T, failpoint string, call func() error) {
		t.Helper()
		env.KillAt(t, lab.Controller, failpoint)
		err := call()
		env.AwaitDeath(t, lab.Controller)
		env.Break(t, lab.Restart, lab.Controller)
		env.Conn(lab.Controller).ResetConnectBackoff()
		// Kubernetes retries only a call that failed.
		if err != nil {
			h.Eventually(t, "the retry to succeed", call)
		}
	}
	for failpoint := range strings.FieldsSeq("delete.marked delete.queued delete.trashed purge.marked purge.removed") {
		t.Run(failpoint, func(t *testing.T) {
			v, _ := filled(t, blockClaim())
			killDuring(t, failpoint, v.Delete)
			env.WantGone(t, h.Traces(v)...)
		})
	}
	for failpoint := range strings.FieldsSeq("deletesnapshot.marked deletesnapshot.removed") {
		t.Run(failpoint, func(t *testing.T) {
			v, data := filled(t, blockClaim())
			taken := v.TakeSnapshot()
			killDuring(t, failpoint, func() error { return env.DeleteSnapshot(t, lab.Controller, taken.GetSnapshotId()) })
			wantData(t, v, data)
			h.Must(t, v.Delete())
			env.WantGone(t, h.Traces(v)...)
		})
	}
	t.Run("flatten.done", func(t *testing.T) {
		link, data := filled(t, blockClaim())
		var ancestors []*h.Volume
		for range maxCloneDepth - 1 {
			ancestors, link = append(ancestors, link), clone(t, link)
		}
		ancestors = append(ancestors, link)
		claim := blockClaim()
		claim.Name, claim.FromVolume = h.Name("pvc"), link.ID()
		killDuring(t, "flatten.done", func() (err error) {
			link, err = env.TryCreate(t, claim)
			return err
		})
		for _, v := range ancestors {
			h.Must(t, v.Delete())
		}
		env.WantGone(t, h.Traces(ancestors...)...)
		wantData(t, link, data)
	})
}

// Librbd makes an image in several steps of its own, which no failpoint reaches.
func TestAHalfMadeImageIsReplaced(t *testing.T) {
	t.Parallel()
	claim := blockClaim()
	claim.Name = h.Name("pvc")
	env.Run(t, "rbd", "create", "--size=1", "--image-feature=layering", "rbd/"+claim.Name)
	torn := info(t, env, "rbd/"+claim.Name).ID
	env.Run(t, "rados", "--pool=rbd", "rm", "rbd_header."+torn)
	v, data := filled(t, claim)
	wantData(t, v, data)
	env.WantGone(t, torn)
}

// Librbd moves a snapshot to its own trash first, and removes it from there. A client that may not write to the
// parent leaves the same state when it removes the last clone.
func TestAHalfRemovedSnapshotGoes(t *testing.T) {
	t.Parallel()
	v, data := filled(t, blockClaim())
	taken, child := v.TakeSnapshot(), "rbd-a/"+h.Name("by-hand")
	inCeph := oldestSnapshot(t, v)
	env.Run(t, "rbd", "clone", "--rbd-default-clone-format=2", inCeph, child)
	env.Run(t, "rbd", "snap", "rm", inCeph)
	key, err := env.NewKey(h.Context(t), h.Name("user"), lab.MonCaps, lab.OSDCaps("rbd-a")+", profile rbd-read-only pool=rbd")
	h.Must(t, err)
	keyFile := filepath.Join(t.TempDir(), "key")
	h.Must(t, os.WriteFile(keyFile, []byte(key.UserKey), 0o600))
	env.Run(t, "rbd", "rm", "--id", key.UserID, "--keyfile", keyFile, child)
	if count := info(t, env, v.Image()).SnapshotCount; count != 1 {
		t.Fatalf("the image has %d snapshots, want the half-removed one", count)
	}

	pod, kept := v.Attach(node1), v.TakeSnapshot()
	h.Must(t, env.DeleteSnapshot(t, lab.Controller, taken.GetSnapshotId()))
	wantSnapshotCount(t, v, 1)
	pod.Want(0, data)
	wantData(t, restore(t, kept), data)
}

// A controller can claim a name, a purge or a flatten just after another has finished the job, and then die.
func TestClaimsThatNobodyComesForAreCleared(t *testing.T) {
	t.Parallel()
	id := env.Create(t, blockClaim()).ID()
	place, name := strings.ReplaceAll(id[len("v1:"):strings.LastIndexByte(id, ':')], ":", "/"), h.Name("pvc")
	flattened := "purge" + id[strings.LastIndexByte(id, ':'):]
	for _, key := range []string{name, "purge:fedcba987654", flattened} {
		env.Run(t, "rados", "--pool=rbd", "setomapval", "palisade.claims", place+"/"+key, `{"address":"10.0.0.250:0/7","since":"2026-01-01T00:00:00Z"}`)
	}
	env.WantGone(t, name, "fedcba987654", flattened)
}

// The owner may only be frozen, and would wake up beside whoever gets the lease next.
func TestAnIdleLeaseIsClearedOnlyOnceItsOwnerIsFenced(t *testing.T) {
	t.Parallel()
	const owner = "10.0.0.250:0/8"
	id := env.Create(t, blockClaim()).ID()
	place := strings.ReplaceAll(id[len("v1:"):strings.LastIndexByte(id, ':')], ":", "/")
	work := "purge" + id[strings.LastIndexByte(id, ':'):]
	env.Run(t, "rados", "--pool=rbd", "setomapval", "palisade.claims", place+"/"+work, `{"address":"`+owner+`","since":"2026-01-01T00:00:00Z"}`)
	env.WantGone(t, work)
	if env.Blocklist(t)[owner] == "" {
		t.Errorf("the lease is gone, and %s is not blocklisted", owner)
	}
}

// Controllers that had waited for a dead one's claim took the winner's for as old, and evicted each other.
func TestControllersThatWaitForOneClaimEvictOnlyItsOwner(t *testing.T) {
	t.Parallel()
	claim, doomed, second := blockClaim(), h.Name("doomed"), h.Name("second")
	claim.Name, claim.Controller = h.Name("pvc"), doomed
	env.Extra(t, lab.Driver{Name: doomed})
	env.Extra(t, lab.Driver{Name: second})
	env.KillAt(t, doomed, "create.image")
	if _, err := env.TryCreate(t, claim); err == nil {
		t.Fatal("the call did not pass create.image")
	}
	var retries errgroup.Group
	for _, controller := range []string{lab.Controller, second} {
		retries.Go(func() error {
			_, err := env.ControllerAt(controller).CreateVolume(h.Context(t), claim.Request())
			return err
		})
	}
	h.Must(t, retries.Wait())
	claim.Controller = lab.Controller
	env.Create(t, claim) // so that it is deleted
	pool, err := env.Admin(t).OpenIOContext("rbd")
	h.Must(t, err)
	defer pool.Destroy()
	ledger, err := pool.GetAllOmapValues("palisade.fences", "", "", 1000)
	h.Must(t, err)
	maps.DeleteFunc(ledger, func(_ string, entry []byte) bool { return !strings.Contains(string(entry), claim.Name) })
	if len(ledger) != 1 {
		t.Errorf("the ledger has %s, and one controller died", ledger)
	}
}

func TestADeleteGoesOnAfterLosingARaceForTheLock(t *testing.T) {
	t.Parallel()
	v, stalled := env.Create(t, blockClaim()), h.Name("stalled")
	env.Extra(t, lab.Driver{Name: stalled})
	marked, move := env.PauseAt(t, stalled, "delete.marked")
	refused, resume := env.PauseAt(t, stalled, "delete.trashed")
	var call errgroup.Group
	call.Go(v.Via(stalled).Delete)
	marked()

	pool, err := env.Admin(t).OpenIOContext("rbd")
	h.Must(t, err)
	defer pool.Destroy()
	image, err := rbd.OpenImageById(pool, h.Traces(v)[0], rbd.NoSnapshot)
	h.Must(t, err)
	h.Must(t, image.LockAcquire(rbd.LockModeExclusive))
	move()
	refused()
	h.Must(t, image.Close())
	resume()
	h.Must(t, call.Wait())
	env.WantGone(t, h.Traces(v)...)
}
