//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// TestNoDeadEnd has the workloads and failures that the Kubernetes suite leaves out, and follows the advice of
// each Event about a held volume. It is a part of "make test-failover".
func TestNoDeadEnd(t *testing.T) {
	s := newSuite(t)
	s.runSteps(t, []step{
		{"Install", s.install},
		{"Workloads", s.workloads},
		{"DeadVolumes", s.deadVolumes},
		{"Released", s.released},
		{"ReleasedWithoutCeph", s.releasedWithoutCeph},
		{"Waiting", s.waiting},
		{"OutOfService", s.outOfService},
	}...)
}

func (s *suite) addSharedDisk(t *testing.T, name string) {
	t.Helper()
	file := filepath.Join(s.Dir, name)
	must(t, os.WriteFile(file, make([]byte, 1<<20), 0o600))
	out, err := exec.Command("losetup", "--find", "--show", file).Output()
	must(t, err)
	device := strings.TrimSpace(string(out))
	t.Cleanup(func() { must(t, exec.Command("losetup", "--detach", device).Run()) })
	s.create(t, sharedDisk{Name: name, Device: device})
}

// workloads cuts off a node with pods of every kind that failover tells apart.
func (s *suite) workloads(t *testing.T) {
	const podsMoved = `palisade_failovers_total{outcome="pod_moved"}`
	heir, victim := s.controllerNodes(t)
	s.gatherOn(t, victim)
	s.addSharedDisk(t, "vm-disk")
	moving := s.startOn(t, victim,
		writer{Name: "hasty", After: "4s"}, writer{Name: "misspelt", After: "soon"},
		writer{Name: "job", Kind: "Job"}, writer{Name: "deployment", Kind: "Deployment"}, writer{Name: "finalized", Kind: "Deployment"})
	held := s.startOn(t, victim,
		writer{Name: "patient"}, writer{Name: "held-job", Kind: "Job", OptOut: true},
		writer{Name: "tolerant", Toleration: "{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}"})
	reasons := []string{"claim patient asks for 1h", "has opted out", "without a limit"}
	vm := s.startOn(t, victim, writer{Name: "vm", OtherDisk: "vm-disk"})[0]
	s.kubectl(t, "annotate", "pvc/patient", "palisade.rbd.csi/failover-after=1h")
	finalized := s.kubectl(t, "get", "pods", "--selector=writer=finalized", "-o", "name")
	s.kubectl(t, "patch", finalized, "-p", `{"metadata": {"finalizers": ["example.com/kept"]}}`)
	s.awaitEvent(t, "Pod/misspelt-0", "BadAnnotation", `"soon"`, "waits 15s")
	s.prefer(t, heir)

	before, start := s.metric(t, "controller", heir, podsMoved), time.Now()
	must(t, victim.Cut())
	s.awaitFailover(t, victim, start)
	for _, w := range moving {
		s.report(t, "failover of "+w.Name, w.awaitMove(t, victim, start).Sub(start))
	}
	for i, w := range held {
		advice := s.awaitEvent(t, "PersistentVolumeClaim/"+w.Name, "FailoverHeld", reasons[i])
		if slices.ContainsFunc(w.journal(t), func(e entry) bool { return e.node != victim.Name }) {
			t.Fatalf("writer %s was moved", w.Name)
		}
		s.follow(t, advice)
	}
	for _, w := range held {
		w.awaitMove(t, victim, start)
	}
	s.awaitEvent(t, "Pod/vm-0", "FailoverHeld", `writable block volume "other"`, "bring the node back")
	if moved, want := int(s.metric(t, "controller", heir, podsMoved)-before), len(s.writers)+len(moving); moved != want {
		t.Errorf("%s rose by %d, for %d pods", podsMoved, moved, want)
	}
	s.kubectl(t, "patch", finalized, "-p", `{"metadata": {"finalizers": null}}`)
	must(t, victim.Heal())
	vm.awaitAckOn(t, victim, time.Now())
	vm.expectUndisturbed(t, start)
	s.removeWriters(t, slices.Concat(moving, held, []writer{vm})...)
	s.awaitReturn(t, victim)
}

func (s *suite) deadVolumes(t *testing.T) {
	node, other := s.controllerNodes(t)
	writers := s.startOn(t, node,
		writer{Name: "twice", Node: node.Name}, writer{Name: "dead-block", Block: true},
		writer{Name: "dead-job", Kind: "Job"}, writer{Name: "dead-deployment", Kind: "Deployment"}, writer{Name: "shut-down"})
	s.addSharedDisk(t, "dead-vm-disk")
	vm := s.startOn(t, node, writer{Name: "dead-vm", Kind: "Deployment", OtherDisk: "dead-vm-disk"})[0]
	s.prefer(t, other)
	start := time.Now()
	for _, w := range append([]writer{vm}, writers[:4]...) {
		must(t, killMapper(node, s.stagingOf(t, node, w)))
	}
	_, err := node.Run("xfs_io", "-x", "-c", "shutdown", s.stagingOf(t, node, writers[4]).StagingPath)
	must(t, err)
	for _, w := range writers {
		s.report(t, "a restart of "+w.Name, w.awaitRestart(t, start).Sub(start))
	}
	s.awaitEvent(t, "PersistentVolumeClaim/shut-down", "Evicted", "its filesystem has stopped")

	s.awaitEvent(t, "PersistentVolumeClaim/dead-vm", "EvictionHeld", "writable block volume", "scale its workload to zero")
	s.kubectl(t, "scale", "deployment/dead-vm", "--replicas=0")
	s.kubectl(t, "wait", "--for=delete", "--timeout=2m", "pods", "--selector=writer=dead-vm")
	s.kubectl(t, "scale", "deployment/dead-vm", "--replicas=1")
	vm.awaitRestart(t, start)

	start = time.Now()
	must(t, killMapper(node, s.stagingOf(t, node, writers[0])))
	s.awaitEvent(t, "PersistentVolumeClaim/twice", "EvictionHeld", "has died 2 times", "waits 30s")
	writers[0].awaitRestart(t, start)
	s.removeWriters(t, append(writers, vm)...)
	s.awaitWriters(t)
}

// released deletes each pod at once after the release, before its node has noticed.
func (s *suite) released(t *testing.T) {
	node, other := s.controllerNodes(t)
	writers := s.startOn(t, node,
		writer{Name: "same", Node: node.Name}, writer{Name: "same-block", Node: node.Name, Block: true},
		writer{Name: "same-deployment", Node: node.Name, Kind: "Deployment"}, writer{Name: "another"})
	s.prefer(t, other)
	start := time.Now()
	for _, w := range writers {
		s.expectPalisade(t, "release --yes default/"+w.Name, true, "Done")
		s.kubectl(t, "delete", "pods", "--selector=writer="+w.Name, "--wait=false")
	}
	for _, w := range writers {
		w.awaitRestart(t, start)
	}
	writers[3].awaitMove(t, node, start)
	s.awaitEvent(t, "PersistentVolumeClaim/same-deployment", "Regranted", node.Name)
	s.removeWriters(t, writers...)
}

// releasedWithoutCeph does as the runbook says for a node that is Ready and cannot unmount. Three pods have opted
// out, so nothing but the operator moves them, and the scheduler would rather put them back on that node.
func (s *suite) releasedWithoutCeph(t *testing.T) {
	heir, victim := s.controllerNodes(t)
	s.gatherOn(t, heir)
	writers := s.startOn(t, victim,
		writer{Name: "forced", OptOut: true}, writer{Name: "deleted", OptOut: true}, writer{Name: "advised", OptOut: true})
	// A claim that waits for its first consumer needs the scheduler, so these pods name their node only afterwards.
	pinned, start := s.startOn(t, victim, writer{Name: "named"}, writer{Name: "loyal"}), time.Now()
	for _, w := range pinned {
		s.kubectl(t, "patch", "statefulset/"+w.Name, "-p", `{"spec": {"template": {"spec": {"nodeName": "`+victim.Name+`"}}}}`)
		w.awaitRestart(t, start)
	}
	named, loyal := pinned[0], pinned[1]

	start = time.Now()
	must(t, s.cutFromCeph(victim))
	s.awaitEvent(t, "PersistentVolumeClaim/forced", "VolumeAbnormal", "sends no heartbeat")
	for _, w := range writers[:2] {
		s.follow(t, `"palisade release default/`+w.Name+`"`)
	}
	s.kubectl(t, "delete", "pod", writers[0].pod(), "--force")
	s.kubectl(t, "delete", "pod", writers[1].pod(), "--wait=false")
	s.follow(t, s.awaitEvent(t, "Pod/advised-0", "FailoverHeld", "has lost its link to Ceph", "has opted out"))
	for _, w := range writers {
		w.awaitMove(t, victim, start)
	}
	advice := s.awaitEvent(t, "Pod/"+named.pod(), "FailoverHeld", "in spite of its taint", "let the pod's template run on another")
	s.kubectl(t, "patch", "statefulset/named", "-p", `{"spec": {"template": {"spec": {"nodeName": null}}}}`)
	s.follow(t, advice)
	named.awaitMove(t, victim, start)
	s.awaitEvent(t, "Pod/"+loyal.pod(), "FailoverHeld", "in spite of its taint", "bring the node back")
	must(t, reconnectToCeph(victim))
	reconnected := time.Now()
	s.report(t, "a restart on a node that reaches Ceph again", loyal.awaitRestart(t, start).Sub(reconnected))
	s.removeWriters(t, append(writers, pinned...)...)
	s.awaitReturn(t, victim)
}

// waiting has a pod on another node wait for a volume, first of a live pod and then of a node whose plugin is down.
func (s *suite) waiting(t *testing.T) {
	other, holder := s.controllerNodes(t)
	s.gatherOn(t, other)
	contest := func(name string) {
		s.run(t, pod{Name: name, Claim: name, Node: holder.Name}, claim{Name: name})
		s.shell(t, name, "echo kept >/data/file; sync /data/file /data")
		s.create(t, pod{Name: name + "-waiter", Claim: name, Node: other.Name})
	}
	expectHandedOver := func(name string) {
		s.awaitPod(t, "default", name+"-waiter")
		s.expectOutput(t, name+"-waiter", "cat /data/file", "kept")
	}
	contest("live")
	s.follow(t, s.awaitEvent(t, "Pod/live-waiter", "VolumeHeld", "that node is alive"))
	expectHandedOver("live")

	contest("busy")
	s.holdMount(t, holder, "busy")
	s.kubectl(t, "delete", "pod", "busy")
	s.follow(t, s.awaitEvent(t, "Pod/busy-waiter", "VolumeHeld", "wait for it to unmount"))
	expectHandedOver("busy")

	s.prefer(t, other)
	contest("orphan")
	s.stopPlugin(t, holder)
	s.kubectl(t, "delete", "pod", "orphan", "--wait=false")
	s.follow(t, s.awaitEvent(t, "Pod/orphan-waiter", "VolumeHeld", "plugin is down"))
	expectHandedOver("orphan")
	s.startPlugin(t, holder)

	contest("silent")
	must(t, holder.Stop("kubelet"))
	s.kubectl(t, "delete", "pod", "silent", "--wait=false")
	s.follow(t, s.awaitEvent(t, "Pod/silent-waiter", "VolumeHeld", "not answering"))
	expectHandedOver("silent")
	must(t, holder.Start("kubelet"))
	s.awaitReturn(t, holder)
}

// holdMount starts a process on the node that keeps a claim's filesystem from being unmounted, until it has stopped.
func (s *suite) holdMount(t *testing.T, node *cluster.Host, claim string) {
	t.Helper()
	path := s.stagingOf(t, node, writer{Name: claim}).StagingPath
	_, err := node.Run("sh", "-c", `cd "$0" && setsid -f sh -c 'while sleep 1 && touch busy; do :; done' </dev/null >/dev/null 2>&1`, path)
	must(t, err)
}

// outOfService takes the way out that is offered where failover may not act at all.
func (s *suite) outOfService(t *testing.T) {
	s.helm(t, withLab, "--set=failover.enabled=false")
	s.awaitRollout(t)
	heir, victim := s.controllerNodes(t)
	s.gatherOn(t, victim)
	s.prefer(t, heir)
	start := time.Now()
	must(t, victim.Kill())
	s.follow(t, s.awaitEvent(t, "Pod/files-0", "FailoverHeld", "failover is turned off"))
	for _, w := range s.writers {
		w.awaitMove(t, victim, start)
	}
}
