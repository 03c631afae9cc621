package admin_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestAnUnreadablePoolLeavesTheRestListed(t *testing.T) {
	readable := blockVolume(t)
	hidden := env.Create(t, harness.Claim{Parameters: map[string]string{"pool": "rbd-a"}})
	pod := readable.Attach(node1)
	harness.Must(t, hidden.Publish(node2))
	var snapshots []string
	for _, v := range []*harness.Volume{readable, hidden} {
		snapshot, err := v.Snapshot(harness.Name("snapshot"))
		harness.Must(t, err)
		snapshots = append(snapshots, snapshot.GetSnapshotId())
		t.Cleanup(func() {
			request := &csi.DeleteSnapshotRequest{SnapshotId: snapshot.GetSnapshotId()}
			_, err := env.Controller().DeleteSnapshot(harness.Context(t), request)
			harness.Must(t, err)
		})
	}
	key, err := env.NewKey(harness.Context(t), "one-pool", lab.MonCaps, lab.OSDCaps("rbd"))
	harness.Must(t, err)
	as := "--credentials-dir=" + credentials(t, key)

	palisade(t, "status", as).want(0, readable.Image(), hidden.ID(), "AccessDenied", "read rbd-a/", node2)
	palisade(t, "who", imageName(readable), as).want(0, node1)
	palisade(t, "who", imageName(hidden), as).want(denied, "read rbd-a/")
	palisade(t, "doctor", as).want(unwell, "cannot write to pool rbd-a", "pool rbd keeps one copy", "read rbd-a/")

	env.Extra(t, lab.Driver{Name: "one-pool", Key: key, Args: []string{"--http-address="}})
	controller, ctx := env.ControllerAt("one-pool"), harness.Context(t)
	volumes, err := controller.ListVolumes(ctx, &csi.ListVolumesRequest{})
	harness.Must(t, err)
	published := map[string][]string{}
	for _, entry := range volumes.GetEntries() {
		published[entry.GetVolume().GetVolumeId()] = entry.GetStatus().GetPublishedNodeIds()
	}
	if !slices.Equal(published[hidden.ID()], []string{node2}) ||
		!slices.Equal(published[readable.ID()], []string{node1}) {
		t.Errorf("ListVolumes gave %v", published)
	}
	listed, err := controller.ListSnapshots(ctx, &csi.ListSnapshotsRequest{})
	harness.Must(t, err)
	if got := listed.GetEntries(); len(got) != 1 || got[0].GetSnapshot().GetSnapshotId() != snapshots[0] {
		t.Errorf("ListSnapshots gave %v, want %s alone", got, snapshots[0])
	}
	health, err := controller.ControllerListVolumeHealth(ctx, &csi.ControllerListVolumeHealthRequest{})
	harness.Must(t, err)
	if got := fmt.Sprint(health); len(health.GetEntries()) != len(published) || !strings.Contains(got, "AccessDenied") {
		t.Errorf("ControllerListVolumeHealth gave %s", got)
	}

	palisade(t, "fence", node1, "--yes", as).want(refused, "may still hold", hidden.ID())
	wantFenced(t, pod)
}

func TestAClusterThatIsDownLeavesTheRestListed(t *testing.T) {
	t.Parallel()
	const form = `[{"clusterID":"near","monitors":["10.0.0.1"],"rbd":{"radosNamespace":"two-clusters"}},
		{"clusterID":"unused","monitors":[]},
		{"clusterID":"far","monitors":[%q],"rbd":{"radosNamespace":"two-clusters"}}]`
	file := readableByAll(t, fmt.Sprintf(form, "10.0.0.1"))
	env.Extra(t, lab.Driver{Name: "two-clusters", Args: []string{"--cluster-file=" + file}})
	create := func(cluster string) *harness.Volume {
		class := map[string]string{"clusterID": cluster}
		return env.Create(t, harness.Claim{Controller: "two-clusters", Parameters: class})
	}
	near, far, farToo := create("near"), create("far"), create("far")

	down := "--cluster-file=" + readableByAll(t, fmt.Sprintf(form, "10.0.0.1:6790"))
	palisade(t, "status", down).want(0, near.Image(), far.ID(), farToo.ID(), "CephUnreachable", `cluster "far"`)
	palisade(t, "doctor", down).want(unwell, `cluster "far"`, "can fence, and write to rbd", "cannot be reached",
		`"unused" has no monitors`)

	awaitClaimed := func(cluster string, want int64) {
		series := fmt.Sprintf(`palisade_pool_claimed_bytes{ceph_cluster=%q,pool="rbd"}`, cluster)
		harness.Eventually(t, series, func() error {
			if got := scrape(t, clientHost)[series]; got != float64(want) {
				return fmt.Errorf("%.0f bytes are claimed, want %d", got, want)
			}
			return nil
		})
	}
	// Both clusters are one Ceph, so their pool is listed once, under the first name.
	awaitClaimed("far", 3*64*harness.MiB)
	harness.Must(t, os.WriteFile(file, fmt.Appendf(nil, form, "10.0.0.1:6790"), 0))
	defer func() { harness.Must(t, os.WriteFile(file, fmt.Appendf(nil, form, "10.0.0.1"), 0)) }()
	awaitClaimed("near", 64*harness.MiB)
}
