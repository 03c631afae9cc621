package failover

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
)

// unschedulable says which pod of a group has no other node to run on, or returns "". Moving that pod would gain
// nothing, and would stop it if its node is only cut off from Kubernetes. Free CPU and memory are not counted,
// since preemption or an autoscaler may make room.
func (x *index) unschedulable(failed Node, group Group) string {
	for _, pod := range group.remaining() {
		fits := func(node Node) bool { return node.Name != failed.Name && node.healthy() && x.fits(pod, node) }
		if pod.DeletionTimestamp == nil && !slices.ContainsFunc(x.Nodes, fits) || pinnedByOwner(pod) {
			return fmt.Sprintf("pod %s has no other node to run on", podName(pod))
		}
	}
	return ""
}

func pinnedByOwner(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return owner != nil && owner.Kind == "DaemonSet"
}

func (x *index) fits(pod *corev1.Pod, node Node) bool {
	blocksScheduling := func(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }
	_, untolerated := scheduling.FindMatchingUntoleratedTaint(
		klog.Logger{}, node.Spec.Taints, pod.Spec.Tolerations, blocksScheduling, true)
	selected, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node.Node) // A bad selector matches nothing.
	return selected && !untolerated && !node.Spec.Unschedulable &&
		x.reachesVolumes(pod, node) && !x.violatesAntiAffinity(pod, node)
}

func (x *index) reachesVolumes(pod *corev1.Pod, node Node) bool {
	for _, source := range pod.Spec.Volumes {
		_, pv := x.bound(pod, source)
		if source.Ephemeral != nil || pv == nil || pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
			continue // A replacement gets an ephemeral volume of its own.
		}
		if matches, _ := scheduling.MatchNodeSelectorTerms(node.Node, pv.Spec.NodeAffinity.Required); !matches {
			return false
		}
	}
	return true
}

// violatesAntiAffinity reports whether the pod's required anti-affinity keeps it off the node.
func (x *index) violatesAntiAffinity(pod *corev1.Pod, node Node) bool {
	if pod.Spec.Affinity == nil || pod.Spec.Affinity.PodAntiAffinity == nil {
		return false
	}
	for _, term := range pod.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
		selector, err := metav1.LabelSelectorAsSelector(term.LabelSelector)
		domain, inDomain := node.Labels[term.TopologyKey]
		if err != nil || !inDomain {
			continue
		}
		namespaces := term.Namespaces
		if len(namespaces) == 0 {
			namespaces = []string{pod.Namespace}
		}
		conflicts := func(other *corev1.Pod) bool {
			return other != pod && slices.Contains(namespaces, other.Namespace) &&
				selector.Matches(labels.Set(other.Labels))
		}
		for _, neighbour := range x.Nodes {
			sameDomain := neighbour.Labels[term.TopologyKey] == domain
			if sameDomain && slices.ContainsFunc(x.podsOn[neighbour.Name], conflicts) {
				return true
			}
		}
	}
	return false
}
