package failover

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// stepDownAfter leaves the other replica's attacher the time to take over before lostLinkAfter.
const stepDownAfter = 20 * time.Second

// shouldStepDown reports whether this replica has lost Ceph while another still has it. Its sidecars would stay the
// leaders, and no volume could be attached or detached. When this process exits they exit too, and they do not lead
// again until it is ready.
func (c *Controller) shouldStepDown(o Observation) bool {
	// A replica that has never been ready has no sidecar that leads.
	c.wasReady = c.wasReady || o.CephWorks
	alone := c.wasReady && !o.CephWorks && hasReadyReplica(o, c.Pod)
	return heldFor(&c.seen, alone, condition{what: "alone without Ceph"}) >= stepDownAfter
}

func hasReadyReplica(o Observation, name string) bool {
	pods := o.Pods
	i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return podName(pod) == name })
	if i < 0 || metav1.GetControllerOf(pods[i]) == nil {
		return false
	}
	owner := metav1.GetControllerOf(pods[i]).UID
	return slices.ContainsFunc(pods, func(other *corev1.Pod) bool {
		controller := metav1.GetControllerOfNoCopy(other)
		sibling := other != pods[i] && controller != nil && controller.UID == owner
		// A dead node's pods stay Ready for most of a minute, and Ceph may stall meanwhile if it had an OSD.
		return sibling && kube.PodReady(other) && !terminating(other) && !o.LeaseOverdue[other.Spec.NodeName]
	})
}
