package failover

import (
	"context"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/keyed"
	"github.com/palisade-csi/palisade/internal/volume"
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
	// Dead returns, by handle, the targets that a node's heartbeat reports as dead.
	Dead(node string) map[string]volume.DeadTargets
	// Holding reads a node's hold on a volume.
	Holding(ctx context.Context, handle, node string, withWatch bool) (record.Holding, error)
	// Release takes a volume from a node, and returns nil only once the fence is confirmed.
	Release(ctx context.Context, handle, node, reason string) error
	// Regrant gives a volume back to the node that it was released from at that epoch.
	Regrant(ctx context.Context, handle string, epoch uint64) error
	// Problem says what is wrong with a volume, or returns "".
	Problem(ctx context.Context, handle string) (string, error)
}

// Outcome is a step of failover that is worth counting.
type Outcome string

// The outcomes.
const (
	NodeFailed  Outcome = "node_failed"
	PodMoved    Outcome = "pod_moved"
	PodEvicted  Outcome = "pod_evicted"
	FenceFailed Outcome = "fence_failed"
)

// Outcomes lists them all.
var Outcomes = []Outcome{NodeFailed, PodMoved, PodEvicted, FenceFailed}

// Config is what a Controller works with.
type Config struct {
	Driver string
	// PluginLabels are those of the nodes that run the node plugin.
	PluginLabels labels.Set
	// Enabled is false to change no pod or node, and only write Events.
	Enabled bool
	// After is how long a dead node's silence is waited out. It is at least ShortestSilence.
	After   time.Duration
	Cluster Cluster
	Log     *slog.Logger
	// Count hears of each outcome. It must not block.
	Count func(Outcome)
	// Pod, if set, is this replica's, as NAMESPACE/NAME. StepDown is then called when the process should end.
	Pod      string
	StepDown func()
	// MarkDown is set only for the bundled Ceph. It gives up a node's daemons, and reports whether it had any OSD.
	MarkDown func(ctx context.Context, node string) (bool, error)
}

// Controller watches the cluster and carries out what Decide says.
type Controller struct {
	Config
	observer
	storage Storage
	// busy holds the jobs that are running.
	busy sync.Map
	// markedDown has MarkDown's answer for each node whose machine is silent.
	markedDown sync.Map
	// statusLocks is by node. Without it, the moves of one node would conflict when they patch its status.
	statusLocks keyed.Mutex

	// wasReady is set once Ceph has taken this replica's writes.
	wasReady bool
	// unhealthy says, by handle, what the last health check found.
	unhealthy map[string]bool
}

// New returns a controller that can record Events, and that acts once it is started.
func New(config Config) *Controller { return &Controller{Config: config} }

// Start has the controller decide and act until ctx ends.
func (c *Controller) Start(ctx context.Context, storage Storage) {
	c.storage = storage
	c.observer = observer{holdings: newHoldingCache(storage, c.Log), deaths: map[placement]deathCount{}}
	go wait.UntilWithContext(ctx, c.reconcile, decisionInterval)
	go wait.UntilWithContext(ctx, c.reportProblems, healthInterval)
}

func (c *Controller) reconcile(ctx context.Context) {
	o := c.observe(ctx)
	if c.shouldStepDown(o) {
		c.StepDown()
	}
	plan := Decide(o)
	for _, event := range plan.Events {
		c.Cluster.Record(event)
	}
	for _, node := range plan.MarkDowns {
		c.run(ctx, job{node.Name, "daemons"}, func(ctx context.Context) error { return c.markDown(ctx, node) })
	}
	for _, failover := range plan.Failovers {
		c.failOverNode(ctx, failover)
	}
	for _, node := range plan.Restores {
		c.run(ctx, job{node: node.Name}, func(ctx context.Context) error { return c.restore(ctx, node) })
	}
	for _, eviction := range plan.Evictions {
		at := job{eviction.Pod.Spec.NodeName, podName(eviction.Pod)}
		c.run(ctx, at, func(ctx context.Context) error { return c.evict(ctx, eviction) })
	}
	for _, regrant := range plan.Regrants {
		at := job{regrant.Node.Name, regrant.Volume.Handle}
		c.run(ctx, at, func(ctx context.Context) error { return c.regrant(ctx, regrant) })
	}
}

// A job is the work on a node itself, or on one of its pods or volumes. None waits for another.
type job struct{ node, subject string }

// run does work in the background, unless that job is running. If it fails, a later round decides again.
func (c *Controller) run(ctx context.Context, at job, work func(context.Context) error) {
	if _, busy := c.busy.LoadOrStore(at, true); busy {
		return
	}
	go func() {
		defer c.busy.Delete(at)
		attempt, cancel := context.WithTimeout(ctx, actionTimeout)
		defer cancel()
		if err := work(attempt); err != nil && !lostRace(err) {
			c.Log.Warn("failover did not finish, and will try again", "node", at.node, "error", err)
			select {
			case <-ctx.Done():
			case <-time.After(retryPause):
			}
		}
	}()
}

// lostRace reports whether somebody else, such as another replica, changed or deleted the object first.
func lostRace(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }
