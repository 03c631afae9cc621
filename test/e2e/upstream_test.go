//go:build e2e

package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"text/template"

	"golang.org/x/sys/unix"
)

var (
	upstreamFocus = flag.String("focus", "", "run only the upstream specs that match this regular expression, and count none")
	upstreamClass = flag.String("class", "", "run the upstream specs for only one kind of class: rbd or cephfs")
)

const (
	upstreamSpecs = `External.Storage`
	// podlessSpecs start no pod, so they need a class that binds at once.
	podlessSpecs = `volume-modify-stress`
	// mountedGrowthSpecs grow the class's filesystem while it is mounted.
	mountedGrowthSpecs = `\(default fs\).*(should resize volume when PVC is edited|should support expansion of pvcs)`

	needsSSH       = "left out: restarts the kubelet through SSH and systemd"
	needsPopulator = "left out: pulls the images of a volume populator"
)

// leftOutSpecs matches the specs that the suite's machines cannot run, by the reason.
var leftOutSpecs = map[string]*regexp.Regexp{
	needsSSH:       regexp.MustCompile(`\[Disruptive\]`),
	needsPopulator: regexp.MustCompile(`\(default fs\).*with any volume data source`),
}

// upstreamSkips are the reasons for which specs may be skipped, and how many are for each.
var upstreamSkips = map[string]int{
	needsSSH:       24,
	needsPopulator: 1,

	// What Palisade does not offer.
	`Driver "palisade.rbd.csi" does not support volume type "CSIInlineVolume" - skipping`: 5,
	`Driver palisade.rbd.csi does not support volume limits`:                              2,
	`Driver palisade.rbd.csi doesn't publish storage capacity -- skipping`:                1,
	`Driver palisade.rbd.csi doesn't support ext3 -- skipping`:                            2,
	`Driver palisade.rbd.csi doesn't support ntfs -- skipping`:                            48,

	// What these tests can do only with a driver that is built into them.
	`Driver "palisade.rbd.csi" does not support group snapshots - skipping`:                2,
	`Driver "palisade.rbd.csi" does not support volume type "InlineVolume" - skipping`:     27,
	`Driver "palisade.rbd.csi" does not support volume type "PreprovisionedPV" - skipping`: 50,

	// Speed belongs to the benchmarks.
	`Driver palisade.rbd.csi doesn't specify performance test options -- skipping`: 2,
	// The cluster has one Ceph, and so one value for the topology key.
	`Not enough topologies in cluster -- skipping`: 2,

	// Specs that are not for their test pattern, or not for a driver with topology.
	`Driver "palisade.rbd.csi" does not support snapshots - skipping`:                  1,
	`Filesystem volume case should be covered by block volume case -- skipping`:        2,
	`Suite "volumeLimits" does not support GenericEphemeralVolume`:                     2,
	`VolumeBindingMode immediate is not compatible with a multi-topology environment.`: 4,
	`volume type "DynamicPV" is not ephemeral`:                                         4,
	`volume type "GenericEphemeralVolume" is ephemeral`:                                2,
	`Multiple generic ephemeral volumes with immediate binding may cause pod startup failures ` +
		`when the volumes get created in separate topology segments.`: 1,
}

// rbdOutcomes and cephFSOutcomes come on top of upstreamSkips.
var rbdOutcomes = map[string]int{
	"passed": 122,
	// On RBD, ReadWriteMany is for raw block alone, which a driver's definition cannot say.
	`Driver palisade.rbd.csi doesn't support RWX -- skipping`: 4,

	// Specs that are not for raw block.
	`Block volumes do not support mount options - skipping`: 1,
	`Test for Block volumes is not implemented - skipping`:  1,
	`Test is not valid for Block volume mode - skipping`:    1,
	`raw block volumes cannot be read-only`:                 1,
	`skipping multiple PV mount test for block mode`:        1,
}

var cephFSOutcomes = map[string]int{
	"passed": 64,
	// CephFS has no block device, no other filesystem, and no I/O limits.
	`Driver "palisade.rbd.csi" does not provide raw block - skipping`:              9,
	`Driver "palisade.rbd.csi" does not support block volume mode - skipping`:      12,
	`Driver palisade.rbd.csi doesn't support Block -- skipping`:                    18,
	`Driver palisade.rbd.csi doesn't support ext4 -- skipping`:                     11,
	`Driver palisade.rbd.csi doesn't support xfs -- skipping`:                      11,
	`Driver "palisade.rbd.csi" has no configured VolumeAttributesClass - skipping`: 7,

	`Driver "palisade.rbd.csi" does not support volume type "PreprovisionedPV" - skipping`: 1,
}

// TestUpstreamStorage runs Kubernetes' own tests for external storage drivers, which the module in ./upstream builds.
func TestUpstreamStorage(t *testing.T) {
	if !slices.Contains([]string{"", "rbd", "cephfs"}, *upstreamClass) {
		t.Fatalf("-class is %q: allowed are rbd and cephfs", *upstreamClass)
	}
	s := newSuite(t)
	steps := []step{{"Install", s.installForUpstream}}
	if *upstreamClass != "cephfs" {
		steps = append(steps, step{"RBD", s.upstreamOnRBD})
	}
	if *upstreamClass != "rbd" {
		steps = append(steps, step{"CephFS", s.upstreamOnCephFS})
	}
	s.runSteps(t, steps...)
}

func (s *suite) installForUpstream(t *testing.T) {
	for _, node := range s.nodes {
		must(t, node.Import("upstream-shell", "upstream-agnhost"))
	}
	s.installSnapshotController(t)
	s.helm(t, withLab)
	s.kubectl(t, "create", "-f", "testdata/classes.yaml", "-f", "testdata/cephfs.yaml")
	s.awaitRollout(t)
}

// TestUpstreamOnOwnCeph runs the specs of a CephFS class with ceph-fuse, on a Ceph that is not the chart's.
func TestUpstreamOnOwnCeph(t *testing.T) {
	s := newSuite(t)
	s.runSteps(t, step{"Install", func(t *testing.T) {
		for _, node := range s.nodes {
			must(t, node.Import("upstream-shell", "upstream-agnhost"))
		}
		s.installWithCephFSClass(t, "fuse")
	}}, step{"CephFS", s.upstreamOnCephFS})
}

// TestUpstreamOnGuests runs the specs of a CephFS class with the kernel's client.
func TestUpstreamOnGuests(t *testing.T) {
	s := newSuite(t)
	s.runSteps(t, step{"Install", s.installOnGuests}, step{"CephFS", s.upstreamOnCephFS})
}

// installWithCephFSClass takes Ceph 20 from the chart, whose keys the guests' kernel can load.
func (s *suite) installWithCephFSClass(t *testing.T, mounter string) {
	s.installSnapshotController(t)
	s.kubectl(t, "create", "namespace", system)
	filesystem, values := "shared", []string{withLab}
	if *cephRelease != "20" {
		filesystem, values = "myfs", []string{s.startOwnCeph(t), s.addFilesystem(t)}
	}
	s.helm(t, append(values, "--set=node.mounter=auto")...)
	s.awaitRollout(t)
	s.createManifest(t, `{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: cephfs}, provisioner: `+driverName+`,
		allowVolumeExpansion: true, volumeBindingMode: WaitForFirstConsumer, parameters: {fsName: `+filesystem+`, mounter: `+mounter+`}}`)
}

// installOnGuests leaves two QEMU guests as the only nodes that take pods.
func (s *suite) installOnGuests(t *testing.T) {
	s.installWithCephFSClass(t, "kernel")
	for range 2 {
		s.joinGuest(t, "palisade", "upstream-shell", "upstream-agnhost")
	}
	for _, node := range s.nodes {
		s.kubectl(t, "cordon", node.Name)
	}
	s.kubectl(t, "rollout", "status", "-n", system, "daemonset/palisade-node")
}

func (s *suite) upstreamOnRBD(t *testing.T) {
	if *upstreamFocus != "" {
		t.Log(s.runUpstream(t, "palisade", *upstreamFocus))
		return
	}
	// The chart's class is ext4 and waits for a pod. The class "xfs" binds at once.
	onXFS := podlessSpecs
	if !canGrowMountedExt4(t) {
		s.figures = append(s.figures, "Root lacks CAP_SYS_RESOURCE here, so the specs that grow a mounted filesystem ran on XFS.")
		onXFS += "|" + mountedGrowthSpecs
	}
	outcomes := s.runUpstream(t, "palisade", "", onXFS)
	for outcome, count := range s.runUpstream(t, "xfs", onXFS) {
		outcomes[outcome] += count
	}
	s.expectOutcomes(t, outcomes, rbdOutcomes)
}

func (s *suite) upstreamOnCephFS(t *testing.T) {
	outcomes := s.runUpstream(t, "cephfs", *upstreamFocus)
	if *upstreamFocus != "" {
		t.Log(outcomes)
		return
	}
	s.expectOutcomes(t, outcomes, cephFSOutcomes)
}

func (s *suite) expectOutcomes(t *testing.T, outcomes, ofClass map[string]int) {
	want := maps.Clone(upstreamSkips)
	for outcome, count := range ofClass {
		want[outcome] += count
	}
	s.figures = append(s.figures, t.Name())
	for _, outcome := range slices.Sorted(maps.Keys(outcomes)) {
		s.figures = append(s.figures, fmt.Sprintf("%4d  %s", outcomes[outcome], outcome))
	}
	if !maps.Equal(outcomes, want) {
		t.Errorf("the specs' outcomes are\n%v\nand not\n%v", outcomes, want)
	}
}

func canGrowMountedExt4(t *testing.T) bool {
	has, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	must(t, err)
	return has == 1
}

// runUpstream runs the specs that match focus and none of leaveOut, on copies of a StorageClass.
// It returns how many had each outcome.
func (s *suite) runUpstream(t *testing.T, class, focus string, leaveOut ...string) map[string]int {
	definition, report := filepath.Join(s.Dir, class+"-driver.yaml"), class+"-report.json"
	var text strings.Builder
	must(t, template.Must(template.ParseFiles("testdata/upstream.yaml")).Execute(&text, class))
	must(t, os.WriteFile(definition, []byte(text.String()), 0o600))

	procs := "--procs=6"
	if len(s.stopGuests) > 0 { // an emulated kubelet starts pods slowly, and the specs have time limits
		procs = "--procs=3"
	}
	arguments := []string{procs, "--no-color", "--silence-skips", "--timeout=90m", "--output-dir=" + s.Dir, "--json-report=" + report,
		"--focus=" + upstreamSpecs + ".*(" + focus + ")"}
	for _, pattern := range leftOutSpecs {
		leaveOut = append(leaveOut, pattern.String())
	}
	for _, pattern := range leaveOut {
		arguments = append(arguments, "--skip="+pattern)
	}
	programs := filepath.Join(s.cache, "upstream")
	ginkgo := exec.CommandContext(t.Context(), filepath.Join(programs, "ginkgo"), append(arguments, filepath.Join(programs, "storage.test"), "--",
		"-storage.testdriver="+definition, "-kubeconfig="+s.Kubeconfig(), "-provider=skeleton",
		"-kubectl-path="+filepath.Join(s.cache, "kubernetes", "bin", "kubectl"))...)
	ginkgo.Env = append(os.Environ(), "HOME="+s.Dir)
	ginkgo.Stdout, ginkgo.Stderr = os.Stdout, os.Stderr
	if err := ginkgo.Run(); err != nil {
		t.Errorf("ginkgo: %v", err)
	}
	return countOutcomes(t, filepath.Join(s.Dir, report), focus == "")
}

// countOutcomes reads Ginkgo's report. The outcome of a skipped spec is its reason.
func countOutcomes(t *testing.T, report string, countLeftOut bool) map[string]int {
	text, err := os.ReadFile(report)
	must(t, err)
	var suites []struct {
		SpecReports []struct {
			ContainerHierarchyTexts []string
			LeafNodeText, State     string
			Failure                 struct{ Message string }
		}
	}
	must(t, json.Unmarshal(text, &suites))
	outcomes := map[string]int{}
	for _, spec := range suites[0].SpecReports {
		name := strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")
		switch {
		case !strings.HasPrefix(name, "External Storage"):
		case spec.State != "skipped":
			outcomes[spec.State]++
		case spec.Failure.Message != "":
			outcomes[spec.Failure.Message]++
		case countLeftOut:
			for reason, pattern := range leftOutSpecs {
				if pattern.MatchString(name) {
					outcomes[reason]++
				}
			}
		}
	}
	return outcomes
}
