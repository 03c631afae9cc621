package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/test/harness"
)

const (
	callTimeout = 45 * time.Second
	// stuckAfter is longer than any fault, with the retries that follow it.
	stuckAfter = 4 * time.Minute
)

var (
	errBystander = errors.New("a bystander is fenced")
	errUnfenced  = errors.New("a client has the volume after its Unpublish, and is not fenced")
	errStuck     = errors.New("a call never succeeds")
	errLeak      = errors.New("something is left behind")
)

// run is one history: its volumes, its faults, and the promises found broken.
type run struct {
	*harness.Env
	// admin is on the pool of the images and the tables, and records on that of the volumes' records.
	admin, records *admin
	timeline       timeline
	tenants        []*tenant
	// ctx ends at the first broken promise, and with it every wait.
	ctx   context.Context
	abort context.CancelFunc

	handovers, takeovers, acks, grown atomic.Int64
	// readers read snapshots back.
	readers sync.WaitGroup

	mu     sync.Mutex
	broken []error
	faults []*fault
}

func newRun(t *testing.T, env *harness.Env) *run {
	r := &run{Env: env, admin: connectAdmin(t, env), timeline: timeline{start: time.Now()}}
	r.records = r.admin
	r.ctx, r.abort = context.WithCancel(context.Background())
	t.Cleanup(r.abort)
	return r
}

// fail notes a broken promise and ends the run. It does nothing for nil, or for the end of the run itself.
func (r *run) fail(lane string, err error) {
	if err == nil || errors.Is(err, context.Canceled) {
		return
	}
	r.timeline.begin(lane, "broken", "broken promise")(err)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.broken = append(r.broken, fmt.Errorf("%s: %w", lane, err))
	r.abort()
}

func (r *run) verdict() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.broken...)
}

// call makes one call and puts it on the timeline.
func (r *run) call(lane, what string, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(r.ctx, callTimeout)
	defer cancel()
	end := r.timeline.begin(lane, "call", what)
	err := call(ctx)
	end(err)
	return err
}

// insist repeats a call until it succeeds, as Kubernetes does. It returns false if the run is over.
func (r *run) insist(lane, what string, call func(context.Context) error) bool {
	deadline := time.Now().Add(stuckAfter)
	for pause := 200 * time.Millisecond; r.ctx.Err() == nil; pause = min(2*pause, 2*time.Second) {
		err := r.call(lane, what, call)
		if err == nil {
			return true
		}
		if time.Now().After(deadline) {
			r.fail(lane, fmt.Errorf("%w: %s: %s", errStuck, what, err.Error()))
		}
		r.sleep(pause)
	}
	return false
}

// leaveOut takes safeguards out of every driver, or puts them back.
func leaveOut(env *harness.Env, out bool, safeguards ...string) (err error) {
	for _, driver := range append(env.ControllerNames(), env.NodeNames()...) {
		for _, safeguard := range safeguards {
			if path := filepath.Join(env.FailpointDir(driver), "without."+safeguard); out {
				err = errors.Join(err, os.WriteFile(path, nil, 0o644))
			} else {
				err = errors.Join(err, os.RemoveAll(path))
			}
		}
	}
	return err
}

func (r *run) sleep(duration time.Duration) { r.await(nil, duration) }

// await reports whether the channel was closed in time.
func (r *run) await(closed <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-closed:
	case <-time.After(timeout):
	case <-r.ctx.Done():
	}
	return isClosed(closed)
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

func (r *run) anyController(random *rand.Rand) csi.ControllerClient {
	return r.ControllerAt(pick(random, r.ControllerNames()))
}
