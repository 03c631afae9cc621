package failover

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	probeInterval = 2 * time.Second
	probeTimeout  = 4 * time.Second
)

// view is the controller's copy of the cluster.
type view struct {
	nodes       *kube.Mirror[*corev1.Node]
	leases      *kube.Mirror[*coordinationv1.Lease]
	pods        *kube.Mirror[*corev1.Pod]
	claims      *kube.Mirror[*corev1.PersistentVolumeClaim]
	volumes     *kube.Mirror[*corev1.PersistentVolume]
	attachments *kube.Mirror[*storagev1.VolumeAttachment]
	// apiWorks is probed, because a watch that has gone quiet looks the same as a cluster that has.
	apiWorks atomic.Bool
}

func newView(ctx context.Context, client *kube.Client) *view {
	v := &view{
		nodes:       client.Nodes.Mirror(ctx, func(node *corev1.Node) { node.Status.Images = nil }),
		leases:      client.Leases.In(corev1.NamespaceNodeLease).Mirror(ctx, nil),
		pods:        client.Pods.Mirror(ctx, trimPod),
		claims:      client.Claims.Mirror(ctx, nil),
		volumes:     client.Volumes.Mirror(ctx, nil),
		attachments: client.Attachments.Mirror(ctx, nil),
	}
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		_, err := client.Namespaces.Get(ctx, metav1.NamespaceSystem)
		v.apiWorks.Store(err == nil)
	}, probeInterval)
	return v
}

// trimPod keeps only what Decide reads, since every pod of the cluster is kept.
func trimPod(pod *corev1.Pod) {
	optOut := pod.Annotations[OptOut]
	if pod.Annotations = nil; optOut != "" {
		pod.Annotations = map[string]string{OptOut: optOut}
	}
	pod.Status = corev1.PodStatus{Phase: pod.Status.Phase}
	full := pod.Spec
	pod.Spec = corev1.PodSpec{NodeName: full.NodeName}
	for _, source := range full.Volumes {
		if claimName(pod, source) != "" || inlineDisk(source.VolumeSource) {
			pod.Spec.Volumes = append(pod.Spec.Volumes, source)
			pod.Spec.NodeSelector, pod.Spec.Affinity, pod.Spec.Tolerations = full.NodeSelector, full.Affinity, full.Tolerations
		}
	}
}

func (v *view) current() bool {
	return v.apiWorks.Load() && v.nodes.Filled() && v.leases.Filled() && v.pods.Filled() &&
		v.claims.Filled() && v.volumes.Filled() && v.attachments.Filled()
}

func (v *view) snapshot(driver string) Observation {
	return Observation{
		Driver: driver, Now: time.Now(), APIWorks: v.current(),
		Pods: v.pods.All(), Claims: v.claims.All(), Volumes: v.volumes.All(), Attachments: v.attachments.All(),
	}
}

// A stopwatch times a node's silence by this controller's clock, so that no other machine's clock matters.
type stopwatch struct {
	leaseVersion  string
	leaseChanged  time.Time
	notReadySince time.Time
	healthySince  time.Time
}

// advance takes in what is seen of a node now. A new stopwatch counts from its first call.
func (s stopwatch) advance(observed Node, lease *coordinationv1.Lease, now time.Time) (stopwatch, Node) {
	observed.LeaseDuration = defaultLeaseDuration
	if lease != nil {
		observed.LeaseVersion = lease.ResourceVersion
		if seconds := lease.Spec.LeaseDurationSeconds; seconds != nil {
			observed.LeaseDuration = time.Duration(*seconds) * time.Second
		}
	}
	if s.leaseChanged.IsZero() || s.leaseVersion != observed.LeaseVersion {
		s.leaseVersion, s.leaseChanged = observed.LeaseVersion, now
	}
	if s.notReadySince.IsZero() || readiness(observed.Node) != corev1.ConditionFalse {
		s.notReadySince = now
	}
	observed.LeaseSilent, observed.NotReadyFor = now.Sub(s.leaseChanged), now.Sub(s.notReadySince)
	if s.healthySince.IsZero() || !observed.healthy() {
		s.healthySince = now
	}
	observed.HealthyFor = now.Sub(s.healthySince)
	return s, observed
}

// recovery is how much longer the cluster is given to get over a time in which most nodes looked dead: as long as that
// lasted, up to unknownAfter. So a moment's doubt costs a real failover only a moment.
type recovery time.Duration

func (r recovery) advance(nodes []Node, elapsed time.Duration) recovery {
	if _, most := mostLookDead(nodes); most {
		return min(r+recovery(elapsed), recovery(unknownAfter))
	}
	return max(r-recovery(elapsed), 0)
}

// observe is called from one goroutine only.
func (c *Controller) observe(ctx context.Context) Observation {
	o := c.view.snapshot(c.Driver)
	o.Enabled, o.After, o.CephWorks = c.Enabled, c.After, c.storage.Works()
	// After a gap in what this controller could see, as when it was frozen, every silence starts again.
	earlier := c.stopwatches
	if !o.APIWorks || o.Now.Sub(c.lastObserved) > probeTimeout {
		earlier = nil
	}
	elapsed := min(o.Now.Sub(c.lastObserved), probeTimeout)
	c.stopwatches, c.lastObserved = map[string]stopwatch{}, o.Now

	runsPlugin := c.PluginLabels.AsSelectorPreValidated()
	objects := slices.DeleteFunc(c.view.nodes.All(), func(node *corev1.Node) bool { return !runsPlugin.Matches(labels.Set(node.Labels)) })
	if c.Enabled {
		c.tethers.follow(ctx, objects, c.Log)
	}
	for _, object := range objects {
		node := Node{Node: object, HeartbeatSilent: c.storage.Silence(object.Name), MachineSilent: c.tethers.silence(object.Name)}
		lease := c.view.leases.Get(corev1.NamespaceNodeLease, object.Name)
		c.stopwatches[object.Name], node = earlier[object.Name].advance(node, lease, o.Now)
		if o.CephWorks && kube.HasTaint(object, TaintKey(c.Driver)) && node.healthy() {
			node.Released = c.released(ctx, newIndex(o).groupsOn(node), node.Name)
		}
		o.Nodes = append(o.Nodes, node)
	}
	c.recovery = c.recovery.advance(o.Nodes, elapsed)
	o.Recovering = c.recovery > 0
	return o
}

// released asks Ceph which of the groups' volumes have been taken from the node. It returns nil if it cannot tell.
func (c *Controller) released(ctx context.Context, groups []Group, node string) map[string]bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout/2)
	defer cancel()
	released := map[string]bool{}
	for _, group := range groups {
		for _, v := range group.Volumes {
			var err error
			if released[v.Handle], err = c.storage.Released(ctx, v.Handle, node); err != nil {
				c.Log.Warn("could not read a volume's holders", "volume", v.String(), "error", err)
				return nil
			}
		}
	}
	return released
}
