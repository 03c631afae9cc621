package failover

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// explainWaits returns an Event for each pod that waits for a volume which is held elsewhere. Kubernetes makes
// such a pod wait without calling the driver, so the driver's own refusal never reaches it.
func (x *index) explainWaits(held holds) []kube.Event {
	var events []kube.Event
	for _, pod := range x.Pods {
		if pod.Status.Phase != corev1.PodPending || pod.DeletionTimestamp != nil || x.Now.Sub(pod.CreationTimestamp.Time) < explainAfter {
			continue
		}
		for _, v := range x.volumesOf(pod) {
			for _, holder := range x.attachedTo[v.PV.Name] {
				if message := x.explainWait(pod, v, holder, held); message != "" {
					events = append(events, kube.Event{
						About: slices.Concat(kube.Refer(pod), kube.Refer(v.Claim)), Warning: true, Reason: "VolumeHeld", Message: message,
					})
				}
			}
		}
	}
	return events
}

func (x *index) explainWait(pod *corev1.Pod, v Volume, holder string, held holds) string {
	elsewhere := singleNode(v.PV) && pod.Spec.NodeName != "" && pod.Spec.NodeName != holder
	unschedulable := pod.Spec.NodeName == "" && slices.Contains(v.PV.Spec.AccessModes, corev1.ReadWriteOncePod)
	if !elsewhere && !unschedulable {
		return ""
	}
	users := x.usersOf(v.Handle, holder)
	message := fmt.Sprintf("pod %s waits: volume %s is still being used by node %q", pod.Name, v, holder)
	if len(users) > 0 {
		message += fmt.Sprintf(" (pod %s)", podName(users[0]))
	}

	if why, ok := held[[2]string{holder, v.Handle}]; ok {
		return fmt.Sprintf("%s. That node has failed, but failover has not acted because %s", message, why)
	}
	i := slices.IndexFunc(x.Nodes, func(n Node) bool { return n.Name == holder })
	switch {
	case i < 0 || x.Nodes[i].failure(x.After) != "":
		return "" // The volume is on its way.
	case x.Nodes[i].looksDead():
		return message + ". That node is not answering: failover will act if it stays so"
	case len(users) == 0:
		return message + ". Failover has not acted because that node is alive: wait for it to unmount the volume, or see its node plugin's log"
	}
	return fmt.Sprintf(`%s. Failover has not acted because that node is alive: stop the pod there, as with "kubectl -n %s delete pod %s"`,
		message, users[0].Namespace, users[0].Name)
}
