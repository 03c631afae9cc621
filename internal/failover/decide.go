package failover

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// Plan is what to do about an Observation.
type Plan struct {
	Rescues []Rescue
	// Restores are the nodes whose taint is to be removed.
	Restores []*corev1.Node
	Events   []kube.Event
}

// Rescue is the work on one node: taint it, then fence and evict each group.
type Rescue struct {
	Node   Node
	Reason string
	Groups []Group
}

// Group is pods of one node and all the driver's volumes that they use.
type Group struct {
	Pods    []*corev1.Pod
	Volumes []Volume
}

func (g Group) has(handle string) bool {
	return slices.ContainsFunc(g.Volumes, func(v Volume) bool { return v.Handle == handle })
}

// about returns what an Event on the group is about: its pods, their claims and the node.
func (g Group) about(node *corev1.Node) []corev1.ObjectReference {
	about := slices.Concat(kube.Refer(g.Pods...), kube.Refer(node))
	for _, v := range g.Volumes {
		if v.Claim != nil {
			about = append(about, kube.Refer(v.Claim)...)
		}
	}
	return about
}

func (g Group) volumeNames() string {
	names := make([]string, len(g.Volumes))
	for i, v := range g.Volumes {
		names[i] = v.String()
	}
	return strings.Join(names, ", ")
}

// holds says why failover leaves a volume on a failed node, and the way out, by node and handle.
type holds map[[2]string]string

// Decide returns what to do. It changes nothing, and reads no clock.
func Decide(o Observation) Plan {
	var plan Plan
	if !o.APIWorks {
		return plan // What was observed may be stale, and no Event could be written.
	}
	x, held := newIndex(o), holds{}
	doubt := x.doubt()
	for _, node := range o.Nodes {
		switch reason := node.failure(o.After); {
		case reason != "":
			plan.failOver(x, node, reason, doubt, held)
		case o.Enabled && kube.HasTaint(node.Node, TaintKey(o.Driver)) && node.healthy() && node.Released != nil:
			plan.welcomeBack(x, node)
		}
	}
	plan.Events = append(plan.Events, x.explainWaits(held)...)
	return plan
}

// doubt says why no node is to be failed over at present, or returns "".
func (x *index) doubt() string {
	dead, most := mostLookDead(x.Nodes)
	switch {
	case !x.Enabled:
		return "failover is turned off"
	case !x.CephWorks:
		return "the controller cannot write to Ceph, so it cannot fence"
	case most:
		return fmt.Sprintf("%d of %d nodes look dead, so the fault may lie elsewhere", dead, len(x.Nodes))
	case x.Recovering:
		return "most nodes looked dead a moment ago, and this one may yet come back too"
	}
	return ""
}

func (p *Plan) failOver(x *index, node Node, reason, doubt string, held holds) {
	rescue := Rescue{Node: node, Reason: reason}
	for _, group := range x.groupsOn(node) {
		why := cmp.Or(doubt, x.objection(node, group), x.homeless(node, group))
		if why == "" {
			rescue.Groups = append(rescue.Groups, group)
			continue
		}
		why += ": " + x.wayOut(node, group, doubt)
		for _, v := range group.Volumes {
			held[[2]string{node.Name, v.Handle}] = why
		}
		p.Events = append(p.Events, kube.Event{
			About: group.about(node.Node), Warning: true, Reason: "FailoverHeld",
			Message: fmt.Sprintf("node %q has failed (%s), but keeps volume %s because %s", node.Name, reason, group.volumeNames(), why),
		})
	}
	if len(rescue.Groups) > 0 {
		p.Rescues = append(p.Rescues, rescue)
	}
}

func (x *index) wayOut(node Node, group Group, doubt string) string {
	switch {
	case !x.CephWorks:
		return "see the controller's log, and mend Ceph or the link to it"
	case doubt != "" || optedOut(node):
		return fmt.Sprintf(`bring the node back or, once it is off, give it up with "kubectl taint node %s %s=nodeshutdown:NoExecute"`,
			node.Name, corev1.TaintNodeOutOfService)
	}
	pod := group.Pods[0] // A group without pods is held only for the reasons above.
	return fmt.Sprintf(`bring the node back, or free the volume with "kubectl -n %s delete pod %s --force"`, pod.Namespace, pod.Name)
}

// welcomeBack finishes a failover that the node's return interrupted, and removes the taint once nothing is left.
func (p *Plan) welcomeBack(x *index, node Node) {
	rescue := Rescue{Node: node, Reason: "it came back after its volumes were fenced"}
	clean := node.HealthyFor >= restoreAfter
	for _, group := range x.groupsOn(node) {
		fenced := slices.ContainsFunc(group.Volumes, func(v Volume) bool { return node.Released[v.Handle] })
		switch {
		case len(group.Pods) == 0:
			clean = false // The kubelet is still unmounting.
		case fenced && x.objection(node, group) == "":
			rescue.Groups = append(rescue.Groups, group)
		}
	}
	for _, name := range x.attachedOn[node.Name] {
		if pv := x.volumes[name]; pv != nil && x.ours(pv) && len(x.usersOf(pv.Spec.CSI.VolumeHandle, node.Name)) == 0 {
			clean = false
		}
	}
	if len(rescue.Groups) > 0 {
		p.Rescues = append(p.Rescues, rescue)
	} else if clean {
		p.Restores = append(p.Restores, node.Node)
	}
}

// objection says why a group's pods must not be deleted, or returns "".
func (x *index) objection(node Node, group Group) string {
	if optedOut(node) {
		return "the node has opted out with " + OptOut
	}
	for _, v := range group.Volumes {
		if v.Claim != nil && optedOut(v.Claim) {
			return fmt.Sprintf("claim %s has opted out with %s", v.Claim.Name, OptOut)
		}
	}
	for _, pod := range group.Pods {
		switch unfenced := x.unfencedVolume(pod); {
		case optedOut(pod):
			return fmt.Sprintf("pod %s has opted out with %s", podName(pod), OptOut)
		case metav1.GetControllerOf(pod) == nil && pod.DeletionTimestamp == nil:
			return fmt.Sprintf("pod %s has no controller that would replace it", podName(pod))
		case unfenced != "":
			return fmt.Sprintf("pod %s also has the single-node volume %q, which Palisade cannot fence", podName(pod), unfenced)
		}
	}
	return ""
}

func optedOut(object metav1.Object) bool {
	return strings.EqualFold(object.GetAnnotations()[OptOut], "false")
}

// unfencedVolume names a volume of the pod that another driver serves and that may have one writer only.
func (x *index) unfencedVolume(pod *corev1.Pod) string {
	for _, source := range pod.Spec.Volumes {
		_, pv := x.bound(pod, source)
		unknown := claimName(pod, source) != "" && pv == nil
		if unknown || pv != nil && !x.ours(pv) && singleNode(pv) || inlineDisk(source.VolumeSource) {
			return source.Name
		}
	}
	return ""
}

func inlineDisk(s corev1.VolumeSource) bool {
	return s.RBD != nil || s.ISCSI != nil || s.FC != nil || s.FlexVolume != nil || s.Cinder != nil || s.PortworxVolume != nil ||
		s.AWSElasticBlockStore != nil || s.GCEPersistentDisk != nil || s.AzureDisk != nil || s.VsphereVolume != nil
}
