package failover

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

func TestWhenANodeIsDead(t *testing.T) {
	check(t, []decision{
		{"healthy", func(*world) {}, nil},
		{"all silent", func(w *world) { w.killFor("a", 15) }, moved},
		{"not yet", func(w *world) { w.killFor("a", 14) }, nil},
		{"just after a blip of 10 s", func(w *world) { w.silent("a", 24, 17) }, nil},
		{"out of the controller's reach, but not of Ceph's", func(w *world) { w.unplug("a", 20, 1, 20) }, nil},
		{"nor of the API server's", func(w *world) { w.unplug("a", 3, 20, 20) }, nil},
		{"with its plugin down before", func(w *world) { w.unplug("a", 15, 300, 15) }, moved},
		{"a connection lost while its plugin is down", func(w *world) { w.After = ShortestSilence; w.unplug("a", 9, 20, 5) }, nil},
		{"a kubelet restart while its plugin is down", func(w *world) { w.silent("a", 45, 300) }, nil},
		{"behind a firewall", func(w *world) { w.unplug("a", 20, 20, 600) }, moved},
		{"behind a firewall, just after a blip", func(w *world) { w.unplug("a", 24, 17, 600) }, nil},
		{"never in reach", func(w *world) { w.unplug("a", 20, 20, 0) }, moved},
		{"never in reach, with its plugin down before", func(w *world) { w.unplug("a", 45, 300, 0) }, nil},
		{"a longer Lease is overdue later", func(w *world) { w.unplug("a", 20, 20, 0); w.node("a").LeaseDuration = 2 * time.Minute }, nil},
		{"with the API server that the controller used", func(w *world) { w.killFor("a", 60); w.node("a").LeaseSilent = seconds(15) }, moved},
		{"cordon", func(w *world) { w.node("a").Spec.Unschedulable = true }, nil},
		{"a dead node with no volume is left alone", func(w *world) { w.kill("b"); w.addPod("web", "b") }, nil},
	})
}

func TestWhenANodeHasLostCeph(t *testing.T) {
	addReader := func(w *world) { w.addVolume("books", "a"); w.addPod("reader", "a", "books") }
	check(t, []decision{
		{"for a minute", func(w *world) { w.cutFromCeph(60) }, moved},
		{"not yet", func(w *world) { w.cutFromCeph(59) }, nil},
		{"a plugin that is down", func(w *world) { w.silent("a", 1, 600); w.watch("data", record.WatchAlive) }, nil},
		{"watches that cannot be read", func(w *world) { w.silent("a", 1, 600) }, nil},
		{"a lapse seen once", func(w *world) {
			w.silent("a", 1, 60)
			w.state("data", func(s *VolumeState) { s.Watch = record.WatchLapsed })
		}, nil},
		{"and so have most", func(w *world) { w.cutFromCeph(60); w.silent("b", 1, 60) }, nil},
		{"a reader goes with the writers", func(w *world) { w.cutFromCeph(60); addReader(w); w.watch("books", record.WatchUnknown) },
			[]string{moved[0], "move [reader]"}},
		{"but not before it is read", func(w *world) { w.cutFromCeph(60); addReader(w) }, moved},
		{"a mapping that watches stays", func(w *world) { w.cutFromCeph(60); addReader(w); w.watch("books", record.WatchAlive) }, moved},
		{"its kubelet lists a volume that was detached", func(w *world) { w.cutFromCeph(60); w.Pods, w.Attachments = nil, nil }, nil},
	})
}

func TestWhenOnlyTheKubeletHasFailed(t *testing.T) {
	unknown := func(w *world, since int) { w.ready("a", corev1.ConditionUnknown, since); w.silent("a", 50+since, 1) }
	notReady := func(w *world) { w.ready("a", corev1.ConditionFalse, 3600) }
	// A fourth node keeps two stale Leases from being most.
	withStaleNeighbour := func(w *world, lease int) {
		w.Nodes = append(w.Nodes, newWorld().Nodes[2])
		w.Nodes[3].Name = "d"
		w.silent("b", lease, 1)
	}
	check(t, []decision{
		{"an expired Lease", func(w *world) { w.silent("a", 55, 1) }, nil},
		{"Unknown", func(w *world) { unknown(w, 30) }, moved},
		{"Unknown, not yet", func(w *world) { unknown(w, 29) }, nil},
		{"Unknown with a new Lease", func(w *world) { unknown(w, 30); w.silent("a", 2, 1) }, nil},
		{"another Lease went stale with it", func(w *world) { unknown(w, 30); withStaleNeighbour(w, 72) }, nil},
		{"until Kubernetes evicts the pod", func(w *world) { unknown(w, 360); withStaleNeighbour(w, 402); w.deletePod(30, 60) }, moved},
		{"another Lease has long been stale", func(w *world) { unknown(w, 30); withStaleNeighbour(w, 9000) }, moved},
		{"NotReady for an hour", notReady, nil},
		{"and its pod is stopping", func(w *world) { notReady(w); w.deletePod(120, 149) }, nil},
		{"and its pod does not stop", func(w *world) { notReady(w); w.deletePod(120, 150) }, moved},
		{"and it is unmounting", func(w *world) { notReady(w); w.Pods = nil }, nil},
		{"and it does not unmount", func(w *world) {
			notReady(w)
			w.Pods = nil
			w.state("data", func(s *VolumeState) { s.AbandonedFor = abandonedAfter })
		}, []string{"move [] with data"}},
		{"a Ready node's slow pod", func(w *world) { w.deletePod(30, 600) }, nil},
	})
}

func TestALongerTimeoutHoldsForEveryKindOfFailure(t *testing.T) {
	failures := map[string]func(w *world, since int){
		"dead":     func(w *world, since int) { w.killFor("a", since) },
		"no Ceph":  (*world).cutFromCeph,
		"Unknown":  func(w *world, since int) { w.ready("a", corev1.ConditionUnknown, since); w.silent("a", 50+since, 1) },
		"NotReady": func(w *world, since int) { w.ready("a", corev1.ConditionFalse, since); w.deletePod(30, 60) },
	}
	for name, show := range failures {
		check(t, []decision{
			{name + " too soon", func(w *world) { w.After = 2 * time.Minute; show(w, 119) }, nil},
			{name, func(w *world) { w.After = 2 * time.Minute; show(w, 120) }, moved},
			{name + " too soon for the pod", func(w *world) { waitFor(w.Pods[0], "2m"); show(w, 119) }, []string{"pod ns/db asks for 2m0s"}},
			{name + " for the pod", func(w *world) { waitFor(w.Pods[0], "2m"); show(w, 120) }, moved},
		})
	}
}

func TestTheNearestAnnotationWins(t *testing.T) {
	decisions := []decision{
		{"pod", func(w *world) { waitFor(w.Pods[0], "4s"); waitFor(w.PVCs[0], "1h") }, moved},
		{"claim", func(w *world) { waitFor(w.PVCs[0], "4s"); waitFor(w.Namespaces[0], "1h") }, moved},
		{"namespace", func(w *world) { waitFor(w.Namespaces[0], "4s"); waitFor(w.node("a"), "1h") }, moved},
		{"node", func(w *world) { waitFor(w.node("a"), "4s") }, moved},
		{"also if it is longer", func(w *world) { waitFor(w.PVCs[0], "10s"); waitFor(w.node("a"), "4s") }, nil},
		{"the longer of two claims", func(w *world) {
			w.addVolume("logs", "a")
			mount(w.Pods[0], "logs")
			waitFor(w.PVCs[0], "4s")
			waitFor(w.PVCs[1], "10s")
		}, nil},
		{"a pod that shares the volume", func(w *world) { waitFor(w.Pods[0], "4s"); w.addPod("backup", "a", "data") }, nil},
		{"a pod that does not", func(w *world) { waitFor(w.Pods[0], "4s"); w.addVolume("x", "a"); w.addPod("web", "a", "x") }, moved},
		{"it shortens no other wait", func(w *world) {
			waitFor(w.Pods[0], "4s")
			w.node("a").Machine = Machine{Answers: true}
			w.cutFromCeph(59)
		}, nil},
		{"unreadable", func(w *world) { waitFor(w.Pods[0], "soon"); waitFor(w.node("a"), "4s") },
			[]string{`BadAnnotation: palisade.rbd.csi/failover-after of pod ns/db is "soon", which is not a duration such as 30s or 5m: failover waits 15s`}},
		{"too short", func(w *world) { waitFor(w.Pods[0], "1s") }, []string{moved[0], "failover waits 4s"}},
	}
	for i, d := range decisions {
		decisions[i].given = func(w *world) { w.killFor("a", 4); d.given(w) }
	}
	check(t, decisions)
}

func TestAnnotationsAsPeopleWriteThem(t *testing.T) {
	for value, want := range map[string]int{"30s": 30, "30": 30, "  30 s \n": 30, "1m30s": 90, "2M": 120, "1.5m": 90, "1h": 3600} {
		if got, problem := parseAfter(value, DefaultSilence); got != seconds(want) || problem != "" {
			t.Errorf("%q: got %s, %q", value, got, problem)
		}
	}
	for _, value := range []string{"", "0", "-5s", "never", "false", "1d", "inf", "9999999999h"} {
		if got, problem := parseAfter(value, DefaultSilence); got != DefaultSilence || problem == "" {
			t.Errorf("%q: got %s, %q", value, got, problem)
		}
	}
}

func TestTolerations(t *testing.T) {
	const unreachable, notReady = corev1.TaintNodeUnreachable, corev1.TaintNodeNotReady
	check(t, []decision{
		{"the default", func(w *world) { w.kill("a"); w.tolerate(unreachable, new(int64(300))) }, moved},
		{"longer", func(w *world) { w.killFor("a", 599); w.tolerate(unreachable, new(int64(600))) }, []string{"unreachable for 10m0s"}},
		{"and over", func(w *world) { w.killFor("a", 600); w.tolerate(unreachable, new(int64(600))) }, moved},
		{"not-ready", func(w *world) { w.killFor("a", 9000); w.tolerate(notReady, nil) }, []string{"not-ready without a limit"}},
		{"every taint", func(w *world) { w.killFor("a", 9000); w.tolerate("", nil) }, []string{"without a limit"}},
		{"another taint", func(w *world) { w.kill("a"); w.tolerate("gpu", nil) }, moved},
		{"without Ceph", func(w *world) { w.cutFromCeph(60); w.tolerate(notReady, nil) }, []string{"without a limit"}},
		{"a pod that was deleted", func(w *world) { w.kill("a"); w.tolerate(notReady, nil); w.deletePod(30, 1) }, moved},
	})
}

func TestReleasesEndWell(t *testing.T) {
	freed := []string{"move [] with data off a"}
	succeed := func(w *world) { w.Pods = nil; w.addWaiter("a") }
	decisions := []decision{
		{"the kubelet of a healthy node sees it through", func(*world) {}, nil},
		{"the pod is gone", func(w *world) { w.Pods = nil }, freed},
		{"also from a node that opted out", func(w *world) { w.Pods = nil; optOut(w.node("a")) }, freed},
		{"the node has no Ceph", func(w *world) { w.silent("a", 1, 8) }, moved},
		{"and the pod has opted out", func(w *world) { w.silent("a", 1, 8); optOut(w.Pods[0]) }, []string{"delete pod db --force"}},
		{"but was deleted", func(w *world) { w.silent("a", 1, 8); optOut(w.Pods[0]); w.deletePod(30, 60) }, moved},
		{"the pod does not stop", func(w *world) { w.deletePod(30, 60) }, moved},
		{"and has a disk that is not ours", func(w *world) {
			w.deletePod(30, 60)
			w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadWriteMany)
		}, []string{"does not give up a volume that was released"}},
		{"a successor on the same node", succeed, []string{"regrant data"}},
		{"also with failover off", func(w *world) { succeed(w); w.Enabled = false }, []string{"regrant data"}},
		{"while its predecessor stops", func(w *world) { w.deletePod(30, 1); w.addWaiter("a") }, []string{"regrant data"}},
		{"but not during a detach", func(w *world) { succeed(w); w.Attachments[0].DeletionTimestamp = &metav1.Time{} }, nil},
		{"nor before the fence is confirmed", func(w *world) { succeed(w); w.state("data", func(s *VolumeState) { s.Fenced = false }) }, nil},
		{"an init container is no successor", func(w *world) { w.Pods[0].Status.Phase = corev1.PodPending; w.killMapper(1, 2) }, []string{"evict db"}},
	}
	for i, d := range decisions {
		decisions[i].given = func(w *world) { w.release(); d.given(w) }
	}
	check(t, decisions)
}

func TestAPodOnADeadMappingIsEvicted(t *testing.T) {
	evicted := []string{"evict db"}
	check(t, []decision{
		{"at first", func(w *world) { w.killMapper(1, 2) }, evicted},
		{"not in the round that sees it", func(w *world) { w.killMapper(1, 0) }, nil},
		{"once", func(w *world) { w.killMapper(1, 2); w.deletePod(30, 0) }, nil},
		{"not its successor", func(w *world) { w.killMapper(1, 2); w.Pods[0].UID += "2" }, nil},
		{"nor a pod that mounted it afresh", func(w *world) { w.killMapper(1, 2); w.addPod("new", "a", "data") }, evicted},
		{"again, too soon", func(w *world) { w.killMapper(3, 59) }, []string{"has died 3 times of late, so the eviction waits 1m0s"}},
		{"again", func(w *world) { w.killMapper(3, 60) }, evicted},
		{"for the hundredth time", func(w *world) { w.killMapper(100, 480) }, evicted},
		{"opted out", func(w *world) { w.killMapper(1, 2); optOut(w.PVCs[0]) }, []string{`restart it with "kubectl -n ns delete pod db"`}},
		{"no controller", func(w *world) { w.killMapper(1, 2); w.Pods[0].OwnerReferences = nil }, []string{"no controller"}},
		{"another driver's disk", func(w *world) {
			w.killMapper(1, 2)
			w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadWriteMany)
		}, []string{"writable block volume"}},
		{"turned off", func(w *world) { w.killMapper(1, 2); w.Enabled = false }, []string{"turned off"}},
		{"a DaemonSet", func(w *world) {
			w.killMapper(1, 2)
			w.Pods[0].OwnerReferences[0].Kind = "DaemonSet"
			w.tolerate("", nil)
		}, evicted},
		{"a node that shuts down", func(w *world) { w.killMapper(1, 2); w.ready("a", corev1.ConditionFalse, 5) }, nil},
	})
}

func TestAFailedNodeIsTaintedEvenIfItsPodsStay(t *testing.T) {
	for name, test := range map[string]struct {
		given func(*world)
		want  bool
	}{
		"pod opted out":  {func(w *world) { optOut(w.Pods[0]) }, true},
		"node opted out": {func(w *world) { optOut(w.node("a")) }, false},
		"a longer wait":  {func(w *world) { waitFor(w.node("a"), "1h") }, false},
		"a longer wait, on a node that Kubernetes takes for well": {func(w *world) {
			waitFor(w.PVCs[0], "1h")
			w.node("a").Machine = Machine{Answers: true}
			w.cutFromCeph(60)
		}, true},
		"turned off":          {func(w *world) { w.Enabled = false }, false},
		"most nodes":          {func(w *world) { w.kill("b") }, false},
		"tainted a while ago": {func(w *world) { w.comeBack(); optOut(w.Pods[0]) }, false},
	} {
		w := newWorld()
		w.kill("a")
		test.given(w)
		if failovers := Decide(w.Observation).Failovers; (len(failovers) == 1 && failovers[0].Failure != "") != test.want {
			t.Errorf("%s: got %d rescues, want tainted = %t", name, len(failovers), test.want)
		}
	}
}

func TestDoubts(t *testing.T) {
	check(t, []decision{
		{"no link to the API server", func(w *world) { w.kill("a"); w.APIWorks = false }, nil},
		{"no link to Ceph", func(w *world) { w.kill("a"); w.CephWorks = false }, []string{"cannot write to Ceph"}},
		{"turned off", func(w *world) { w.kill("a"); w.Enabled = false }, []string{"failover is turned off"}},
		{"most nodes", func(w *world) { w.kill("a"); w.kill("b") }, []string{"2 of 3 nodes look dead"}},
		{"most nodes, one not yet overdue", func(w *world) { w.kill("a"); w.silent("b", 7, 7) }, []string{"2 of 3 nodes look dead"}},
		{"most nodes, one only just unplugged", func(w *world) { w.kill("a"); w.unplug("b", 2, 1, 3) }, []string{"2 of 3 nodes look dead"}},
		{"a node behind a firewall is not a dead node", func(w *world) { w.kill("a"); w.unplug("b", 9, 1, 300) }, moved},
		{"the last of many to come back", func(w *world) { w.kill("a"); w.Recovering = true }, []string{"may yet come back too"}},
		{"a crashed plugin is not a dead node", func(w *world) { w.kill("a"); w.silent("b", 9, 300) }, moved},
		{"one of two is not most", func(w *world) { w.kill("a"); w.Nodes = w.Nodes[:2] }, moved},
	})
}

func TestWhichPodsMove(t *testing.T) {
	unschedulable := []string{"pod ns/db has no other node to run on"}
	decisions := []decision{
		{"no controller", func(w *world) { w.Pods[0].OwnerReferences = nil }, []string{
			`pod ns/db has no controller that would replace it: bring the node back, or free the volume with "kubectl -n ns delete pod db --force"`,
		}},
		{"no controller, but deleted", func(w *world) { w.Pods[0].OwnerReferences, w.Pods[0].DeletionTimestamp = nil, &metav1.Time{} }, moved},
		{"pod opted out", func(w *world) { optOut(w.Pods[0]) }, []string{"pod ns/db has opted out"}},
		{"claim opted out", func(w *world) { optOut(w.PVCs[0]) }, []string{"claim data has opted out"}},
		{"node opted out", func(w *world) { optOut(w.node("a")) }, []string{"the node has opted out"}},
		{"another driver's volume", func(w *world) {
			w.addVolume("ebs", "").Spec.CSI.Driver = "other"
			mount(w.Pods[0], "ebs")
		}, []string{`single-node volume "ebs"`}},
		{"another driver's shared volume", func(w *world) {
			pv := w.addVolume("nfs", "")
			pv.Spec.CSI.Driver, pv.Spec.AccessModes[0] = "other", corev1.ReadWriteMany
			mount(w.Pods[0], "nfs")
		}, moved},
		{"another driver's shared block volume", func(w *world) {
			w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadWriteMany)
		}, []string{`pod ns/db also has the writable block volume "disk", which Palisade cannot fence: bring the node back or, only once it is off`}},
		{"which the pod only reads", func(w *world) {
			w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadWriteMany)
			w.Pods[0].Spec.Volumes[1].PersistentVolumeClaim.ReadOnly = true
		}, moved},
		{"which nobody can write", func(w *world) { w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadOnlyMany) }, moved},
		{"another driver's volume that many may only read", func(w *world) {
			w.addOthersVolume(corev1.PersistentVolumeFilesystem, corev1.ReadWriteOnce, corev1.ReadOnlyMany)
		}, []string{`single-node volume "disk"`}},
		{"namespace opted out", func(w *world) { optOut(w.Namespaces[0]) }, []string{"namespace ns has opted out"}},
		{"opted out, but force-deleted and kept by a finalizer", func(w *world) { optOut(w.Pods[0]); w.deletePod(0, 0) }, moved},
		{"the others have no plugin", func(w *world) { w.silent("b", 1, 60); w.silent("c", 1, 60) }, unschedulable},
		{"an unknown claim", func(w *world) { mount(w.Pods[0], "unseen") }, []string{`single-node volume "unseen"`}},
		{"an inline disk", func(w *world) {
			w.Pods[0].Spec.Volumes = append(w.Pods[0].Spec.Volumes,
				corev1.Volume{Name: "lun", VolumeSource: corev1.VolumeSource{ISCSI: &corev1.ISCSIVolumeSource{}}})
		}, []string{`single-node volume "lun"`}},
		{"our shared volume is fenced too", func(w *world) { w.Volumes[0].Spec.AccessModes[0] = corev1.ReadWriteMany }, moved},
		{"an ephemeral volume", func(w *world) {
			w.addVolume("job-tmp", "a")
			w.addPod("job", "a").Spec.Volumes = []corev1.Volume{{Name: "tmp", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}
		}, []string{moved[0], "move [job] with job-tmp off a"}},
		{"pods that share a volume move together", func(w *world) {
			w.addVolume("logs", "a")
			w.addPod("shipper", "a", "logs")
			w.addPod("sidecar", "a", "data", "logs")
		}, []string{"move [shipper db sidecar] with data, logs off a"}},
		{"or stay together", func(w *world) { optOut(w.addPod("backup", "a", "data")) }, []string{"pod ns/backup has opted out with palisade.rbd.csi/failover: " +
			`bring the node back, or free the volume with "kubectl -n ns delete pod backup db --force"`}},
		{"a finished pod does not count", func(w *world) {
			pod := w.addPod("backup", "a", "data")
			pod.OwnerReferences, pod.Status.Phase = nil, corev1.PodSucceeded
		}, moved},
		{"one held pod does not hold another", func(w *world) {
			w.addVolume("other", "a")
			optOut(w.addPod("held", "a", "other"))
		}, []string{moved[0], "keeps volume other"}},
		{"a volume whose pod is gone", func(w *world) { w.Pods = nil }, []string{"move [] with data off a"}},
		{"even if its claim opted out", func(w *world) { w.Pods = nil; optOut(w.PVCs[0]) }, []string{"move [] with data off a"}},
		{"but not if its node did", func(w *world) { w.Pods = nil; optOut(w.node("a")) }, []string{"kubectl taint node a"}},
		{"a DaemonSet", func(w *world) { w.Pods[0].OwnerReferences[0].Kind = "DaemonSet" }, unschedulable},
		{"a node selector", func(w *world) { w.Pods[0].Spec.NodeSelector = map[string]string{"host": "a"} }, unschedulable},
		{"a pinned volume", func(w *world) {
			w.Volumes[0].Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
				{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "host", Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}}},
			}}}
		}, unschedulable},
		{"the others are cordoned", func(w *world) { w.node("b").Spec.Unschedulable, w.node("c").Spec.Unschedulable = true, true }, unschedulable},
		{"the others are tainted", func(w *world) { w.taintOthers() }, unschedulable},
		{"but it tolerates that", func(w *world) {
			w.taintOthers()
			w.Pods[0].Spec.Tolerations = []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}}
		}, moved},
		{"anti-affinity with a free node", func(w *world) { w.spreadDB(); w.addPod("db-1", "b") }, moved},
		{"anti-affinity with none", func(w *world) { w.spreadDB(); w.addPod("db-1", "b"); w.addPod("db-2", "c") }, unschedulable},
	}
	for i, d := range decisions {
		decisions[i].given = func(w *world) { w.kill("a"); d.given(w) }
	}
	check(t, decisions)
}

func TestANodeComesBack(t *testing.T) {
	restored := []string{"restore a"}
	emptied := func(w *world) { w.comeBack(); w.Pods, w.Attachments, w.node("a").Status.VolumesInUse = nil, nil, nil }
	check(t, []decision{
		{"clean", emptied, restored},
		{"only just", func(w *world) { emptied(w); w.node("a").HealthyFor = time.Second }, nil},
		{"with a pod that was never moved", func(w *world) { w.comeBack() }, restored},
		{"between the fence and the eviction", func(w *world) { w.comeBack(); w.release() }, moved},
		{"still unmounting", func(w *world) { w.comeBack(); w.Pods, w.Attachments = nil, nil }, nil},
		{"still attached", func(w *world) { w.comeBack(); w.Pods, w.node("a").Status.VolumesInUse = nil, nil }, nil},
		{"without its plugin", func(w *world) { emptied(w); w.silent("a", 1, 60) }, nil},
		{"without its kubelet", func(w *world) { emptied(w); w.silent("a", 20, 1) }, nil},
		{"while Ceph cannot be read", func(w *world) { w.comeBack(); w.node("a").Volumes = nil }, nil},
	})
}

func TestWaitingPodsAreToldWhy(t *testing.T) {
	alive := []string{`VolumeHeld: pod waiter waits: volume data is still being used by node "a" (pod ns/db). ` +
		`Failover has not acted because that node is alive: stop the pod there, as with "kubectl -n ns delete pod db"`}
	check(t, []decision{
		{"on another node", func(w *world) { w.addWaiter("b") }, alive},
		{"on the same node", func(w *world) { w.addWaiter("a") }, nil},
		{"only just created", func(w *world) { w.addWaiter("b").CreationTimestamp.Time = w.Now }, nil},
		{"ReadWriteOncePod", func(w *world) { w.addWaiter(""); w.Volumes[0].Spec.AccessModes[0] = corev1.ReadWriteOncePod }, alive},
		{"a shared volume", func(w *world) { w.addWaiter("b"); w.Volumes[0].Spec.AccessModes[0] = corev1.ReadWriteMany }, nil},
		{"a slow unmount", func(w *world) { w.Pods = nil; w.addWaiter("b") }, []string{"wait for it to unmount"}},
		{"a suspect node", func(w *world) { w.addWaiter("b"); w.silent("a", 20, 1) }, []string{"not ready or not answering"}},
		{"a pod that is stopping", func(w *world) { w.deletePod(30, 9); w.addWaiter("b") }, []string{`"palisade release ns/data"`}},
		{"a silent plugin", func(w *world) { w.addWaiter("b"); w.silent("a", 1, 20) }, []string{"plugin is down or cut off"}},
		{"which a release cannot help with failover off", func(w *world) { w.addWaiter("b"); w.silent("a", 1, 20); w.Enabled = false },
			[]string{"kubectl taint node a"}},
		{"a failover under way", func(w *world) { w.addWaiter("b"); w.kill("a") }, moved},
		{"a failover held", func(w *world) { w.addWaiter("b"); w.kill("a"); optOut(w.Pods[0]) },
			[]string{"FailoverHeld", "failover has not acted because pod ns/db has opted out"}},
	})
}

func TestAdviceForHeldPodsIsSafeAndComplete(t *testing.T) {
	check(t, []decision{
		{"a dead volume beside another driver's disk", func(w *world) {
			w.addOthersVolume(corev1.PersistentVolumeBlock, corev1.ReadWriteMany)
			w.killMapper(1, 2)
		}, []string{"scale its workload to zero, and back only once the pod is gone"}},
		{"a successor that came back", func(w *world) {
			w.comeBack()
			w.kill("a")
			w.Pods[0].Status.Phase, w.Returned = corev1.PodPending, map[types.UID]bool{w.Pods[0].UID: true}
		}, []string{`run on another and then "kubectl -n ns delete pod db --force"`}},
	})
}
