package failover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	decisionInterval = 500 * time.Millisecond
	// actionTimeout bounds how old a decision can be while it is still acted on.
	actionTimeout = 30 * time.Second
	retryPause    = time.Second
)

// Storage is what failover needs of Ceph. Nodes go by their Kubernetes names.
type Storage interface {
	// Works reports whether Ceph takes this controller's writes.
	Works() bool
	// Silence returns for how long a node's heartbeat has been missing while Ceph took writes.
	Silence(node string) time.Duration
	// Release takes a volume from a node, and returns nil only once the fence is confirmed.
	Release(ctx context.Context, handle, node, reason string) error
	// Released reports whether a volume has been, or is being, taken from a node.
	Released(ctx context.Context, handle, node string) (bool, error)
	// Problem says what is wrong with a volume, or returns "".
	Problem(ctx context.Context, handle string) (string, error)
}

// Outcome is a step of failover that is worth counting.
type Outcome string

// The outcomes.
const (
	NodeFailed  Outcome = "node_failed"
	PodMoved    Outcome = "pod_moved"
	FenceFailed Outcome = "fence_failed"
)

// Outcomes lists them all.
var Outcomes = []Outcome{NodeFailed, PodMoved, FenceFailed}

// Config is what a Controller works with.
type Config struct {
	Driver string
	// PluginLabels are those of the nodes that run the node plugin.
	PluginLabels labels.Set
	// Enabled is false to leave failed nodes alone, and only write Events.
	Enabled bool
	// After is the shortest silence of a node that counts as a failure. It is at least ShortestSilence.
	After  time.Duration
	Client *kube.Client
	Log    *slog.Logger
	// Count hears of each outcome. It must not block.
	Count func(Outcome)
}

// Controller watches the cluster and carries out what Decide says.
type Controller struct {
	Config
	storage Storage
	view    *view
	events  *kube.Recorder
	// busy holds the names of the nodes that are being worked on.
	busy sync.Map
	// statusMutex keeps a node's groups from conflicting with each other over its status.
	statusMutex sync.Mutex

	tethers      tethers
	stopwatches  map[string]stopwatch
	recovery     recovery
	lastObserved time.Time
	// unhealthy says, by handle, what the last health check found.
	unhealthy map[string]bool
}

// New returns a controller that watches the cluster until ctx ends. It can Announce, and acts once it is started.
func New(ctx context.Context, config Config) *Controller {
	return &Controller{
		Config: config, view: newView(ctx, config.Client), events: kube.NewRecorder(ctx, config.Client, config.Driver, config.Log), tethers: tethers{},
	}
}

// Start has the controller decide and act until ctx ends.
func (c *Controller) Start(ctx context.Context, storage Storage) {
	c.storage = storage
	go wait.UntilWithContext(ctx, c.step, decisionInterval)
	go wait.UntilWithContext(ctx, c.reportProblems, healthInterval)
}

func (c *Controller) step(ctx context.Context) {
	plan := Decide(c.observe(ctx))
	for _, event := range plan.Events {
		c.events.Record(event)
	}
	for _, rescue := range plan.Rescues {
		c.workOn(ctx, rescue.Node.Name, func(ctx context.Context) error { return c.rescue(ctx, rescue) })
	}
	for _, node := range plan.Restores {
		c.workOn(ctx, node.Name, func(ctx context.Context) error { return c.restore(ctx, node) })
	}
}

// workOn runs work in the background, unless the node is being worked on. What fails is decided on afresh.
func (c *Controller) workOn(ctx context.Context, node string, work func(context.Context) error) {
	if _, busy := c.busy.LoadOrStore(node, true); busy {
		return
	}
	go func() {
		defer c.busy.Delete(node)
		ctx, cancel := context.WithTimeout(ctx, actionTimeout)
		defer cancel()
		if err := work(ctx); err != nil && !apierrors.IsConflict(err) {
			c.Log.Warn("failover did not finish, and will try again", "node", node, "error", err)
			time.Sleep(retryPause)
		}
	}()
}

func (c *Controller) rescue(ctx context.Context, rescue Rescue) error {
	node := rescue.Node
	if unchanged, err := c.unchanged(ctx, node); !unchanged {
		return err
	}
	if key := TaintKey(c.Driver); !kube.HasTaint(node.Node, key) {
		if err := c.Client.AddTaint(ctx, node.Node, key); err != nil {
			return fmt.Errorf("taint the node: %w", err)
		}
		c.Count(NodeFailed)
		c.Log.Warn("node failed", "node", node.Name, "reason", rescue.Reason)
		c.events.Record(kube.Event{
			About: kube.Refer(node.Node), Warning: true, Reason: "NodeFailed",
			Message: fmt.Sprintf("node %q has failed (%s): tainted it %s, and fencing its volumes", node.Name, rescue.Reason, key),
		})
	}
	errs := make([]error, len(rescue.Groups))
	var moves sync.WaitGroup
	for i, group := range rescue.Groups {
		moves.Go(func() { errs[i] = c.move(ctx, rescue, group) })
	}
	moves.Wait()
	return errors.Join(errs...)
}

// unchanged asks the API server whether the node and its Lease are still as they were observed: a watch can lag.
func (c *Controller) unchanged(ctx context.Context, observed Node) (bool, error) {
	node, err := c.Client.Nodes.Get(ctx, observed.Name)
	if err != nil || node.ResourceVersion != observed.ResourceVersion {
		return false, err
	}
	lease, err := c.Client.Leases.In(corev1.NamespaceNodeLease).Get(ctx, observed.Name)
	if apierrors.IsNotFound(err) {
		return observed.LeaseVersion == "", nil
	}
	return err == nil && lease.ResourceVersion == observed.LeaseVersion, err
}

// move fences a group's volumes and only then lets Kubernetes know that they are free.
func (c *Controller) move(ctx context.Context, rescue Rescue, group Group) error {
	node := rescue.Node
	var inUse []corev1.UniqueVolumeName
	for _, v := range group.Volumes {
		if err := c.storage.Release(ctx, v.Handle, node.Name, "failover: "+rescue.Reason); err != nil {
			c.Count(FenceFailed)
			c.events.Record(kube.Event{
				About: group.about(node.Node), Warning: true, Reason: "FenceFailed", Subject: v.Handle,
				Message: fmt.Sprintf("volume %s stays on node %q until its fence is confirmed: %v", v, node.Name, err),
			})
			return fmt.Errorf("fence volume %s: %w", v, err)
		}
		inUse = append(inUse, corev1.UniqueVolumeName(inUsePrefix(c.Driver)+v.Handle))
	}

	var evicted []string
	for _, pod := range group.Pods {
		// A conflict means that the name has passed to the pod's replacement.
		if err := c.Client.Pods.ForceDelete(ctx, pod); err == nil {
			c.Count(PodMoved)
		} else if !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
			return fmt.Errorf("delete pod %s: %w", podName(pod), err)
		}
		evicted = append(evicted, podName(pod))
	}
	if len(evicted) > 0 {
		c.Log.Warn("failed over", "node", node.Name, "pods", evicted, "volumes", group.volumeNames(), "reason", rescue.Reason)
		c.events.Record(kube.Event{
			About: group.about(node.Node), Warning: true, Reason: "FailedOver", Subject: string(group.Pods[0].UID),
			Message: fmt.Sprintf("fenced volume %s on node %q and deleted pod %s, because %s",
				group.volumeNames(), node.Name, strings.Join(evicted, ", "), rescue.Reason),
		})
	}

	c.statusMutex.Lock()
	defer c.statusMutex.Unlock()
	return c.Client.ForgetVolumesInUse(ctx, node.Name, inUse)
}

func (c *Controller) restore(ctx context.Context, node *corev1.Node) error {
	if err := c.Client.RemoveTaint(ctx, node, TaintKey(c.Driver)); err != nil {
		return fmt.Errorf("remove the taint: %w", err)
	}
	c.Log.Info("node restored", "node", node.Name)
	c.events.Record(kube.Event{
		About: kube.Refer(node), Reason: "NodeRestored",
		Message: fmt.Sprintf("node %q is back and clean: removed the taint %s", node.Name, TaintKey(c.Driver)),
	})
	return nil
}
