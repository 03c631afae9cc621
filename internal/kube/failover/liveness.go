package failover

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

const (
	// DefaultSilence is about the outage that a failover itself causes, so a shorter silence is better waited out.
	DefaultSilence = 15 * time.Second
	// ShortestSilence is two missed heartbeats.
	ShortestSilence = 4 * time.Second

	// A kubelet renews its Lease four times in each Lease duration, and a little late.
	leaseSlack           = 2 * time.Second
	defaultLeaseDuration = 40 * time.Second
	// heartbeatOverdue is four missed heartbeats.
	heartbeatOverdue = 8 * time.Second
	// heartbeatLag is how much longer than its Lease or its machine a dead node's heartbeat can have been silent.
	heartbeatLag = 4 * time.Second
	// retransmitSlack is how long after a blip TCP may take to resend a heartbeat. A machine's answer comes at once.
	retransmitSlack = 5 * time.Second

	lostLinkAfter = time.Minute
	// lapseConfirmed is long enough for two reads of an image's watchers.
	lapseConfirmed = 2 * readInterval
	// unknownAfter comes on top of Kubernetes' own wait. Together they are longer than the 45 s that a kubelet takes to
	// switch away from a silent API server.
	unknownAfter = 30 * time.Second
	// staleTogether is how far apart the Leases of kubelets that lose one API server can stop.
	staleTogether = 15 * time.Second
	// stuckAfter is how long past its grace period a deleted pod may stay.
	stuckAfter = 30 * time.Second
	// abandonedAfter is how long an unmount may take.
	abandonedAfter = time.Minute
)

// failure says why the node has failed a group, or returns "". No silence counts that is shorter than after.
func (x *index) failure(node Node, group Group, after time.Duration) string {
	ready := readiness(node.Node)
	kubeletSilent := min(node.ReadinessFor, node.LeaseSilent) >= max(after, unknownAfter)
	switch {
	case node.machineDown(after):
		return "its machine, its kubelet and its Ceph heartbeat are all silent"
	case node.downWithoutProbe(after):
		return "its kubelet and its Ceph heartbeat are both silent"
	case node.HeartbeatSilent >= max(after, lostLinkAfter) && node.watchesLapsed(group) && !x.mostLackCeph():
		return "it has lost its link to Ceph: its heartbeat is silent and its watches have lapsed"
	case ready == corev1.ConditionTrue:
		return ""
	case ready == corev1.ConditionUnknown && kubeletSilent && !x.othersStaleWith(node):
		return "its kubelet is silent and its Ready condition is Unknown"
	case node.ReadinessFor >= max(after, stuckAfter) && x.stuckTerminating(node, group):
		return fmt.Sprintf("its Ready condition is %s, and it does not give up the volumes of deleted pods", ready)
	}
	return ""
}

func (n Node) silent() time.Duration { return max(n.LeaseSilent, n.HeartbeatSilent) }

func (n Node) leaseOverdue() bool { return n.LeaseSilent >= n.LeaseDuration/4+leaseSlack }

// unreachable reports whether the machine has stopped answering the probe. It does not count if the Lease was renewed
// since then, because that means that only the probe is blocked.
func (n Node) unreachable() bool {
	return n.Machine.Silent > 0 && n.LeaseAge >= n.Machine.Silent-leaseSlack
}

func (n Node) machineDown(after time.Duration) bool {
	// A heartbeat that stopped earlier says only that the plugin is down, so then the Lease must be overdue too.
	together := n.HeartbeatSilent <= n.Machine.Silent+heartbeatLag
	heartbeatAfter := after
	if n.StalledCeph { // the stall was the first part of its silence
		heartbeatAfter = min(after, max(after-heartbeatOverdue, ShortestSilence))
	}
	allSilent := min(n.Machine.Silent, n.LeaseSilent) >= after && n.HeartbeatSilent >= heartbeatAfter
	return n.unreachable() && allSilent && (together || n.leaseOverdue())
}

// downWithoutProbe judges a machine that the probe cannot reach, as behind a firewall, by its Lease and heartbeat.
func (n Node) downWithoutProbe(after time.Duration) bool {
	unprobed := !n.Machine.Answers && !n.unreachable()
	together := n.HeartbeatSilent <= n.LeaseAge+heartbeatLag
	return unprobed && together && n.leaseOverdue() && min(n.LeaseSilent, n.HeartbeatSilent) >= after+retransmitSlack
}

// watchesLapsed reports whether the group's mappings have lost Ceph. A read-only mapping keeps no watch, so it is
// judged by the node's other mappings.
func (n Node) watchesLapsed(group Group) bool {
	ownLapsed := slices.ContainsFunc(group.Volumes, func(v Volume) bool { return n.Volumes[v.Handle].lapsed() })
	return ownLapsed || n.HasLapsed && !n.watches() && n.hasRead(group)
}

// watches reports whether one of the node's mappings is known to reach Ceph.
func (n Node) watches() bool {
	for _, state := range n.Volumes {
		if state.Watch == record.WatchAlive {
			return true
		}
	}
	return false
}

func (s VolumeState) lapsed() bool { return s.LapsedFor >= lapseConfirmed }

func (n Node) hasRead(group Group) bool {
	return !slices.ContainsFunc(group.Volumes, func(v Volume) bool { return !n.Volumes[v.Handle].Read })
}

func (x *index) mostLackCeph() bool {
	return 2*count(x.Nodes, func(n Node) bool { return n.HeartbeatSilent >= heartbeatOverdue }) > len(x.Nodes)
}

// othersStaleWith reports whether another Lease stopped with the node's. The fault is then likely an API server's.
func (x *index) othersStaleWith(node Node) bool {
	return slices.ContainsFunc(x.Nodes, func(other Node) bool {
		return other.Name != node.Name && other.leaseOverdue() && (other.LeaseAge-node.LeaseAge).Abs() <= staleTogether
	})
}

// stuckTerminating reports whether all the group's pods were deleted, as by Kubernetes' own eviction, and the node has
// not stopped them or unmounted their volume in time.
func (x *index) stuckTerminating(node Node, group Group) bool {
	if len(group.Pods) == 0 {
		return node.Volumes[group.Volumes[0].Handle].AbandonedFor >= abandonedAfter
	}
	return count(group.Pods, x.stuck) == len(group.Pods)
}

func (x *index) stuck(pod *corev1.Pod) bool {
	grace := pod.DeletionGracePeriodSeconds
	return grace != nil && x.TerminatingFor[pod.UID] >= time.Duration(*grace)*time.Second+stuckAfter
}

// looksDead turns true sooner than failure does. So when many nodes die together, all of them look dead, and failover
// pauses, before the first is failed over.
func (n Node) looksDead() bool {
	bothStopped := n.HeartbeatSilent >= heartbeatOverdue/2 && n.LeaseSilent >= n.HeartbeatSilent-heartbeatLag
	return readiness(n.Node) != corev1.ConditionTrue || n.leaseOverdue() || bothStopped || n.unreachable()
}

// mostLookDead returns how many nodes look dead, and whether that is more than half.
func mostLookDead(nodes []Node) (dead int, most bool) {
	dead = count(nodes, Node.looksDead)
	return dead, 2*dead > len(nodes)
}

// healthy reports whether the node could take a volume now.
func (n Node) healthy() bool { return !n.looksDead() && n.HeartbeatSilent < heartbeatOverdue }

func count[T any](all []T, match func(T) bool) (matches int) {
	for _, one := range all {
		if match(one) {
			matches++
		}
	}
	return matches
}
