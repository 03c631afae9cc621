// Package failover moves pods off failed nodes, after fencing their volumes, and restarts those whose volume has died.
// It says in Events why a pod waits.
//
// Decide is a pure function from an Observation to a Plan. Controller makes the observations and carries out the
// plans. Every step is conditional or idempotent, so all controller replicas run it and none has to be elected.
package failover

import (
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// TaintKey returns the key of the NoSchedule taint on the nodes that a driver has failed over.
func TaintKey(driver string) string { return driver + "/failed" }

// Objects is a copy of the cluster.
type Objects struct {
	// APIWorks is false while the copy may be stale.
	APIWorks    bool
	AllNodes    []*corev1.Node
	Leases      []*coordinationv1.Lease
	Namespaces  []*corev1.Namespace
	Pods        []*corev1.Pod
	PVCs        []*corev1.PersistentVolumeClaim
	Volumes     []*corev1.PersistentVolume
	Attachments []*storagev1.VolumeAttachment
}

// Observation is all that a decision rests on.
type Observation struct {
	Objects
	Driver string
	// Enabled is false where failover is turned off, and only Events are wanted.
	Enabled bool
	// After is how long a dead node's silence is waited out, where no annotation says otherwise.
	After time.Duration
	// Now is used only to find the age of pods.
	Now time.Time
	// CephWorks says whether Ceph takes this controller's writes.
	CephWorks bool
	// BundledCeph is set for the chart's own Ceph, the only one that is ever told of a dead node.
	BundledCeph bool
	// Recovering is set for a while after most nodes looked dead. They come back one by one, and the slowest must not
	// be taken for failed.
	Recovering bool

	// Nodes holds those that run the node plugin.
	Nodes []Node
	// LeaseOverdue is by node name, and also covers the nodes that run no plugin.
	LeaseOverdue map[string]bool
	// TerminatingFor is how long each deleted pod has been seen to stay.
	TerminatingFor map[types.UID]time.Duration
	// Returned holds the Pending pods that are newer than their node's taint, as one is whose template names the node.
	Returned map[types.UID]bool
}

// Node is a node and what shows that it is alive. The durations are by the controller's clock, and count only the time
// in which the controller could have seen a change.
type Node struct {
	*corev1.Node
	Machine         Machine
	LeaseVersion    string
	LeaseDuration   time.Duration
	LeaseSilent     time.Duration
	HeartbeatSilent time.Duration
	// LeaseAge is like LeaseSilent, but also counts the time in which the API server was out of reach.
	// It shows whether the Lease stopped before or after the heartbeat and the machine.
	LeaseAge time.Duration
	// ReadinessFor is how long the Ready condition has had its present status.
	ReadinessFor time.Duration
	// HealthyFor is how long the node has been healthy without a break.
	HealthyFor time.Duration
	// HasLapsed is set once all the node's watches have lapsed, and stays set while its heartbeat is silent.
	// It must be remembered, because a mapping that has been fenced shows no watch any more.
	HasLapsed bool
	// MarkDownDone is set once the bundled Ceph has been told of the machine's present silence.
	// StalledCeph is set too if the node had OSDs, so that no heartbeat could be written or missed until then.
	MarkDownDone, StalledCeph bool
	// Volumes is by handle.
	Volumes map[string]VolumeState
}

// Machine is how a node's kernel responds to this controller.
type Machine struct {
	Answers bool
	// Silent is for how long it has not answered. It is zero for a machine that never did.
	Silent time.Duration
}

// VolumeState is what is known of one volume on one node.
type VolumeState struct {
	// Holding is read only for volumes that are not plainly in order. Read is false while it is not known.
	record.Holding
	Read bool
	// LapsedFor is how long the watch of the node's client has been seen to be gone.
	LapsedFor time.Duration
	// AbandonedFor is how long the node has had the volume with no pod to use it.
	AbandonedFor time.Duration

	Dead volume.DeadTargets
	// DeadFor is how long a pod has been on a dead target. Deaths counts the recent deaths, this one included.
	DeadFor time.Duration
	Deaths  int
}

func readiness(node *corev1.Node) corev1.ConditionStatus {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition.Status
		}
	}
	return corev1.ConditionUnknown
}
