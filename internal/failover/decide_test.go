package failover

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const testDriver = "palisade.rbd.csi"

// world starts as three healthy nodes, with the StatefulSet pod "db" and its volume "data" on node a.
type world struct{ Observation }

func newWorld() *world {
	w := &world{Observation{Driver: testDriver, Enabled: true, After: ShortestSilence, APIWorks: true, CephWorks: true, Now: time.Unix(1000, 0)}}
	for _, name := range []string{"a", "b", "c"} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"host": name}}}
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		w.Nodes = append(w.Nodes, Node{Node: node, LeaseDuration: defaultLeaseDuration})
	}
	w.addVolume("data", "a")
	w.addPod("db", "a", "data")
	return w
}

func (w *world) node(name string) *Node {
	return &w.Nodes[slices.IndexFunc(w.Nodes, func(n Node) bool { return n.Name == name })]
}

func (w *world) addVolume(name, node string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
	pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: testDriver, VolumeHandle: "h-" + name}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}}
	claim.Spec.VolumeName = name
	w.Volumes, w.Claims = append(w.Volumes, pv), append(w.Claims, claim)
	if node != "" {
		status := &w.node(node).Status
		status.VolumesInUse = append(status.VolumesInUse, corev1.UniqueVolumeName(inUsePrefix(testDriver)+"h-"+name))
		w.Attachments = append(w.Attachments, &storagev1.VolumeAttachment{
			Spec:   storagev1.VolumeAttachmentSpec{Attacher: testDriver, NodeName: node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name}},
			Status: storagev1.VolumeAttachmentStatus{Attached: true},
		})
	}
	return pv
}

func (w *world) addPod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "ns", Name: name, Labels: map[string]string{"app": "db"},
		OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Controller: new(true)}},
	}}
	pod.Spec.NodeName, pod.Status.Phase = node, corev1.PodRunning
	mount(pod, claims...)
	w.Pods = append(w.Pods, pod)
	return pod
}

func mount(pod *corev1.Pod, claims ...string) {
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
	}
}

func (w *world) addWaiter(node string) *corev1.Pod {
	pod := w.addPod("waiter", node, "data")
	pod.Status.Phase, pod.CreationTimestamp = corev1.PodPending, metav1.NewTime(w.Now.Add(-time.Minute))
	return pod
}

// silent sets for how many seconds a node's Lease and heartbeat have been silent.
func (w *world) silent(name string, lease, heartbeat int) {
	w.node(name).LeaseSilent, w.node(name).HeartbeatSilent = time.Duration(lease)*time.Second, time.Duration(heartbeat)*time.Second
}

// unplug is silent for a machine that has also stopped answering.
func (w *world) unplug(name string, lease, heartbeat, machine int) {
	w.silent(name, lease, heartbeat)
	w.node(name).MachineSilent = time.Duration(machine) * time.Second
}

func (w *world) kill(name string) { w.silent(name, 15, 15) }

func (w *world) ready(name string, status corev1.ConditionStatus) {
	w.node(name).Status.Conditions[0].Status = status
}

func (w *world) comeBack(released ...string) {
	node := w.node("a")
	node.Spec.Taints = []corev1.Taint{{Key: TaintKey(testDriver), Effect: corev1.TaintEffectNoSchedule}}
	node.Released, node.HealthyFor = map[string]bool{}, restoreAfter
	for _, name := range released {
		node.Released["h-"+name] = true
	}
}

func (w *world) taintOthers() {
	for _, name := range []string{"b", "c"} {
		w.node(name).Spec.Taints = []corev1.Taint{{Key: "gpu", Effect: corev1.TaintEffectNoSchedule}}
	}
}

func (w *world) spreadDB() {
	w.Pods[0].Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{
			{TopologyKey: "host", LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}}},
		},
	}}
}

func optOut(object metav1.Object) { object.SetAnnotations(map[string]string{OptOut: "false"}) }

// lines returns a plan as one line for each move, restore and Event.
func lines(plan Plan) []string {
	var out []string
	for _, rescue := range plan.Rescues {
		for _, group := range rescue.Groups {
			var pods []string
			for _, pod := range group.Pods {
				pods = append(pods, pod.Name)
			}
			out = append(out, fmt.Sprintf("move %v with %s off %s", pods, group.volumeNames(), rescue.Node.Name))
		}
	}
	for _, node := range plan.Restores {
		out = append(out, "restore "+node.Name)
	}
	for _, event := range plan.Events {
		out = append(out, event.Reason+": "+event.Message)
	}
	return out
}

type decision struct {
	name  string
	given func(w *world)
	// want has a part of each line of the plan.
	want []string
}

func check(t *testing.T, decisions []decision) {
	t.Helper()
	for _, d := range decisions {
		t.Run(d.name, func(t *testing.T) {
			w := newWorld()
			d.given(w)
			if got := lines(Decide(w.Observation)); !slices.EqualFunc(got, d.want, strings.Contains) {
				t.Errorf("got  %q\nwant %q", got, d.want)
			}
		})
	}
}

var moved = []string{"move [db] with data off a"}

func TestWhenANodeHasFailed(t *testing.T) {
	check(t, []decision{
		{"healthy", func(*world) {}, nil},
		{"both signs overdue", func(w *world) { w.silent("a", 12, 8) }, moved},
		{"Lease not yet overdue", func(w *world) { w.silent("a", 11, 11) }, nil},
		{"heartbeat not yet overdue", func(w *world) { w.silent("a", 17, 7) }, nil},
		{"a longer Lease is overdue later", func(w *world) { w.kill("a"); w.node("a").LeaseDuration = 2 * time.Minute }, nil},
		{"unplugged", func(w *world) { w.unplug("a", 4, 4, 4) }, moved},
		{"unplugged a moment ago", func(w *world) { w.unplug("a", 9, 4, 3) }, nil},
		{"out of the controller's reach, but not of Ceph's", func(w *world) { w.unplug("a", 9, 1, 9) }, nil},
		{"nor of the API server's", func(w *world) { w.unplug("a", 3, 4, 4) }, nil},
		{"driver upgrade behind a new firewall", func(w *world) { w.unplug("a", 9, 9, 60) }, nil},
		{"a connection lost in a driver upgrade", func(w *world) { w.unplug("a", 9, 20, 5) }, nil},
		{"kubelet restart", func(w *world) { w.silent("a", 43, 1) }, nil},
		{"Lease expired", func(w *world) { w.silent("a", 44, 1) }, moved},
		{"a longer Lease expires later", func(w *world) { w.silent("a", 44, 1); w.node("a").LeaseDuration = time.Minute }, nil},
		{"driver upgrade", func(w *world) { w.silent("a", 9, 600) }, nil},
		{"cordon", func(w *world) { w.node("a").Spec.Unschedulable = true }, nil},
		{"Unknown", func(w *world) { w.ready("a", corev1.ConditionUnknown); w.silent("a", 30, 1) }, moved},
		{"Unknown just after an API outage", func(w *world) { w.ready("a", corev1.ConditionUnknown); w.silent("a", 20, 1) }, nil},
		{"briefly NotReady", func(w *world) { w.ready("a", corev1.ConditionFalse); w.node("a").NotReadyFor = 59 * time.Second }, nil},
		{"NotReady for a minute", func(w *world) { w.ready("a", corev1.ConditionFalse); w.node("a").NotReadyFor = time.Minute }, moved},
		{"a dead node with no volume is left alone", func(w *world) { w.kill("b"); w.addPod("web", "b") }, nil},
	})
}

func TestALongerPatienceHoldsForEverySign(t *testing.T) {
	signs := map[string]func(w *world, seconds int){
		"machine": func(w *world, seconds int) { w.unplug("a", seconds, seconds, seconds) },
		"Lease":   func(w *world, seconds int) { w.silent("a", seconds, 1) },
		"Unknown": func(w *world, seconds int) { w.ready("a", corev1.ConditionUnknown); w.silent("a", seconds, seconds) },
		"NotReady": func(w *world, seconds int) {
			w.ready("a", corev1.ConditionFalse)
			w.node("a").NotReadyFor = time.Duration(seconds) * time.Second
		},
	}
	for name, show := range signs {
		check(t, []decision{
			{name + " too soon", func(w *world) { w.After = 2 * time.Minute; show(w, 119) }, nil},
			{name, func(w *world) { w.After = 2 * time.Minute; show(w, 120) }, moved},
		})
	}
}

func TestDoubts(t *testing.T) {
	check(t, []decision{
		{"no link to the API server", func(w *world) { w.kill("a"); w.APIWorks = false }, nil},
		{"no link to Ceph", func(w *world) { w.kill("a"); w.CephWorks = false }, []string{"cannot write to Ceph"}},
		{"turned off", func(w *world) { w.kill("a"); w.Enabled = false }, []string{"failover is turned off"}},
		{"most nodes", func(w *world) { w.kill("a"); w.kill("b") }, []string{"2 of 3 nodes look dead"}},
		{"most nodes, one not yet overdue", func(w *world) { w.silent("a", 18, 8); w.silent("b", 7, 7) }, []string{"2 of 3 nodes look dead"}},
		{"most nodes, one only just unplugged", func(w *world) { w.unplug("a", 4, 4, 4); w.unplug("b", 2, 1, 3) }, []string{"2 of 3 nodes look dead"}},
		{"a node behind a firewall is not a dead node", func(w *world) { w.kill("a"); w.unplug("b", 9, 1, 300) }, moved},
		{"the last of many to come back", func(w *world) { w.silent("a", 50, 1); w.Recovering = true }, []string{"may yet come back too"}},
		{"a crashed plugin is not a dead node", func(w *world) { w.kill("a"); w.silent("b", 9, 300) }, moved},
		{"one of two is not most", func(w *world) { w.kill("a"); w.Nodes = w.Nodes[:2] }, moved},
	})
}

func TestWhichPodsMove(t *testing.T) {
	homeless := []string{"pod ns/db has no other node to run on"}
	decisions := []decision{
		{"no controller", func(w *world) { w.Pods[0].OwnerReferences = nil }, []string{
			`pod ns/db has no controller that would replace it: bring the node back, or free the volume with "kubectl -n ns delete pod db --force"`,
		}},
		{"no controller, but deleted", func(w *world) { w.Pods[0].OwnerReferences, w.Pods[0].DeletionTimestamp = nil, &metav1.Time{} }, moved},
		{"pod opted out", func(w *world) { optOut(w.Pods[0]) }, []string{"pod ns/db has opted out"}},
		{"claim opted out", func(w *world) { optOut(w.Claims[0]) }, []string{"claim data has opted out"}},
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
		{"or stay together", func(w *world) { optOut(w.addPod("backup", "a", "data")) }, []string{"pod ns/backup has opted out"}},
		{"a finished pod does not count", func(w *world) {
			pod := w.addPod("backup", "a", "data")
			pod.OwnerReferences, pod.Status.Phase = nil, corev1.PodSucceeded
		}, moved},
		{"one held pod does not hold another", func(w *world) {
			w.addVolume("other", "a")
			optOut(w.addPod("held", "a", "other"))
		}, []string{moved[0], "keeps volume other"}},
		{"a volume whose pod is gone", func(w *world) { w.Pods = nil }, []string{"move [] with data off a"}},
		{"even if its claim opted out", func(w *world) { w.Pods = nil; optOut(w.Claims[0]) }, []string{"move [] with data off a"}},
		{"but not if its node did", func(w *world) { w.Pods = nil; optOut(w.node("a")) }, []string{"kubectl taint node a"}},
		{"a DaemonSet", func(w *world) { w.Pods[0].OwnerReferences[0].Kind = "DaemonSet" }, homeless},
		{"a node selector", func(w *world) { w.Pods[0].Spec.NodeSelector = map[string]string{"host": "a"} }, homeless},
		{"a pinned volume", func(w *world) {
			w.Volumes[0].Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
				{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "host", Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}}},
			}}}
		}, homeless},
		{"the others are cordoned", func(w *world) { w.node("b").Spec.Unschedulable, w.node("c").Spec.Unschedulable = true, true }, homeless},
		{"the others are tainted", func(w *world) { w.taintOthers() }, homeless},
		{"but it tolerates that", func(w *world) {
			w.taintOthers()
			w.Pods[0].Spec.Tolerations = []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}}
		}, moved},
		{"anti-affinity with a free node", func(w *world) { w.spreadDB(); w.addPod("db-1", "b") }, moved},
		{"anti-affinity with none", func(w *world) { w.spreadDB(); w.addPod("db-1", "b"); w.addPod("db-2", "c") }, homeless},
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
		{"between the fence and the eviction", func(w *world) { w.comeBack("data") }, moved},
		{"still unmounting", func(w *world) { w.comeBack(); w.Pods, w.Attachments = nil, nil }, nil},
		{"still attached", func(w *world) { w.comeBack(); w.Pods, w.node("a").Status.VolumesInUse = nil, nil }, nil},
		{"without its plugin", func(w *world) { emptied(w); w.silent("a", 1, 60) }, nil},
		{"without its kubelet", func(w *world) { emptied(w); w.silent("a", 20, 1) }, nil},
		{"while Ceph cannot be read", func(w *world) { emptied(w); w.node("a").Released = nil }, nil},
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
		{"a suspect node", func(w *world) { w.addWaiter("b"); w.silent("a", 20, 1) }, []string{"failover will act if it stays so"}},
		{"a failover under way", func(w *world) { w.addWaiter("b"); w.kill("a") }, moved},
		{"a failover held", func(w *world) { w.addWaiter("b"); w.kill("a"); optOut(w.Pods[0]) },
			[]string{"FailoverHeld", "failover has not acted because pod ns/db has opted out"}},
	})
}
