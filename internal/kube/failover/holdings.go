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

// holdings reads volumes' records in the background, so that no round of decisions waits for Ceph.
type holdings struct {
	storage Storage
	log     *slog.Logger

	mutex sync.Mutex
	reads map[placement]*holdingRead
	turns map[string]chan struct{}
}

type holdingRead struct {
	holding            record.Holding
	running            bool
	wanted, tried, got time.Time
}

func newHoldings(storage Storage, log *slog.Logger) *holdings {
	return &holdings{storage: storage, log: log, reads: map[placement]*holdingRead{}, turns: map[string]chan struct{}{}}
}

// latest returns what was last read, if that is recent, and starts another read when one is due.
func (h *holdings) latest(ctx context.Context, node string, v Volume, withWatch bool) (_ record.Holding, known bool) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	at := placement{node, v.Handle}
	if h.reads[at] == nil {
		h.reads[at] = &holdingRead{}
	}
	if h.turns[v.pool()] == nil {
		h.turns[v.pool()] = make(chan struct{}, readsPerPool)
	}
	read := h.reads[at]
	read.wanted = time.Now()
	if !read.running && time.Since(read.tried) >= readInterval {
		read.running = true
		go h.refresh(ctx, at, read, h.turns[v.pool()], withWatch)
	}
	if time.Since(read.got) > readLifetime {
		return record.Holding{}, false
	}
	return read.holding, true
}

func (h *holdings) refresh(ctx context.Context, at placement, read *holdingRead, turns chan struct{}, withWatch bool) {
	turns <- struct{}{}
	defer func() { <-turns }()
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
func (h *holdings) forgetUnwanted(since time.Time) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	maps.DeleteFunc(h.reads, func(_ placement, read *holdingRead) bool { return !read.running && read.wanted.Before(since) })
}
