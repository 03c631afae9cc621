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
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const testDriver = "palisade.rbd.csi"

// world starts as three healthy nodes, with the StatefulSet pod "db" and its volume "data" on node a.
type world struct{ Observation }

func newWorld() *world {
	w := &world{Observation{
		Driver: testDriver, Enabled: true, After: DefaultSilence, CephWorks: true, Now: time.Unix(1000, 0), TerminatingFor: map[types.UID]time.Duration{},
	}}
	w.APIWorks, w.Namespaces = true, []*corev1.Namespace{{ObjectMeta: metav1.ObjectMeta{Name: "ns"}}}
	for _, name := range []string{"a", "b", "c"} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"host": name, "plugin": "yes"}}}
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		w.Nodes = append(w.Nodes, Node{
			Node: node, LeaseDuration: defaultLeaseDuration, Machine: Machine{Answers: true}, Volumes: map[string]VolumeState{},
		})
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
	pvc := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}}
	pvc.Spec.VolumeName = name
	w.Volumes, w.PVCs = append(w.Volumes, pv), append(w.PVCs, pvc)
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

func (w *world) addPod(name, node string, pvcs ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "ns", Name: name, UID: types.UID("uid-" + name), Labels: map[string]string{"app": "db"},
		OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Controller: new(true)}},
	}}
	pod.Spec.NodeName, pod.Status.Phase = node, corev1.PodRunning
	mount(pod, pvcs...)
	w.Pods = append(w.Pods, pod)
	return pod
}

func mount(pod *corev1.Pod, pvcs ...string) {
	for _, pvc := range pvcs {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: pvc}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: pvc, VolumeSource: source})
	}
}

func (w *world) addWaiter(node string) *corev1.Pod {
	pod := w.addPod("waiter", node, "data")
	pod.Status.Phase, pod.CreationTimestamp = corev1.PodPending, metav1.NewTime(w.Now.Add(-time.Minute))
	return pod
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

// silent sets for how many seconds a node's Lease and heartbeat have been silent, while its machine answers.
func (w *world) silent(name string, lease, heartbeat int) {
	node := w.node(name)
	node.LeaseSilent, node.LeaseAge, node.HeartbeatSilent = seconds(lease), seconds(lease), seconds(heartbeat)
}

// unplug is silent for a machine that has stopped answering. With 0 it never did.
func (w *world) unplug(name string, lease, heartbeat, machine int) {
	w.silent(name, lease, heartbeat)
	w.node(name).Machine = Machine{Silent: seconds(machine)}
}

func (w *world) kill(name string) { w.killFor(name, 15) }

func (w *world) killFor(name string, silence int) { w.unplug(name, silence, silence, silence) }

func (w *world) ready(name string, status corev1.ConditionStatus, since int) {
	w.node(name).Status.Conditions[0].Status, w.node(name).ReadinessFor = status, seconds(since)
}

// state changes what is known of a volume on node a.
func (w *world) state(name string, change func(*VolumeState)) {
	state := w.node("a").Volumes["h-"+name]
	state.Read = true
	change(&state)
	w.node("a").Volumes["h-"+name] = state
}

func (w *world) watch(name string, watch record.Watch) {
	w.node("a").HasLapsed = w.node("a").HasLapsed || watch == record.WatchLapsed
	w.state(name, func(s *VolumeState) {
		if s.Watch = watch; watch == record.WatchLapsed {
			s.LapsedFor = lapseConfirmed
		}
	})
}

func (w *world) cutFromCeph(silence int) {
	w.silent("a", 1, silence)
	w.watch("data", record.WatchLapsed)
}

func (w *world) release() {
	w.state("data", func(s *VolumeState) { s.Holding = record.Holding{Epoch: 1, Taken: true, Fenced: true} })
}

func deadTarget(pod *corev1.Pod) volume.DeadTargets {
	return volume.DeadTargets{Cause: "its mapper died", Paths: []string{"/kubelet/pods/" + string(pod.UID) + "/volumes/data/mount"}}
}

func (w *world) killMapper(deaths, since int) {
	w.state("data", func(s *VolumeState) { s.Dead, s.Deaths, s.DeadFor = deadTarget(w.Pods[0]), deaths, seconds(since) })
}

// deletePod has the first pod deleted that many seconds ago.
func (w *world) deletePod(grace int64, since int) {
	pod := w.Pods[0]
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = &metav1.Time{}, &grace
	w.TerminatingFor[pod.UID] = seconds(since)
}

func (w *world) comeBack() {
	node := w.node("a")
	node.Spec.Taints = []corev1.Taint{{Key: TaintKey(testDriver), Effect: corev1.TaintEffectNoSchedule}}
	node.HealthyFor = restoreAfter
	w.state("data", func(*VolumeState) {})
}

func (w *world) addOthersVolume(mode corev1.PersistentVolumeMode, access ...corev1.PersistentVolumeAccessMode) {
	pv := w.addVolume("disk", "")
	pv.Spec.CSI.Driver, pv.Spec.VolumeMode, pv.Spec.AccessModes = "other", &mode, access
	mount(w.Pods[0], "disk")
}

func (w *world) tolerate(key string, limit *int64) {
	w.Pods[0].Spec.Tolerations = append(w.Pods[0].Spec.Tolerations,
		corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: limit})
}

func waitFor(object metav1.Object, value string) {
	object.SetAnnotations(map[string]string{AfterAnnotation: value})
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

// lines returns a plan as one line for each move, eviction, grant, restore and Event.
func lines(plan Plan) []string {
	var out []string
	for _, failover := range plan.Failovers {
		for _, group := range failover.Moves {
			var pods []string
			for _, pod := range group.Pods {
				pods = append(pods, pod.Name)
			}
			out = append(out, fmt.Sprintf("move %v with %s off %s", pods, group.volumeNames(), failover.Node.Name))
		}
	}
	for _, eviction := range plan.Evictions {
		out = append(out, "evict "+eviction.Pod.Name)
	}
	for _, regrant := range plan.Regrants {
		out = append(out, "regrant "+regrant.Volume.String())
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
			for _, pod := range w.Pods {
				trimPod(pod)
			}
			if got := lines(Decide(w.Observation)); !slices.EqualFunc(got, d.want, strings.Contains) {
				t.Errorf("with trimmed pods, got %q", got)
			}
		})
	}
}

var moved = []string{"move [db] with data off a"}
