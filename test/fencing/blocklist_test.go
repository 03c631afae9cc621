package fencing

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// Ceph keeps an entry's first expiry, and still reports the new one.
func TestFenceLastsYearsWhenCephHadListedTheClientForAnHour(t *testing.T) {
	takeTurn(t)
	old := use(t, create(t, ext4), steadyA)
	blockForAnHour(t, old.client)
	harness.Must(t, old.Unpublish(steadyA))
	wantFenced(t, old.Volume, old.client)
	old.moveTo(t, steadyB).wantWorking(t)
}

func TestKeyThatMayNotBlocklistFailsClosed(t *testing.T) {
	weak := startController(t, lab.Driver{Key: newKey(t, "allow r")})
	old := use(t, create(t, block), steadyA)
	// The lab's controllers would add the entry from the ledger, so they are stopped, and this test runs alone.
	signalControllers := func(kind lab.FaultKind) {
		for _, controller := range env.ControllerNames() {
			env.Break(t, kind, controller)
		}
	}
	signalControllers(lab.Freeze)
	defer signalControllers(lab.Thaw)

	for range 2 {
		harness.WantCode(t, old.Via(weak).Unpublish(steadyA), codes.PermissionDenied, lab.MonCaps, old.client)
	}
	wantClosed(t, old, weak)
	old.wantWorking(t)

	key, err := env.Key(lab.Controller)
	harness.Must(t, err)
	harness.Must(t, env.SetKey(weak, key))
	harness.Must(t, old.Via(weak).Unpublish(steadyA))
	signalControllers(lab.Thaw)
	old.moveTo(t, steadyB).wantWorking(t)
}

func TestKeyThatMayNotRemoveFailsClosedOnAShortEntry(t *testing.T) {
	takeTurn(t)
	weak := startController(t, lab.Driver{Key: newKey(t, "profile rbd")})
	first := use(t, create(t, block), steadyB)
	harness.Must(t, first.Via(weak).Unpublish(steadyB))
	old := first.moveTo(t, steadyA)

	blockForAnHour(t, old.client)
	for range 2 {
		harness.WantCode(t, old.Via(weak).Unpublish(steadyA), codes.PermissionDenied, lab.MonCaps, old.client)
	}
	wantClosed(t, old, weak)
	if left := listedFor(t, old.client); left <= 0 || left > time.Hour {
		t.Fatalf("the client is listed for %s, want its hour left as it was", left)
	}
	old.moveTo(t, steadyB).wantWorking(t)
}

// wantClosed checks that a controller which cannot confirm a fence gives the volume to nobody.
func wantClosed(t *testing.T, old inUse, weak string) {
	t.Helper()
	node := old.pod.Node.Name
	for _, err := range []error{old.Via(weak).Publish(steadyB), old.Via(weak).Publish(node), old.Via(weak).Delete()} {
		harness.WantCode(t, err, codes.PermissionDenied, lab.MonCaps, "stays closed")
	}
	harness.WantCode(t, old.Stage(steadyB), codes.FailedPrecondition)
	wantHolders(t, old.Volume, node+":revoking")
}

func TestEntryRemovedFromTheBlocklistIsPutBack(t *testing.T) {
	takeTurn(t)
	old := use(t, create(t, block), steadyA)
	harness.Must(t, old.Unpublish(steadyA))
	wantInLedger(t, old.Volume, old.client, steadyA)
	old.pod.Detach()
	// The ledger outlives the volume.
	harness.Must(t, old.Delete())

	// By the second time the controller has read this row, so only the OSD map has changed.
	for range 2 {
		monCommand(t, map[string]string{"prefix": "osd blocklist", "blocklistop": "rm", "addr": old.client})
		harness.Eventually(t, "the entry to be put back", func() error {
			if left := listedFor(t, old.client); left < years {
				return fmt.Errorf("it is listed for %s", left)
			}
			return nil
		})
	}
}

func TestBlocklistedControllerReconnects(t *testing.T) {
	t.Parallel()
	for _, connection := range []string{"control", "maintenance"} {
		t.Run(connection, func(t *testing.T) {
			takeTurn(t)
			key := newKey(t, lab.MonCaps)
			claim := claimOf(block, harness.RWO)
			claim.Controller = startController(t, lab.Driver{Key: key})
			old := use(t, env.Create(t, claim), steadyA)

			// Each call is the first after a blocklisting, and must succeed at its first try.
			for _, call := range []func() error{
				func() error { return errorOf(env.TryCreate(t, claim)) },
				func() error { return old.Expand(32 * harness.MiB) },
				func() error { return old.Unpublish(steadyA) },
			} {
				blocked := 0
				maintenance := omapOf(t, openPool(t, adminConn(t), "rbd"), "palisade.controllers")
				for _, client := range connectionsOf(t, key.UserID) {
					if _, listed := maintenance[lab.ClusterID+"/"+client]; listed == (connection == "maintenance") && listedFor(t, client) == 0 {
						blockForAnHour(t, client)
						blocked++
					}
				}
				if blocked == 0 {
					t.Fatalf("the controller has no %s connection", connection)
				}
				harness.Must(t, call())
			}
			old.moveTo(t, steadyB).wantWorking(t)
		})
	}
}

func TestBlocklistedNodePluginReconnects(t *testing.T) {
	node := borrowNode(t)
	bystander := use(t, create(t, block), node)
	plugin := slices.DeleteFunc(connectionsOf(t, lab.NodeUser), func(client string) bool {
		return !onHost(client, node) || client == bystander.client || listedFor(t, client) != 0
	})
	if len(plugin) == 0 {
		t.Fatal("the plugin has no connection")
	}
	for _, client := range plugin {
		blockForAnHour(t, client)
	}
	use(t, create(t, block), node).wantWorking(t)
	bystander.wantWorking(t)
}
