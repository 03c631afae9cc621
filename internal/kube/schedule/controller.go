package schedule

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	roundInterval = 2 * time.Second
	callsTimeout  = 20 * time.Second
	// retryInterval is how often a schedule with a problem, or with a snapshot that it may not prune yet, is looked at.
	retryInterval = 30 * time.Second
	// startGrace is how far back a new schedule looks, so that a restart of every controller does not lose its first turn.
	startGrace = 5 * time.Minute
	// errorAfter lets the snapshot controller get over a conflict, which it also reports as a snapshot's error.
	errorAfter = 15 * time.Second
	// slowAfter is how long a snapshot may be pending before that counts as a failure.
	slowAfter = 5 * time.Minute
)

// Objects is a copy of the part of the cluster that schedules read.
type Objects struct {
	Namespaces []*corev1.Namespace
	Claims     []*corev1.PersistentVolumeClaim
	Volumes    []*corev1.PersistentVolume
}

// Snapshots is the calls of kube.Client that schedules make.
type Snapshots interface {
	ListSnapshots(ctx context.Context, namespace, selector string) ([]kube.Snapshot, error)
	CreateSnapshot(context.Context, kube.Snapshot) error
	DeleteSnapshot(context.Context, kube.Snapshot) error
}

// Controller runs the schedules of one driver's claims.
type Controller struct {
	Driver string
	// Objects does not block. Current is false while the copy is incomplete, or may be out of date.
	Objects   func() (objects Objects, current bool)
	Snapshots Snapshots
	Record    func(kube.Event)
	Log       *slog.Logger

	// progress is by the UID of a claim. It only spares calls: the snapshots themselves say what has been done.
	progress                   map[types.UID]*progress
	workingCount, failingCount atomic.Int64
}

// progress is what a controller remembers of one claim's schedule.
type progress struct {
	settings settings
	policy   policy
	// since is the time up to which turns have been dealt with.
	since time.Time
	// listed is set once since has been compared with the snapshots.
	listed bool
	// lookAt is when to look at the snapshots even if no turn is due. Zero is never.
	lookAt time.Time
	// notBefore holds off a turn that has just failed.
	notBefore time.Time
	failing   bool
}

// Run runs the schedules until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) { c.round(ctx, time.Now) }, roundInterval)
}

// Count returns how many claims have a schedule that works, and how many have one that fails.
func (c *Controller) Count() (working, failing int) {
	return int(c.workingCount.Load()), int(c.failingCount.Load())
}

func (c *Controller) round(ctx context.Context, now func() time.Time) {
	objects, current := c.Objects()
	if !current {
		return
	}
	x := newIndex(objects, c.Driver)
	scheduled, failing := map[types.UID]*progress{}, 0
	for _, claim := range x.claims {
		wanted := settingsOf(claim, x.namespaces[claim.Namespace])
		if wanted.off() {
			continue
		}
		p := c.progress[claim.UID]
		if p == nil {
			p = &progress{since: later(now().Add(-startGrace), claim.CreationTimestamp.Time)}
		}
		run{Controller: c, progress: p, claim: claim, index: x, now: now()}.advance(ctx, wanted)
		scheduled[claim.UID] = p
		if p.failing {
			failing++
		}
	}
	c.progress = scheduled
	c.workingCount.Store(int64(len(scheduled) - failing))
	c.failingCount.Store(int64(failing))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
