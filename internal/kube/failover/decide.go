package failover

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// restoreAfter gives a kubelet that is back the time to find its old volumes, and unmount or report them.
const restoreAfter = 10 * time.Second

// Plan is what to do about an Observation.
type Plan struct {
	Failovers []NodeFailover
	Evictions []Eviction
	Regrants  []Regrant
	// Restores are the nodes whose taint is to be removed.
	Restores []*corev1.Node
	// MarkDowns are the nodes whose daemons the bundled Ceph is to give up.
	MarkDowns []Node
	Events    []kube.Event

	// held says why a volume stays on its node, and the way out.
	held map[placement]string
}

// NodeFailover is the work on one node: taint it, then fence and force-delete each group.
type NodeFailover struct {
	Node Node
	// Failure is why the node is to be tainted. It is empty if it is not.
	Failure string
	Moves   []Move
}

// Move takes a group off its node.
type Move struct {
	Group
	Reason string
	// Silent is how long ago the node went silent.
	Silent time.Duration
	// Released is set if the reason for the move is that one of the volumes was released earlier.
	Released bool
}

// Decide returns what to do. It changes nothing, and reads no clock.
func Decide(o Observation) Plan {
	plan := Plan{held: map[placement]string{}}
	if !o.APIWorks {
		return plan // What was observed may be stale, and no Event could be written.
	}
	x := newIndex(o)
	plan.MarkDowns = x.silentStorage()
	for _, node := range o.Nodes {
		failover, groups := NodeFailover{Node: node}, x.groupsOn(node)
		for _, group := range groups {
			plan.decideGroup(x, &failover, group)
		}
		tainted := kube.HasTaint(node.Node, TaintKey(o.Driver))
		if tainted || optedOut(node) {
			failover.Failure = ""
		}
		if failover.Failure != "" || len(failover.Moves) > 0 {
			plan.Failovers = append(plan.Failovers, failover)
		} else if tainted && x.whyUnable() == "" && x.backAndClean(node, groups) {
			plan.Restores = append(plan.Restores, node.Node)
		}
	}
	plan.Events = append(plan.Events, x.explainWaits(plan.held)...)
	return plan
}

func (p *Plan) decideGroup(x *index, failover *NodeFailover, group Group) {
	node := failover.Node
	if len(group.Pods) == 0 && x.attachment(node.Name, group.Volumes[0]) == nil && !node.leaseOverdue() {
		return // It has been detached. A live kubelet goes on listing it until it can unmount it.
	}
	asked, warnings := x.annotatedTimeout(node, group)
	p.Events = append(p.Events, warnings...)
	failure, byDefault := x.failure(node, group, asked.after), x.failure(node, group, x.After)
	switch {
	case x.releaseNeedsHelp(node, group):
		p.finishRelease(x, failover, group, failure)
	case failure != "":
		p.failOver(x, failover, group, failure)
	case byDefault != "":
		if x.whyPaused() == "" && !node.looksDead() {
			// Taint it now. Kubernetes sees nothing wrong with it, and would put a pod that is deleted by hand back.
			failover.Failure = byDefault
		}
		p.hold(x, node, group, byDefault, cmp.Or(x.whyPaused(), asked.source), x.whyPaused())
	case node.healthy():
		p.regrant(x, node, group)
		p.evictDead(x, node, group)
	}
}

func (p *Plan) failOver(x *index, failover *NodeFailover, group Group, failure string) {
	node, whyPaused := failover.Node, x.whyPaused()
	if whyPaused == "" {
		// Taint the node even if the group stays, so that a pod which is deleted by hand does not come back to it.
		failover.Failure = failure
	}
	unschedulable, tolerating := x.unschedulable(node, group), group.Pods
	if x.holdsUpOthers(node, group) {
		// The fence is a gain even for a pod that cannot move. A DaemonSet's tolerations are not the user's wish:
		// Kubernetes adds them.
		unschedulable, tolerating = "", slices.DeleteFunc(slices.Clone(tolerating), pinnedByOwner)
	}
	var tolerated string
	if stay := tolerationOf(tolerating); stay.after > 0 && x.failure(node, group, stay.after) == "" {
		tolerated = stay.source
	}
	why := cmp.Or(whyPaused, x.blocker(node, group), unschedulable, tolerated)
	if why != "" {
		p.hold(x, node, group, failure, why, whyPaused)
		return
	}
	failover.Moves = append(failover.Moves, Move{Group: group, Reason: failure, Silent: node.silent()})
}

// holdsUpOthers reports whether the node has fallen silent on a CephFS volume that other nodes use. Until it is fenced,
// they wait for its locks and for the files that it has open.
func (x *index) holdsUpOthers(node Node, group Group) bool {
	isOther := func(name string) bool { return name != node.Name }
	return node.HeartbeatSilent >= ShortestSilence && slices.ContainsFunc(group.Volumes, func(v Volume) bool {
		return v.onCephFS() && slices.ContainsFunc(x.attachedTo[v.PV.Name], isOther)
	})
}

// hold leaves a group on its failed node, and says why in an Event.
func (p *Plan) hold(x *index, node Node, group Group, failure, why, whyPaused string) {
	why += ": " + x.wayOut(node, group, whyPaused)
	state := fmt.Sprintf("has failed (%s)", failure)
	if node.healthy() {
		state = "does not give up a volume that was released"
	}
	explanation := fmt.Sprintf("That node %s, but failover has not acted because %s", state, why)
	for _, v := range group.Volumes {
		p.held[placement{node.Name, v.Handle}] = explanation
	}
	p.Events = append(p.Events, kube.Event{
		About: group.about(node.Node), Warning: true, Reason: "FailoverHeld",
		Message: fmt.Sprintf("node %q %s, but keeps volume %s because %s", node.Name, state, group.volumeNames(), why),
	})
}

// backAndClean reports whether a node has been healthy for a while, and has nothing left of the pods that were moved.
func (x *index) backAndClean(node Node, groups []Group) bool {
	unsettled := func(group Group) bool { return len(group.Pods) == 0 || !node.hasRead(group) }
	unused := func(name string) bool {
		pv := x.volumes[name]
		return pv != nil && x.ours(pv) && len(x.usersOf(pv.Spec.CSI.VolumeHandle, node.Name)) == 0
	}
	return node.healthy() && node.HealthyFor >= restoreAfter &&
		!slices.ContainsFunc(groups, unsettled) && !slices.ContainsFunc(x.attachedOn[node.Name], unused)
}
