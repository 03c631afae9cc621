package fuse

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/palisade-csi/palisade/internal/volume"
)

// PauseLimit is the longest that a mapper holds back writes, whatever becomes of whoever asked for it.
const PauseLimit = 15 * time.Second

// flow is what a mapper's requests wait for: its limits, and the end of a pause.
type flow struct {
	reads, writes, readBytes, writeBytes throttle
	limited                              atomic.Bool
	pause                                atomic.Pointer[pause]
}

func (f *flow) limit(limits volume.Limits) {
	f.limited.Store(limits != volume.Limits{})
	f.reads.set(limits.ReadIOPS)
	f.writes.set(limits.WriteIOPS)
	f.readBytes.set(limits.ReadBPS)
	f.writeBytes.set(limits.WriteBPS)
}

// free reports whether no request has to wait just now.
func (f *flow) free() bool {
	return f.pause.Load() == nil && !f.limited.Load()
}

func (f *flow) admitRead(bytes int) {
	f.reads.take(1)
	f.readBytes.take(bytes)
}

func (f *flow) admitWrite(bytes int) {
	f.writes.take(1)
	f.writeBytes.take(bytes)
	for paused := f.pause.Load(); paused != nil; paused = f.pause.Load() {
		<-paused.ended
	}
}

// throttle lets through so much in a second, with bursts of a tenth of that.
type throttle struct {
	limiter atomic.Pointer[rate.Limiter]
	// turn has requests wait one at a time and in short steps, so that a new limit holds for those that wait too.
	turn sync.Mutex
}

func (t *throttle) set(perSecond uint64) {
	if perSecond == 0 {
		t.limiter.Store(nil)
		return
	}
	t.limiter.Store(rate.NewLimiter(rate.Limit(perSecond), int(max(1, perSecond/10))))
}

func (t *throttle) take(amount int) {
	if t.limiter.Load() == nil {
		return
	}
	t.turn.Lock()
	defer t.turn.Unlock()
	for limiter := t.limiter.Load(); limiter != nil && amount > 0; limiter = t.limiter.Load() {
		step := min(amount, limiter.Burst())
		_ = limiter.WaitN(context.Background(), step) // fails only above the burst
		amount -= step
	}
}

type pause struct {
	token string
	ended chan struct{}
}

// hold starts a pause, unless there is one. Writes under way need not be waited for: they have not been
// acknowledged, so nothing that is written elsewhere before the pause can depend on them.
func (f *flow) hold(token string) bool {
	if !f.pause.CompareAndSwap(nil, &pause{token: token, ended: make(chan struct{})}) {
		return false
	}
	time.AfterFunc(PauseLimit, func() { f.release(token) })
	return true
}

// release ends that pause, and reports whether it had held until now.
func (f *flow) release(token string) bool {
	paused := f.pause.Load()
	if paused == nil || paused.token != token || !f.pause.CompareAndSwap(paused, nil) {
		return false
	}
	close(paused.ended)
	return true
}
