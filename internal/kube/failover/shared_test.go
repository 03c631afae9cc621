package failover

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

// share makes a volume ReadWriteMany on CephFS, and has those nodes attach it too.
func (w *world) share(pv *corev1.PersistentVolume, others ...string) {
	pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	pv.Spec.CSI.VolumeAttributes = map[string]string{"fsName": "shared", "subvolumeName": "sub-" + pv.Name}
	for _, node := range others {
		attachment := w.Attachments[0].DeepCopy()
		attachment.Spec.NodeName, attachment.Spec.Source.PersistentVolumeName = node, &pv.Name
		w.Attachments = append(w.Attachments, attachment)
		w.addPod("db-"+node, node, pv.Name)
	}
}

func TestASharedVolumeIsFencedForTheOthersSake(t *testing.T) {
	nowhere := []string{"has no other node to run on"}
	shareAndKill := func(w *world) { w.share(w.Volumes[0], "b", "c"); w.kill("a") }
	asDaemonSet := func(w *world) {
		w.Pods[0].OwnerReferences[0].Kind = "DaemonSet"
		w.tolerate(corev1.TaintNodeUnreachable, nil)
	}
	check(t, []decision{
		{"only on the dead node", shareAndKill, moved},
		{"with a replica on every node", func(w *world) { shareAndKill(w); w.spreadDB() }, moved},
		{"of a DaemonSet", func(w *world) { shareAndKill(w); asDaemonSet(w) }, moved},
		{"not against an opt-out", func(w *world) { shareAndKill(w); optOut(w.Pods[0]) }, []string{"has opted out"}},
		{"nor a toleration", func(w *world) { shareAndKill(w); w.tolerate(corev1.TaintNodeUnreachable, nil) },
			[]string{"tolerates"}},
		{"nor with no others", func(w *world) { w.share(w.Volumes[0]); w.kill("a"); w.taintOthers() }, nowhere},
		{"nor while it reaches Ceph", func(w *world) {
			w.share(w.Volumes[0], "b", "c")
			w.spreadDB()
			w.ready("a", corev1.ConditionUnknown, 30)
			w.silent("a", 80, 1)
		}, nowhere},
		{"nor on RBD", func(w *world) {
			shareAndKill(w)
			w.spreadDB()
			w.Volumes[0].Spec.CSI.VolumeAttributes = nil
		}, nowhere},
	})
}

func TestAnOpenSessionDoesNotKeepAPodOnANodeWithoutCeph(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.share(w.addVolume("files", "a"))
		waitFor(w.addPod("web", "a", "files"), "2m")
	}, func(s *simulation) {
		s.do(func() { s.heartbeatDown["a"], s.watching = time.Now(), map[string]bool{"h-files": true} })
		s.after(90, failedOver...)
		s.after(32, "fence h-files", "delete web", "free h-files")
	})
}

func TestMountsThatDieTogetherDoNotBackOff(t *testing.T) {
	simulate(t, 1, func(w *world) { w.share(w.Volumes[0], "b", "c") }, func(s *simulation) {
		s.do(func() {
			var dead volume.DeadTargets
			for _, pod := range s.Pods {
				dead.Paths = append(dead.Paths, deadTarget(pod).Paths...)
			}
			s.dead = map[string]volume.DeadTargets{"h-data": dead}
		})
		s.changesIn(4)
		s.expectCounts(map[Outcome]int{PodEvicted: 3})
	})
}

type recordingCluster struct {
	Cluster
	objects Objects
	about   []string
}

func (c *recordingCluster) Objects() Objects { return c.objects }

func (c *recordingCluster) Record(event kube.Event) {
	for _, object := range event.About {
		c.about = append(c.about, object.Name)
	}
}

func TestAFenceOfASubvolumeIsToldToThatNodesPodsAlone(t *testing.T) {
	w := newWorld()
	w.share(w.Volumes[0], "b")
	w.Volumes[0].Spec.CSI.VolumeAttributes["pool"] = "data-pool" // as ceph-csi has it
	w.Volumes[0].Spec.ClaimRef = &kube.Refer(w.PVCs[0])[0]
	cluster := &recordingCluster{objects: w.Objects}
	New(Config{Driver: testDriver, Cluster: cluster}).RecordOnImage("shared", "sub-data", kube.Event{}, "a", "")
	if want := []string{"data", "db"}; !slices.Equal(cluster.about, want) {
		t.Errorf("the Event is about %q, not %q", cluster.about, want)
	}
}
