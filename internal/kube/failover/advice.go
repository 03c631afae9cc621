package failover

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// explainAfter is how old a Pending pod must be to get a VolumeHeld Event. An ordinary move is over sooner.
const explainAfter = 5 * time.Second

// deleteCommand returns the kubectl command for pods of one namespace.
func deleteCommand(pods ...*corev1.Pod) string {
	command := fmt.Sprintf("kubectl -n %s delete pod", pods[0].Namespace)
	for _, pod := range pods {
		command += " " + pod.Name
	}
	return command
}

// wayOut says how an operator frees the volumes that failover leaves on a failed node.
func (x *index) wayOut(node Node, group Group, whyPaused string) string {
	pods := group.remaining()
	switch {
	case !x.CephWorks:
		return "see the controller's log, and mend Ceph or the link to it"
	case whyPaused != "" || optedOut(node) || group.abandoned():
		return fmt.Sprintf(`bring the node back or, once it is off, give it up with `+
			`"kubectl taint node %s %s=nodeshutdown:NoExecute"`, node.Name, corev1.TaintNodeOutOfService)
	case slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return x.unfenceableVolume(pod) != "" }):
		return fmt.Sprintf(`bring the node back or, only once it is off, free the volume with "%s --force"`,
			deleteCommand(pods...))
	case slices.ContainsFunc(group.Pods, func(pod *corev1.Pod) bool { return x.comesBack(pod) != "" }):
		return fmt.Sprintf(`bring the node back, or let the pod's template run on another and then "%s --force"`,
			deleteCommand(pods...))
	}
	return fmt.Sprintf(`bring the node back, or free the volume with "%s --force"`, deleteCommand(pods...))
}

// wayToRestart says how an operator restarts a pod on a healthy node.
func (x *index) wayToRestart(pod *corev1.Pod) string {
	if x.writesForeignDisk(pod) != "" {
		return "scale its workload to zero, and back only once the pod is gone"
	}
	return fmt.Sprintf(`restart it with "%s"`, deleteCommand(pod))
}

// explainWaits returns an Event for each pod that waits for a volume which is held elsewhere. Kubernetes makes
// such a pod wait without calling the driver, so the driver's own refusal never reaches it.
func (x *index) explainWaits(held map[placement]string) []kube.Event {
	var events []kube.Event
	for _, pod := range x.Pods {
		age := x.Now.Sub(pod.CreationTimestamp.Time)
		if pod.Status.Phase != corev1.PodPending || terminating(pod) || age < explainAfter {
			continue
		}
		for _, v := range x.volumesOf(pod) {
			for _, holder := range x.attachedTo[v.PV.Name] {
				if message := x.explainWait(pod, v, holder, held); message != "" {
					events = append(events, kube.Event{
						About:   slices.Concat(kube.Refer(pod), kube.Refer(v.PVC)),
						Warning: true, Reason: "VolumeHeld", Message: message,
					})
				}
			}
		}
	}
	return events
}

func (x *index) explainWait(pod *corev1.Pod, v Volume, holder string, held map[placement]string) string {
	elsewhere := singleNode(v.PV) && pod.Spec.NodeName != "" && pod.Spec.NodeName != holder
	unschedulable := pod.Spec.NodeName == "" && allows(v.PV, corev1.ReadWriteOncePod)
	if !elsewhere && !unschedulable {
		return ""
	}
	users := x.usersOf(v.Handle, holder)
	message := fmt.Sprintf("pod %s waits: volume %s is still being used by node %q", pod.Name, v, holder)
	if len(users) > 0 {
		message += fmt.Sprintf(" (pod %s)", podName(users[0]))
	}
	if why, ok := held[placement{holder, v.Handle}]; ok {
		return message + ". " + why
	}
	i := slices.IndexFunc(x.Nodes, func(n Node) bool { return n.Name == holder })
	if i < 0 {
		return ""
	}
	if advice := x.adviseWaiter(x.Nodes[i], Group{Pods: users, Volumes: []Volume{v}}); advice != "" {
		return message + ". " + advice
	}
	return ""
}

// adviseWaiter says what to do about the group's one volume, for which failover has given no advice of its own.
// It returns "" if the volume is about to be freed.
func (x *index) adviseWaiter(holder Node, group Group) string {
	v := group.Volumes[0]
	staying := slices.DeleteFunc(slices.Clone(group.Pods), terminating)
	release := fmt.Sprintf(`fence it with "palisade release %s/%s"`, v.PVC.Namespace, v.PVC.Name)
	switch {
	case x.failure(holder, group, x.After) != "" || x.releaseNeedsHelp(holder, group):
		return ""
	case !x.Enabled && (!holder.healthy() || len(staying) == 0):
		return "Failover is turned off: wait for that node to unmount the volume, or " +
			x.wayOut(holder, group, x.whyUnable())
	case holder.looksDead():
		return "That node is not ready or not answering: wait for it or for failover, or " + release
	case !holder.healthy():
		return "That node's plugin is down or cut off from Ceph: bring it back, or " + release
	case len(staying) == 0:
		return "Failover has not acted because that node is alive: " +
			"wait for it to unmount the volume or, if it cannot, " + release
	}
	return fmt.Sprintf(`Failover has not acted because that node is alive: stop the pod there, as with "%s"`,
		deleteCommand(staying...))
}
