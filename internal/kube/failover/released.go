package failover

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// Regrant gives a released volume back to its node, where a new pod waits for it.
type Regrant struct {
	Node   *corev1.Node
	Volume Volume
	// Epoch is that of the hold that was released.
	Epoch uint64
}

// releaseNeedsHelp reports whether a volume was taken from a group, and its kubelet will not stop the pods or unmount
// it. Either an operator has released the volume, or a failover was interrupted after its fence.
func (x *index) releaseNeedsHelp(node Node, group Group) bool {
	if !slices.ContainsFunc(group.Volumes, func(v Volume) bool { return node.Volumes[v.Handle].Taken }) {
		return false
	}
	interrupted := kube.HasTaint(node.Node, TaintKey(x.Driver)) && x.blocker(node, group) == ""
	return !node.healthy() || interrupted || group.abandoned() || x.stuckTerminating(node, group)
}

// finishRelease moves the group without any wait or pause, because its pods have already lost their volume for good.
func (p *Plan) finishRelease(x *index, failover *NodeFailover, group Group, failure string) {
	node, whyUnable := failover.Node, x.whyUnable()
	failure = cmp.Or(failure, "a volume was released from it")
	if whyUnable == "" && !node.healthy() {
		failover.Failure = failure
	}
	why := whyUnable
	for _, pod := range group.remaining() {
		if !x.stuck(pod) { // An opt-out no longer counts once the pod is deleted and its volume released.
			why = cmp.Or(why, x.mustStay(node, pod))
		}
		why = cmp.Or(why, x.unfenceableVolume(pod), x.comesBack(pod))
	}
	switch {
	case why == "":
		move := Move{Group: group, Reason: failure, Silent: node.silent(), Released: true}
		failover.Moves = append(failover.Moves, move)
	case !node.healthy() || x.stuckTerminating(node, group):
		p.hold(x, node, group, failure, why, whyUnable)
	}
}

// regrant gives a released volume back to its node if a new pod waits for it there. Kubernetes takes the volume for
// attached, so it would never ask the driver to publish it again.
func (p *Plan) regrant(x *index, node Node, group Group) {
	for _, v := range group.Volumes {
		state, attachment := node.Volumes[v.Handle], x.attachment(node.Name, v)
		if !state.Fenced || attachment == nil || attachment.DeletionTimestamp != nil {
			continue
		}
		staying := slices.DeleteFunc(x.usersOf(v.Handle, node.Name), terminating)
		isNew := func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodPending && !state.deadFor(pod) }
		if slices.ContainsFunc(staying, isNew) {
			p.Regrants = append(p.Regrants, Regrant{Node: node.Node, Volume: v, Epoch: state.Epoch})
		}
	}
}

func terminating(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }
