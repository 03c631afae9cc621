package admin_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestFenceThenPrune(t *testing.T) {
	first, second, bystander := blockVolume(t), blockVolume(t), blockVolume(t)
	pods, other := []*harness.Pod{first.Attach(node2), second.Attach(node2)}, bystander.Attach(node1)
	firstClient, secondClient, otherClient := clientOn(first, node2), clientOn(second, node2), clientOn(bystander, node1)
	palisade(t, "fence", node2, "--dry-run").want(0, firstClient, secondClient).wantNo(otherClient)
	palisade(t, "forget", node2, "--yes").want(refused, "is alive")
	data := pods[0].Fill(0)

	palisade(t, "fence", node2, "--yes", "--reason=rack 4").want(0, "Done.", "kubectl cordon node-2")
	for _, pod := range pods {
		wantFenced(t, pod)
	}
	other.Fill(0)
	first.Attach(node1).Want(0, data)
	palisade(t, "release", bystander.ID(), "--yes").want(0)
	if !slices.ContainsFunc(report[admin.Ledger](t, "fences").Fences, func(f admin.Fence) bool {
		return string(f.Client) == secondClient && f.Node == node2 && f.Volume == second.Image() && f.Blocklist == admin.Listed && !f.Gone && strings.HasSuffix(f.Reason, "rack 4")
	}) {
		t.Fatalf("the ledger lacks %s", secondClient)
	}
	palisade(t, "fences", "--prune", "--yes").want(0).wantNo(firstClient)

	env.Break(t, lab.Kill, node2)
	env.Break(t, lab.Restart, node2)
	palisade(t, "fences", "--prune", "--dry-run").want(0, firstClient, secondClient).wantNo(otherClient)
	wantBlocklisted(t, map[string]bool{firstClient: true, secondClient: true})
	palisade(t, "fences", "--prune", "--yes").want(0, "Done.")
	wantBlocklisted(t, map[string]bool{firstClient: false, secondClient: false, otherClient: true})
	palisade(t, "fences").want(0, otherClient).wantNo(firstClient)
}

func TestPruneDropsOnlyBlocklistedConnections(t *testing.T) {
	connections := func() []string {
		return strings.Fields(env.Run(t, "rados", "--pool=rbd", "listomapkeys", "palisade.controllers"))
	}
	blockVolume(t)
	dead := connections()
	for _, key := range dead {
		env.Run(t, "ceph", "osd", "blocklist", "add", strings.TrimPrefix(key, "lab/"), "100000000")
	}
	blockVolume(t) // on a new connection
	alive := slices.DeleteFunc(connections(), func(key string) bool { return slices.Contains(dead, key) })
	// A dead connection is kept until the controller has taken over any purge that it had begun.
	harness.Eventually(t, "only the live connection to be left", func() error {
		palisade(t, "fences", "--prune", "--yes").want(0)
		if got := connections(); len(alive) == 0 || !slices.Equal(got, alive) {
			return fmt.Errorf("%v are on record, want %v", got, alive)
		}
		return nil
	})
}

func TestForget(t *testing.T) {
	t.Parallel()
	old := lab.Driver{Name: "old", Node: true, Args: []string{"--http-address="}}
	env.Extra(t, old)
	v := blockVolume(t)
	harness.Must(t, v.Publish(old.Name))
	harness.Must(t, v.Stage(old.Name))
	client := clientOn(v, old.Name)
	harness.Must(t, env.StopDriver(harness.Context(t), old.Name))
	harness.Eventually(t, "the node to count as silent", func() error {
		if who := report[admin.Who](t, "who", v.ID()); who.Holders[0].Alive {
			return fmt.Errorf("it is %+v", who.Holders[0])
		}
		return nil
	})

	palisade(t, "forget", old.Name, "--yes").want(0, "Done.")
	wantBlocklisted(t, map[string]bool{client: true})
	if holders := v.Record().Holders; len(holders) > 0 {
		t.Fatalf("the volume still has the holders %+v", holders)
	}
	harness.WantCode(t, v.Publish(old.Name), codes.NotFound, "unknown")
	palisade(t, "forget", old.Name, "--yes").want(notFound)
	v.Attach(node1).Fill(0)

	// A node that comes back after all finds that it holds nothing.
	harness.Must(t, env.StartDriver(harness.Context(t), old))
	harness.Must(t, env.AwaitReady(harness.Context(t), old.Name))
	env.Conn(old.Name).ResetConnectBackoff()
	harness.WantCode(t, v.Stage(old.Name), codes.FailedPrecondition)
}
