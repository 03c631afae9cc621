//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/kube/schedule"
)

// trimming goes by the volume's own objects, as the tests beside it also write to the pool.
func (s *suite) trimming(t *testing.T) {
	s.run(t, pod{Name: "trimmed", Claim: "trimmed", Group: 4242}, claim{Name: "trimmed", Class: "trimmed"})
	image := s.kubectl(t, "get", "pvc/trimmed", "-o", "jsonpath={.spec.volumeName}")
	usedMiB := func() int {
		var usage struct {
			Images []struct {
				Used int `json:"used_size"`
			}
		}
		must(t, json.Unmarshal([]byte(s.inLabCeph(t, "rbd", "du", "--format=json", image)), &usage))
		return usage.Images[0].Used >> 20
	}
	s.expectOutput(t, "trimmed", "dd if=/dev/zero of=/data/big bs=1M count=48 conv=fsync 2>/dev/null; grep CapEff /proc/self/status",
		"CapEff:\t0000000000000000")
	full := usedMiB()
	s.shell(t, "trimmed", "rm /data/big; sync -f /data")
	eventually(t, func() error {
		if used := usedMiB(); used > full-36 {
			return fmt.Errorf("the image has %d MiB, and had %d with the file", used, full)
		}
		return nil
	})
}

func (s *suite) claimExceedsPool(t *testing.T) {
	s.create(t, claim{Name: "vast", Class: "trimmed", Size: "100Gi"})
	s.awaitEvent(t, "PersistentVolumeClaim/vast", "ExceedsPool", "(claim default/vast) has 100Gi, and pool rbd has only")
}

// scheduled returns the names of a claim's scheduled snapshots, the oldest first, and whether all of them are ready.
func (s *suite) scheduled(t *testing.T, claim string) (names []string, ready bool) {
	t.Helper()
	snapshots, err := s.api.ListSnapshots(t.Context(), "default", schedule.ClaimLabel)
	must(t, err)
	ready = true
	for _, snapshot := range snapshots {
		if snapshot.Spec.Source.Claim == claim && snapshot.DeletionTimestamp == nil {
			names, ready = append(names, snapshot.Name), ready && snapshot.Status.Ready
		}
	}
	slices.Sort(names)
	return names, ready
}

// awaitKept waits until a claim has exactly that many scheduled snapshots, all ready and later than the one named.
func (s *suite) awaitKept(t *testing.T, claim string, count int, after string) (names []string) {
	t.Helper()
	eventually(t, func() error {
		var ready bool
		if names, ready = s.scheduled(t, claim); !ready || len(names) != count || names[0] <= after {
			return fmt.Errorf("the snapshots are %q, want %d that are ready and after %q", names, count, after)
		}
		return nil
	})
	return names
}

func (s *suite) schedule(t *testing.T) {
	const object = "PersistentVolumeClaim/scheduled"
	annotate := func(annotations ...string) {
		s.kubectl(t, append([]string{"annotate", "--overwrite", "pvc/scheduled"}, annotations...)...)
	}
	s.create(t, claim{Name: "scheduled", Class: "trimmed"})
	annotate(schedule.ScheduleAnnotation+"=nightly", schedule.KeepAnnotation+"=1")
	s.awaitEvent(t, object, "BadAnnotation", `is "nightly"`, "cron lines")
	s.snapshot(t, "by-hand", "scheduled")

	annotate(schedule.ScheduleAnnotation + "=@every 15s")
	s.awaitEvent(t, object, "SnapshotPruned", "deleted snapshot scheduled-")
	annotate(schedule.ScheduleAnnotation + "=@yearly")
	s.awaitKept(t, "scheduled", 1, "")
	if all := s.kubectl(t, "get", "volumesnapshots", "-o", "name"); !strings.Contains(all, "/by-hand") {
		t.Errorf("the schedule deleted a snapshot that is not its own, and left:\n%s", all)
	}
	annotate(schedule.ScheduleAnnotation + "-")
}

// otherDefaultSnapshotClass expects the chart's class to yield to another default of the driver's.
func (s *suite) otherDefaultSnapshotClass(t *testing.T) {
	const annotation = "snapshot.storage.kubernetes.io/is-default-class"
	for driver, wantDefault := range map[string]bool{driverName: false, "example.com": true} {
		s.createManifest(t, `{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, driver: `+driver+`,
			deletionPolicy: Delete, metadata: {name: other, annotations: {`+annotation+`: "true"}}}`)
		rendered, err := s.changeValues("--dry-run=server")
		must(t, err)
		if strings.Contains(rendered, " "+annotation) != wantDefault {
			t.Errorf("beside a default class of %s, the chart's is the default = %t", driver, !wantDefault)
		}
		s.kubectl(t, "delete", "volumesnapshotclass/other")
	}
}
