package failover

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	apiProbeInterval = 2 * time.Second
	apiProbeTimeout  = 4 * time.Second
)

// Cluster is what failover needs of Kubernetes. The calls that change it are those of kube.Client.
type Cluster interface {
	// Objects returns the latest copy of the cluster. It does not block.
	Objects() Objects
	// Machines returns how the nodes' kernels respond, by name. It does not block, and is for one goroutine.
	Machines(ctx context.Context, nodes []*corev1.Node) map[string]Machine
	// Unchanged asks the API server whether the node and its Lease are still as they were observed: a watch can lag.
	Unchanged(ctx context.Context, observed Node) (bool, error)
	Record(kube.Event)

	AddTaint(ctx context.Context, node *corev1.Node, key string) error
	RemoveTaint(ctx context.Context, node *corev1.Node, key string) error
	ForgetVolumesInUse(ctx context.Context, node string, volumes []corev1.UniqueVolumeName) error
	DeletePod(ctx context.Context, pod *corev1.Pod, force bool) error
	Disrupt(ctx context.Context, pod *corev1.Pod, disruption kube.Disruption) (*corev1.Pod, error)
}

type watchedCluster struct {
	*kube.Client
	*kube.Recorder
	log    *slog.Logger
	probes kubeletProbes

	nodes       *kube.Cache[*corev1.Node]
	leases      *kube.Cache[*coordinationv1.Lease]
	namespaces  *kube.Cache[*corev1.Namespace]
	pods        *kube.Cache[*corev1.Pod]
	pvcs        *kube.Cache[*corev1.PersistentVolumeClaim]
	volumes     *kube.Cache[*corev1.PersistentVolume]
	attachments *kube.Cache[*storagev1.VolumeAttachment]
	// apiWorks comes from polling, because a broken watch looks the same as a cluster in which nothing changes.
	apiWorks atomic.Bool
}

// Watch keeps a copy of the cluster until ctx ends. Its Events have the driver as their source.
func Watch(ctx context.Context, client *kube.Client, driver string, log *slog.Logger) Cluster {
	c := &watchedCluster{
		Client: client, Recorder: kube.NewRecorder(ctx, client, driver, log), log: log, probes: kubeletProbes{},
		nodes:       client.Nodes.Cache(ctx, func(node *corev1.Node) { node.Status.Images = nil }),
		leases:      client.Leases.In(corev1.NamespaceNodeLease).Cache(ctx, nil),
		namespaces:  client.Namespaces.Cache(ctx, nil),
		pods:        client.Pods.Cache(ctx, trimPod),
		pvcs:        client.Claims.Cache(ctx, nil),
		volumes:     client.Volumes.Cache(ctx, nil),
		attachments: client.Attachments.Cache(ctx, nil),
	}
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, apiProbeTimeout)
		defer cancel()
		_, err := client.Namespaces.Get(ctx, metav1.NamespaceSystem)
		c.apiWorks.Store(err == nil)
	}, apiProbeInterval)
	return c
}

// trimPod keeps only what Decide reads, since every pod of the cluster is kept.
func trimPod(pod *corev1.Pod) {
	for key := range pod.Annotations {
		if key != OptOut && key != AfterAnnotation {
			delete(pod.Annotations, key)
		}
	}
	status := corev1.PodStatus{Phase: pod.Status.Phase}
	if kube.PodReady(pod) {
		status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	}
	full := pod.Spec
	pod.Spec, pod.Status = corev1.PodSpec{NodeName: full.NodeName}, status
	for _, source := range full.Volumes {
		if pvcName(pod, source) != "" || inlineDisk(source.VolumeSource) {
			pod.Spec.Volumes = append(pod.Spec.Volumes, source)
		}
	}
	if len(pod.Spec.Volumes) > 0 {
		pod.Spec.NodeSelector = full.NodeSelector
		pod.Spec.Affinity = full.Affinity
		pod.Spec.Tolerations = full.Tolerations
	}
}

func (c *watchedCluster) Objects() Objects {
	synced := c.nodes.HasSynced() && c.leases.HasSynced() && c.namespaces.HasSynced() && c.pods.HasSynced() &&
		c.pvcs.HasSynced() && c.volumes.HasSynced() && c.attachments.HasSynced()
	return Objects{
		APIWorks: synced && c.apiWorks.Load(),
		AllNodes: c.nodes.List(), Leases: c.leases.List(), Namespaces: c.namespaces.List(),
		Pods: c.pods.List(), PVCs: c.pvcs.List(), Volumes: c.volumes.List(), Attachments: c.attachments.List(),
	}
}

func (c *watchedCluster) Machines(ctx context.Context, nodes []*corev1.Node) map[string]Machine {
	c.probes.sync(ctx, nodes, c.log)
	machines := map[string]Machine{}
	for name, probe := range c.probes {
		machines[name] = probe.machine()
	}
	return machines
}

func (c *watchedCluster) Unchanged(ctx context.Context, observed Node) (bool, error) {
	node, err := c.Nodes.Get(ctx, observed.Name)
	if err != nil || node.ResourceVersion != observed.ResourceVersion {
		return false, err
	}
	lease, err := c.Leases.In(corev1.NamespaceNodeLease).Get(ctx, observed.Name)
	if apierrors.IsNotFound(err) {
		return observed.LeaseVersion == "", nil
	}
	return err == nil && lease.ResourceVersion == observed.LeaseVersion, err
}
