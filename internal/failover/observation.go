// Package failover moves pods off failed nodes, after fencing their volumes, and says in Events why a pod waits.
//
// Decide is a pure function from an Observation to a Plan. Controller makes the observations and carries out the
// plans. Every step is conditional or idempotent, so all controller replicas run it and none has to be elected.
package failover

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

const (
	// OptOut is the annotation that, set to "false" on a pod, a claim or a node, keeps failover away from it.
	OptOut = "palisade.rbd.csi/failover"

	// ShortestSilence is the least that Observation.After can be: two missed heartbeats. The new node's kubelet may
	// take 10 s to report a volume and so to mount it, which leaves no more of a failover in 20 s.
	ShortestSilence = 4 * time.Second

	// A kubelet renews its Lease four times in each Lease duration, and a little late.
	leaseSlack           = 2 * time.Second
	defaultLeaseDuration = 40 * time.Second
	// expirySlack puts the end of a Lease 6 s before Kubernetes marks its node Unknown, for the same reason.
	expirySlack = 4 * time.Second
	// heartbeatOverdue is four missed heartbeats.
	heartbeatOverdue = 8 * time.Second
	// heartbeatLag is how much longer than its Lease or its machine a dead node's heartbeat can have been silent.
	heartbeatLag = 4 * time.Second
	// unknownAfter gives kubelets the time to report again after an outage of the API server.
	unknownAfter  = 30 * time.Second
	notReadyAfter = time.Minute
	// restoreAfter gives a kubelet that is back the time to find its old volumes, and unmount or report them.
	restoreAfter = 10 * time.Second
	// explainAfter keeps the Event about a held volume off pods that wait only for an ordinary move.
	explainAfter = 5 * time.Second
)

// TaintKey returns the key of the NoSchedule taint on the nodes that a driver has failed over.
func TaintKey(driver string) string { return driver + "/failed" }

// Observation is all that a decision rests on.
type Observation struct {
	Driver string
	// Enabled is false where failover is turned off, and only Events are wanted.
	Enabled bool
	// After is the shortest silence of a node that counts as a failure.
	After time.Duration
	// Now only tells the age of pods.
	Now time.Time
	// APIWorks and CephWorks are the state of this controller's own links.
	APIWorks, CephWorks bool

	// Recovering is set for a while after most nodes looked dead. They come back one by one, and the last have not failed.
	Recovering bool

	// Nodes holds those that run the node plugin.
	Nodes       []Node
	Pods        []*corev1.Pod
	Claims      []*corev1.PersistentVolumeClaim
	Volumes     []*corev1.PersistentVolume
	Attachments []*storagev1.VolumeAttachment
}

// Node is a node and its signs of life. The durations are by the controller's clock, and count only the time
// for which it could have seen a sign.
type Node struct {
	*corev1.Node
	LeaseVersion    string
	LeaseDuration   time.Duration
	LeaseSilent     time.Duration
	HeartbeatSilent time.Duration
	// MachineSilent is for how long the node's kernel has not answered this controller, which it once did.
	MachineSilent time.Duration
	// NotReadyFor is how long the Ready condition has been False.
	NotReadyFor time.Duration
	// HealthyFor is how long the node has been healthy without a break.
	HealthyFor time.Duration
	// Released says, by handle, which volumes have been taken from the node. It is read for tainted nodes that are
	// back, and is nil where it is not known.
	Released map[string]bool
}

func readiness(node *corev1.Node) corev1.ConditionStatus {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition.Status
		}
	}
	return corev1.ConditionUnknown
}

func (n Node) leaseOverdue() bool { return n.LeaseSilent >= n.LeaseDuration/4+leaseSlack }

// unreachable discounts a machine that has renewed its Lease since it went silent: only the way to it is blocked.
func (n Node) unreachable() bool {
	return n.MachineSilent > 0 && n.LeaseSilent >= n.MachineSilent-leaseSlack
}

// failure says why the node counts as failed, or returns "". No silence counts that is shorter than after.
func (n Node) failure(after time.Duration) string {
	ready, bothSilent := readiness(n.Node), min(n.LeaseSilent, n.HeartbeatSilent) >= after
	switch {
	case bothSilent && n.unreachable() && n.MachineSilent >= after && n.HeartbeatSilent <= n.MachineSilent+heartbeatLag:
		// A heartbeat that stopped earlier says only that the plugin is down, and one lost connection is too little.
		return "its machine and its Ceph heartbeat are both silent"
	case bothSilent && n.leaseOverdue() && n.HeartbeatSilent >= heartbeatOverdue:
		return "its kubelet and its Ceph heartbeat are both silent"
	case n.LeaseSilent >= max(after, n.LeaseDuration+expirySlack):
		return "its kubelet is silent and its Lease has expired"
	case ready == corev1.ConditionUnknown && n.LeaseSilent >= max(after, unknownAfter):
		return "its kubelet is silent and its Ready condition is Unknown"
	case ready == corev1.ConditionFalse && n.NotReadyFor >= max(after, notReadyAfter):
		return fmt.Sprintf("it has been NotReady for %.0f s", max(after, notReadyAfter).Seconds())
	}
	return ""
}

// looksDead is quicker than failure, so that of several nodes which die together none fails before the others count.
func (n Node) looksDead() bool {
	bothStopped := n.HeartbeatSilent >= heartbeatOverdue/2 && n.LeaseSilent >= n.HeartbeatSilent-heartbeatLag
	return readiness(n.Node) != corev1.ConditionTrue || n.leaseOverdue() || bothStopped || n.unreachable()
}

// mostLookDead also returns how many do.
func mostLookDead(nodes []Node) (dead int, most bool) {
	for _, node := range nodes {
		if node.looksDead() {
			dead++
		}
	}
	return dead, 2*dead > len(nodes)
}

// healthy reports whether the node could take a volume now.
func (n Node) healthy() bool { return !n.looksDead() && n.HeartbeatSilent < heartbeatOverdue }
