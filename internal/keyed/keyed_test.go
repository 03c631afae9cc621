package keyed_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/palisade-csi/palisade/internal/keyed"
)

func TestAHeldKeyBlocksOnlyItself(t *testing.T) {
	var mutex keyed.Mutex
	unlock, _ := mutex.TryLock("a")
	if _, ok := mutex.TryLock("a"); ok {
		t.Error("a held key was taken again")
	}
	if _, ok := mutex.TryLock("b"); !ok {
		t.Error("another key was not free")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := mutex.Lock(ctx, "a"); !errors.Is(err, context.Canceled) {
		t.Errorf("a wait that was cancelled gave %v", err)
	}
	unlock()
	if _, ok := mutex.TryLock("a"); !ok {
		t.Error("a released key was not free")
	}
}

func TestEveryWaiterGetsTheKeyAlone(t *testing.T) {
	const waiters = 100
	var mutex keyed.Mutex
	var group sync.WaitGroup
	count := 0
	for range waiters {
		group.Go(func() {
			unlock, err := mutex.Lock(t.Context(), "a")
			if err != nil {
				t.Error(err)
				return
			}
			defer unlock()
			before := count
			runtime.Gosched()
			count = before + 1
		})
	}
	group.Wait()
	if count != waiters {
		t.Errorf("counted %d of %d", count, waiters)
	}
}
