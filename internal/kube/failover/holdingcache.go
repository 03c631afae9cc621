package failover

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing/record"
)

const (
	readInterval = 2 * time.Second
	// A result that is older than readLifetime counts as unknown.
	readLifetime = 10 * time.Second
	// readsPerPool leaves Ceph's client free for other work while a pool is down.
	readsPerPool = 4
)

// holdingCache reads volumes' records in the background, so that no round of decisions waits for Ceph.
type holdingCache struct {
	storage Storage
	log     *slog.Logger

	mutex sync.Mutex
	reads map[placement]*holdingRead
	// semaphores is by pool.
	semaphores map[string]chan struct{}
}

type holdingRead struct {
	holding            record.Holding
	running            bool
	wanted, tried, got time.Time
}

func newHoldingCache(storage Storage, log *slog.Logger) *holdingCache {
	return &holdingCache{
		storage: storage, log: log, reads: map[placement]*holdingRead{}, semaphores: map[string]chan struct{}{},
	}
}

// latest returns what was last read, if that is recent, and starts another read when one is due.
func (h *holdingCache) latest(ctx context.Context, node string, v Volume, withWatch bool) (record.Holding, bool) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	at := placement{node, v.Handle}
	if h.reads[at] == nil {
		h.reads[at] = &holdingRead{}
	}
	if h.semaphores[v.pool()] == nil {
		h.semaphores[v.pool()] = make(chan struct{}, readsPerPool)
	}
	read := h.reads[at]
	read.wanted = time.Now()
	if !read.running && time.Since(read.tried) >= readInterval {
		read.running = true
		go h.refresh(ctx, at, read, h.semaphores[v.pool()], withWatch)
	}
	if time.Since(read.got) > readLifetime {
		return record.Holding{}, false
	}
	return read.holding, true
}

func (h *holdingCache) refresh(
	ctx context.Context, at placement, read *holdingRead, semaphore chan struct{}, withWatch bool,
) {
	semaphore <- struct{}{}
	defer func() { <-semaphore }()
	ctx, cancel := context.WithTimeout(ctx, actionTimeout)
	defer cancel()
	started := time.Now()
	holding, err := h.storage.Holding(ctx, at.handle, at.node, withWatch)
	h.mutex.Lock()
	defer h.mutex.Unlock()
	read.running, read.tried = false, time.Now()
	if err != nil {
		h.log.Debug("could not read a volume's holders", "volume", at.handle, "error", err)
		return
	}
	read.holding, read.got = holding, started
}

// forgetUnwanted drops what has not been asked for since then.
func (h *holdingCache) forgetUnwanted(since time.Time) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	maps.DeleteFunc(h.reads, func(_ placement, read *holdingRead) bool {
		return !read.running && read.wanted.Before(since)
	})
}
