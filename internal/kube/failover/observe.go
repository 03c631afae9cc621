package failover

import (
	"context"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/stopwatch"
)

// watchesAfter is how long a heartbeat is silent before the node's watches are read. The result is then known by
// lostLinkAfter.
const watchesAfter = lostLinkAfter - 15*time.Second

// observer is what a controller remembers from one round to the next. It is for one goroutine.
type observer struct {
	// seen starts from zero after a time in which the controller could not see the cluster. ages never does.
	seen, ages stopwatch.Rounds[condition]
	lastRound  time.Time
	recovery   recovery
	holdings   *holdingCache
	// deaths has no node in the key of a single-node volume, whose count follows it from node to node.
	deaths map[placement]deathCount
}

// A condition is something that is true of a node or a pod. With another detail, it is timed from zero again.
type condition struct{ what, subject, detail string }

// heldFor returns for how long a condition has held, or zero if it does not hold now.
func heldFor(rounds *stopwatch.Rounds[condition], holds bool, c condition) time.Duration {
	if !holds {
		return 0
	}
	return rounds.Observe(c)
}

// beginRound returns the time since the last round.
func (o *observer) beginRound(now time.Time, apiWorks bool) time.Duration {
	gap := now.Sub(o.lastRound)
	o.lastRound = now
	o.seen.Begin(now)
	o.ages.Begin(now)
	wasFrozen := gap > apiProbeTimeout
	if wasFrozen || !apiWorks {
		o.seen.Restart()
	}
	return gap
}

type deathCount struct {
	count   int
	lastPod types.UID
	last    time.Time
}

// recovery is how much longer failover stays paused. It grows while most nodes look dead, up to unknownAfter, and
// shrinks afterwards. So a short outage of most nodes delays a real failover only briefly.
type recovery time.Duration

func (r recovery) advance(nodes []Node, elapsed time.Duration) recovery {
	if _, most := mostLookDead(nodes); most {
		return min(r+recovery(elapsed), recovery(unknownAfter))
	}
	return max(r-recovery(elapsed), 0)
}

// observe waits for nothing: it reads only what is in memory.
func (c *Controller) observe(ctx context.Context) Observation {
	o := Observation{
		Objects: c.Cluster.Objects(), Driver: c.Driver, Enabled: c.Enabled, After: c.After, Now: time.Now(),
		CephWorks: c.storage.Works(), BundledCeph: c.MarkDown != nil, TerminatingFor: map[types.UID]time.Duration{},
	}
	gap := c.beginRound(o.Now, o.APIWorks)

	for _, pod := range o.Pods {
		if terminating(pod) {
			o.TerminatingFor[pod.UID] = c.seen.Observe(condition{what: "terminating", subject: string(pod.UID)})
		}
	}
	o.Nodes, o.LeaseOverdue = c.observeNodes(ctx, o.Objects)
	o.Returned = c.observeReturnedPods(o)
	x := newIndex(o)
	for i, node := range o.Nodes {
		c.observeVolumes(ctx, x, node)
		o.Nodes[i].HasLapsed = c.hasLapsed(node, o.CephWorks)
	}
	c.holdings.forgetUnwanted(o.Now)
	maps.DeleteFunc(c.deaths, func(_ placement, d deathCount) bool { return o.Now.Sub(d.last) > forgetDeathsAfter })
	c.recovery = c.recovery.advance(o.Nodes, min(gap, apiProbeTimeout))
	o.Recovering = c.recovery > 0
	return o
}

// observeNodes returns the nodes that run the plugin, and says of every node whether its Lease is overdue.
func (c *Controller) observeNodes(ctx context.Context, objects Objects) ([]Node, map[string]bool) {
	selector := c.PluginLabels.AsSelectorPreValidated()
	lacksPlugin := func(node *corev1.Node) bool { return !selector.Matches(labels.Set(node.Labels)) }
	var machines map[string]Machine
	if c.Enabled {
		machines = c.Cluster.Machines(ctx, slices.DeleteFunc(slices.Clone(objects.AllNodes), lacksPlugin))
	}
	leases := map[string]*coordinationv1.Lease{}
	for _, lease := range objects.Leases {
		leases[lease.Name] = lease
	}
	var nodes []Node
	leaseOverdue := map[string]bool{}
	for _, object := range objects.AllNodes {
		name := object.Name
		node := c.observeLease(object, leases[name])
		leaseOverdue[name] = node.leaseOverdue()
		if lacksPlugin(object) {
			continue
		}
		node.Machine = machines[name]
		c.observeMarkDown(&node)
		node.HeartbeatSilent = c.storage.Silence(name)
		node.Volumes = map[string]VolumeState{}
		node.ReadinessFor = c.seen.Observe(condition{"readiness", name, string(readiness(object))})
		node.HealthyFor = heldFor(&c.seen, node.healthy(), condition{what: "healthy", subject: name})
		nodes = append(nodes, node)
	}
	return nodes, leaseOverdue
}

func (c *Controller) observeLease(object *corev1.Node, lease *coordinationv1.Lease) Node {
	node := Node{Node: object, LeaseDuration: defaultLeaseDuration}
	if lease != nil {
		node.LeaseVersion = lease.ResourceVersion
		if seconds := lease.Spec.LeaseDurationSeconds; seconds != nil {
			node.LeaseDuration = time.Duration(*seconds) * time.Second
		}
	}
	sameLease := condition{"lease", node.Name, node.LeaseVersion}
	node.LeaseSilent, node.LeaseAge = c.seen.Observe(sameLease), c.ages.Observe(sameLease)
	return node
}

// observeVolumes fills in node.Volumes.
func (c *Controller) observeVolumes(ctx context.Context, x *index, node Node) {
	troubled := !node.healthy() || kube.HasTaint(node.Node, TaintKey(c.Driver))
	dead := c.storage.Dead(node.Name)
	for _, group := range x.groupsOn(node) {
		inFlux := len(group.Pods) == 0 || slices.ContainsFunc(group.Pods, func(pod *corev1.Pod) bool {
			return pod.Status.Phase != corev1.PodRunning || terminating(pod)
		})
		for _, v := range group.Volumes {
			state := VolumeState{Dead: dead[v.Handle]}
			if x.CephWorks && (troubled || inFlux) {
				state.Holding, state.Read = c.holdings.latest(ctx, node.Name, v, node.HeartbeatSilent >= watchesAfter)
			}
			if v.onCephFS() && state.Watch == record.WatchAlive {
				// An MDS keeps a silent client's session open for minutes, so an open one shows nothing.
				state.Watch = record.WatchUnknown
			}
			lapsed := state.Watch == record.WatchLapsed
			state.LapsedFor = heldFor(&c.seen, lapsed, condition{"lapsed", node.Name, v.Handle})
			state.AbandonedFor = heldFor(&c.seen, len(group.Pods) == 0, condition{"abandoned", node.Name, v.Handle})
			onDeadTarget := func(pod *corev1.Pod) bool { return state.deadFor(pod) && !terminating(pod) }
			if i := slices.IndexFunc(group.Pods, onDeadTarget); i >= 0 {
				state.DeadFor = c.ages.Observe(condition{"dead", node.Name, v.Handle})
				state.Deaths = c.countDeath(node.Name, v, group.Pods[i].UID, state.DeadFor == 0)
			}
			node.Volumes[v.Handle] = state
		}
	}
}

// observeReturnedPods finds the Pending pods that appeared after their node was tainted. An older pod does not count,
// because the scheduler may have chosen its node just before the taint.
func (c *Controller) observeReturnedPods(o Observation) (returned map[types.UID]bool) {
	taintedFor := map[string]time.Duration{}
	for _, node := range o.Nodes {
		tainted := kube.HasTaint(node.Node, TaintKey(c.Driver))
		taintedFor[node.Name] = heldFor(&c.seen, tainted, condition{what: "tainted", subject: node.Name})
	}
	returned = map[types.UID]bool{}
	for _, pod := range o.Pods {
		if pod.Status.Phase == corev1.PodPending {
			pendingFor := c.seen.Observe(condition{what: "pending", subject: string(pod.UID)})
			returned[pod.UID] = pendingFor < taintedFor[pod.Spec.NodeName]
		}
	}
	return returned
}

// hasLapsed returns Node.HasLapsed. While Ceph is out of reach it keeps the value of the round before.
func (c *Controller) hasLapsed(node Node, cephWorks bool) bool {
	hasLapsed := condition{what: "has lapsed", subject: node.Name}
	lapsed := c.ages.HeldBefore(hasLapsed)
	if cephWorks {
		states := slices.Collect(maps.Values(node.Volumes))
		allRead := !slices.ContainsFunc(states, func(s VolumeState) bool { return !s.Read })
		lapsed = lapsed || allRead && slices.ContainsFunc(states, VolumeState.lapsed)
		lapsed = lapsed && node.HeartbeatSilent >= watchesAfter && !node.watches()
	}
	if lapsed {
		c.ages.Observe(hasLapsed)
	}
	return lapsed
}

// countDeath counts each pod once, as a plugin that restarts reports the same death anew.
// The mounts of a shared volume count apart, or those that die together would look like one that keeps dying.
func (c *Controller) countDeath(node string, v Volume, pod types.UID, firstSeen bool) int {
	at := placement{handle: v.Handle}
	if !singleNode(v.PV) {
		at.node = node
	}
	deaths := c.deaths[at]
	if firstSeen && deaths.lastPod != pod {
		deaths.count++
	}
	deaths.lastPod, deaths.last = pod, time.Now()
	c.deaths[at] = deaths
	return deaths.count
}
