package jobs

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/lease"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	workersPerPool = 4
	// maxRunning leaves most of the Ceph client's sessions to CSI calls.
	maxRunning = 64
	// A failed job waits between this and twice as long, so that two controllers do not collide again.
	firstRetry = time.Second / 2
	lastRetry  = time.Minute / 2
	// fullPassInterval is how long a job may be only polled.
	fullPassInterval = time.Minute
)

type job = state.Row[state.Job]

// listed is a job that the table has.
type listed struct {
	job job
	// fullPass is when all the work of the job's token was last done.
	fullPass time.Time
}

// workers runs jobs. Each pool has a workqueue of its own, so that one which is down holds up no other.
type workers struct {
	ctx     context.Context
	run     func(job job, polling bool) (again time.Duration, err error)
	onIdle  func()
	backoff workqueue.TypedRateLimiter[string]
	running chan struct{}
	// queues is only for the goroutine that calls update.
	queues map[volume.Place]workqueue.TypedDelayingInterface[string]

	mu   sync.Mutex
	jobs map[string]*listed
}

// newWorkers returns workers that end with ctx. They call onIdle after a job, if none is waiting in its pool.
func newWorkers(ctx context.Context, onIdle func(), run func(job, bool) (time.Duration, error)) *workers {
	return &workers{
		ctx: ctx, run: run, onIdle: onIdle, running: make(chan struct{}, maxRunning),
		backoff: workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstRetry, lastRetry),
		queues:  map[volume.Place]workqueue.TypedDelayingInterface[string]{},
	}
}

// update takes the table as it is now. A job that is new, or has a new token, runs at once.
func (w *workers) update(table []job) {
	w.mu.Lock()
	defer w.mu.Unlock()
	jobs := make(map[string]*listed, len(table))
	for _, job := range table {
		if known := w.jobs[job.Key]; known != nil && known.job.Value.Token == job.Value.Token {
			jobs[job.Key] = known
			continue
		}
		jobs[job.Key] = &listed{job: job}
		w.queueOf(job.Key).Add(job.Key)
	}
	w.jobs = jobs
}

func (w *workers) backlogged() bool {
	for _, queue := range w.queues {
		if queue.Len() > 0 {
			return true
		}
	}
	return false
}

func (w *workers) queueOf(key string) workqueue.TypedDelayingInterface[string] {
	id, _ := volume.ParseID(key) // the job itself reports a bad key
	queue := w.queues[id.Place]
	if queue == nil {
		queue = workqueue.NewTypedDelayingQueue[string]()
		w.queues[id.Place] = queue
		context.AfterFunc(w.ctx, queue.ShutDown)
		for range workersPerPool {
			go w.work(queue)
		}
	}
	return queue
}

func (w *workers) work(queue workqueue.TypedDelayingInterface[string]) {
	for {
		key, ended := queue.Get()
		if ended || w.ctx.Err() != nil {
			return
		}
		if again := w.attempt(key); again > 0 {
			queue.AddAfter(key, again)
		}
		queue.Done(key)
		if queue.Len() == 0 {
			w.onIdle()
		}
	}
}

// attempt runs a job, and returns when to run it again, or 0 for never. The workqueue gives a key to one worker only.
func (w *workers) attempt(key string) time.Duration {
	w.running <- struct{}{}
	defer func() { <-w.running }()
	w.mu.Lock()
	current := w.jobs[key]
	w.mu.Unlock()
	if current == nil { // another controller has done it
		w.backoff.Forget(key)
		return 0
	}
	polling := time.Since(current.fullPass) < fullPassInterval
	again, err := w.run(current.job, polling)
	switch {
	case w.ctx.Err() != nil:
		return 0
	case errors.Is(err, lease.ErrOtherWorker):
		again = lease.BriefWork
	case err != nil:
		again = wait.Jitter(w.backoff.When(key), 1)
		slog.Warn("background work failed", "volume", key, "error", err, "retryIn", again.Round(time.Millisecond))
		return again
	case !polling:
		current.fullPass = time.Now()
	}
	w.backoff.Forget(key)
	return again
}
