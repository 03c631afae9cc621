//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

func (b *bundled) localVolumes(t *testing.T) {
	b.change(t, withLocal)
	b.awaitRollout(t)
	// Both would rather run on node-3, which has room only for the small one.
	b.prefer(t, b.nodes[2])
	eventually(t, func() error {
		known := b.kubectl(t, "get", "csistoragecapacities", "-n", system, "-o",
			`jsonpath={.items[?(@.storageClassName=="palisade-local")].capacity}`)
		if sizes := strings.Fields(known); len(sizes) != 3 || slices.Contains(sizes, "0") {
			return fmt.Errorf("the scheduler knows of the room %q", sizes)
		}
		return nil
	})
	start := time.Now()
	small := b.startWriter(t, claim{Name: "small", Class: "palisade-local"}, false)
	large := b.startWriter(t, claim{Name: "large", Class: "palisade-local", Size: "30Gi"}, false)
	small.awaitAckOn(t, b.nodes[2], start)
	large.awaitAckOn(t, b.nodes[0], start)
	b.expectLocalTo(t, small.Name, "node-3")
	b.expectLocalTo(t, large.Name, "node-1")

	b.prefer(t, b.nodes[1])
	start = time.Now()
	b.kubectl(t, "delete", "pod/"+small.pod(), "pod/"+large.pod())
	for w, node := range map[writer]*cluster.Host{small: b.nodes[2], large: b.nodes[0]} {
		w.awaitAckOn(t, node, w.awaitRestart(t, start))
	}

	// In older releases of Ceph, a pool of one copy never served again once its read lease had run out.
	b.freezeBriefly(t, "ceph-osd")
	large.awaitAck(t, time.Now().Add(time.Second))
	b.removeWriters(t, small, large)
}

// expectLocalTo checks that a claim's PV is pinned to the node, and that its pool has only that node's OSDs.
func (s *suite) expectLocalTo(t *testing.T, claimName, node string) {
	t.Helper()
	pv, err := s.api.Volumes.Get(t.Context(), s.kubectl(t, "get", "pvc/"+claimName, "-o", "jsonpath={.spec.volumeName}"))
	must(t, err)
	terms, pool := pv.Spec.NodeAffinity.Required.NodeSelectorTerms, pv.Spec.CSI.VolumeAttributes["pool"]
	if len(terms) != 1 || !slices.Equal(terms[0].MatchExpressions[0].Values, []string{node}) || pool != "local-"+node {
		t.Fatalf("the volume of %s is in pool %q with the affinity %v, and not local to %s", claimName, pool, terms, node)
	}
	own := strings.Fields(s.inLabCeph(t, "ceph", "osd", "ls-tree", node))
	var listing struct {
		Groups []struct{ Acting []int } `json:"pg_stats"`
	}
	must(t, json.Unmarshal([]byte(s.inLabCeph(t, "ceph", "pg", "ls-by-pool", pool, "--format=json")), &listing))
	for _, group := range listing.Groups {
		if len(group.Acting) != 1 || !slices.Contains(own, strconv.Itoa(group.Acting[0])) {
			t.Fatalf("pool %s has data on the OSDs %v, and %s has %v", pool, group.Acting, node, own)
		}
	}
	if len(listing.Groups) == 0 {
		t.Fatalf("pool %s has no placement group", pool)
	}
}
