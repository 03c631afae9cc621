package fencing

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/test/harness"
)

var fencePoints = []string{"unpublish.revoking", "fence.noted", "fence.blocklisted", "fence.unlocked"}

// killControllerAt makes a call through a controller that dies at a failpoint.
func killControllerAt(t *testing.T, point string, call func(controller string) error) {
	t.Helper()
	doomed := startController(t, lab.Driver{})
	env.KillAt(t, doomed, point)
	harness.WantCode(t, call(doomed), codes.Unavailable)
	env.AwaitDeath(t, doomed)
}

// Nobody repeats the unpublish: the next publish must finish the fence.
func TestControllerKilledInAFence(t *testing.T) {
	t.Parallel()
	for _, point := range fencePoints {
		t.Run(point, func(t *testing.T) {
			takeTurn(t)
			old := use(t, create(t, block), steadyA)
			w := startWriter(t, old.pod)
			killControllerAt(t, point, func(doomed string) error { return old.Via(doomed).Unpublish(steadyA) })
			wantHolders(t, old.Volume, steadyA+":revoking")
			for _, node := range []string{steadyA, steadyB} {
				harness.WantCode(t, old.Stage(node), codes.FailedPrecondition)
			}

			next := old.moveTo(t, steadyB)
			w.wantFailure(t)
			w.wantKept(t, next.pod)
			wantInLedger(t, old.Volume, old.client, steadyA)
			next.wantWorking(t)
		})
	}
}

func TestControllerKilledBeforeItUnlistsAHolder(t *testing.T) {
	t.Parallel()
	for name, deleted := range map[string]bool{"the volume stays": false, "the volume is deleted first": true} {
		t.Run(name, func(t *testing.T) {
			takeTurn(t)
			v := create(t, block)
			listed := func() bool {
				return strings.Contains(env.Run(t, "rados", "--pool=rbd", "listomapkeys", "palisade.holdings"), state.HoldingKey(steadyA, v.ID()))
			}
			harness.Must(t, v.Publish(steadyA))
			killControllerAt(t, "holder.removed", func(doomed string) error { return v.Via(doomed).Unpublish(steadyA) })
			if !listed() {
				t.Fatal("the controller died too late for this test")
			}
			if deleted {
				harness.Must(t, v.Delete())
			}
			harness.Must(t, v.Unpublish(steadyA))
			if listed() {
				t.Error("the repeated call left the holding listed")
			}
		})
	}
}

func TestControllerKilledInAPublish(t *testing.T) {
	takeTurn(t)
	v := create(t, block)
	killControllerAt(t, "publish.checked", func(doomed string) error { return v.Via(doomed).Publish(steadyB) })
	wantHolders(t, v)
	killControllerAt(t, "publish.granted", func(doomed string) error { return v.Via(doomed).Publish(steadyA) })
	wantInUse(t, v.Publish(steadyB), v, steadyA)
	use(t, v, steadyA).wantWorking(t)
}

// The tests of a repair take no turn, as they mostly wait for its lease to run out.

func TestControllerKilledInARepair(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"repair.claimed", "repair.removed"} {
		t.Run(point, func(t *testing.T) {
			t.Parallel()
			old := use(t, create(t, block), steadyA)
			blockForAnHour(t, old.client)
			killControllerAt(t, point, func(doomed string) error { return old.Via(doomed).Unpublish(steadyA) })

			harness.WantCode(t, publishCall(old.Volume, steadyB)(harness.Within(t, deadline)), codes.Unavailable, "lengthen a blocklist entry")
			wantHolders(t, old.Volume, steadyA+":revoking")
			old.moveTo(t, steadyB).wantWorking(t)
		})
	}
}

// A controller stalls before it removes a short entry, and wakes when that entry guards the next holder.
func TestStalledRepairNeverLiftsAFence(t *testing.T) {
	t.Parallel()
	slow, old := startController(t, lab.Driver{}), use(t, create(t, block), steadyA)
	blockForAnHour(t, old.client)
	reached, resume := env.PauseAt(t, slow, "repair.claimed")
	// Were it to remove the entry, it would die before it could add it again.
	env.KillAt(t, slow, "repair.removed")
	late := inBackground(func() error { return old.Via(slow).Unpublish(steadyA) })
	reached()

	next := old.moveTo(t, steadyB)
	resume()
	harness.Must(t, <-late)
	wantFenced(t, old.Volume, old.client)
	wantNoWrite(t, old.pod)
	next.wantWorking(t)
}

// The lock here is as a controller's whose watch has lapsed, and the test writes that controller's row.
func TestControllerThatMissesAPing(t *testing.T) {
	t.Parallel()
	arrive := func(t *testing.T, lives bool) (*harness.Volume, foreigner) {
		takeTurn(t)
		v := create(t, block)
		client, pool := lockByHand(t, v), openPool(t, adminConn(t), "rbd")
		announce := func() error {
			row, err := json.Marshal(state.Connection{Address: entity.Address(client.address), Since: time.Now()})
			return errors.Join(err, pool.SetOmap("palisade.controllers", map[string][]byte{lab.ClusterID + "/" + client.address: row}))
		}
		harness.Must(t, announce())
		done := inBackground(func() (err error) {
			for ; lives && err == nil && t.Context().Err() == nil; time.Sleep(time.Second) {
				err = announce()
			}
			return err
		})
		t.Cleanup(func() { harness.Must(t, <-done) })
		return v, client
	}
	t.Run("is waited for while it lives", func(t *testing.T) {
		v, client := arrive(t, true)
		published := inBackground(func() error { return v.Publish(steadyA) })
		time.Sleep(3 * time.Second)
		client.leave()
		harness.Must(t, <-published)
		wantNotFenced(t, client.address)
	})
	for name, lives := range map[string]bool{"but not for ever": true, "nor when it is dead": false} {
		t.Run(name, func(t *testing.T) {
			v, client := arrive(t, lives)
			use(t, v, steadyA).wantWorking(t)
			wantFenced(t, v, client.address)
		})
	}
}
