// Package heartbeat has both ends of the heartbeat: a node's Writer writes it to
// Ceph, and a controller's Monitor measures silence without trusting the node's clock.
package heartbeat

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Interval is the time between a node's heartbeats.
	Interval    = 2 * time.Second
	beatTimeout = 5 * time.Second
	// Another machine's claim to a node id counts as dead once it has not beaten for this long.
	claimPatience = 5 * Interval
	retryInterval = 250 * time.Millisecond
)

// ErrNodeIDInUse is in the error of a plugin whose node id another machine has.
var ErrNodeIDInUse = errors.New("in use by a live node plugin")

// Writer registers a node and keeps its heartbeat going.
type Writer struct {
	client *ceph.Client
	id     string

	mu       sync.Mutex
	node     state.Node
	boot     record.Boot
	lastBeat time.Time
	lastErr  error
	// problem is why the node may not stage volumes, or nil.
	problem error
	rival   sighting
}

// sighting is another machine's heartbeat under our id, and when it last changed.
type sighting struct {
	beat  uint64
	since time.Time
	alive bool
}

// NewWriter returns the heart of the node with that id. It learns the node's host address from Ceph.
func NewWriter(client *ceph.Client, id string, node state.Node) *Writer {
	return &Writer{client: client, id: id, node: node, problem: volume.ErrUnavailable.Errorf("node %q has not reached Ceph yet", id)}
}

// Run beats until ctx ends.
func (h *Writer) Run(ctx context.Context) {
	var outage outageLog
	for ctx.Err() == nil {
		beatCtx, cancel := context.WithTimeout(ctx, beatTimeout)
		err := ceph.Do(beatCtx, h.client, nil, h.beat)
		cancel()
		pause := Interval
		if err != nil {
			pause = retryInterval
		}
		h.noteOutcome(err)
		outage.note(ctx, "heartbeat", err)
		sleep(ctx, pause)
	}
}

func (h *Writer) noteOutcome(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.lastErr = err; err != nil && (h.lastBeat.IsZero() || errors.Is(err, ErrNodeIDInUse)) {
		h.problem = err
	}
}

// Check returns why the latest heartbeat failed, or nil.
func (h *Writer) Check() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.lastErr
}

// Report has the heartbeats carry the health of the node's volumes and their dead targets, by handle.
func (h *Writer) Report(health map[string]volume.Health, dead map[string]volume.DeadTargets) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.node.Health, h.node.Dead = health, dead
}

func (h *Writer) beat(s *ceph.Session) error {
	link, err := s.HomeLink()
	if err != nil {
		return err
	}
	row, err := state.Nodes.Get(s, h.id)
	if err != nil && row.Err == nil { // an unreadable record of our own is simply replaced
		return err
	}
	h.mu.Lock()
	node := h.node
	h.mu.Unlock()
	node.Boot.Host, node.Beat, node.Time = link.Address().Host(), row.Value.Beat+1, time.Now().UTC()
	if row.Exists() && row.Err == nil && row.Value.Boot != node.Boot && !node.Boot.Follows(row.Value.Boot) {
		if err := h.outwait(row.Value); err != nil {
			return err
		}
	}
	if _, err := state.Nodes.Replace(s, row, node); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.boot, h.lastBeat, h.problem, h.rival = node.Boot, time.Now(), nil, sighting{}
	return nil
}

// outwait returns nil once another machine's claim to this id has gone quiet.
func (h *Writer) outwait(rival state.Node) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.rival.since.IsZero() || rival.Beat != h.rival.beat {
		h.rival = sighting{beat: rival.Beat, since: time.Now(), alive: !h.rival.since.IsZero()}
	}
	switch {
	case time.Since(h.rival.since) >= claimPatience:
		return nil
	case h.rival.alive:
		return volume.ErrRefused.Errorf("node id %q is %w on host %s: "+
			"give each node its own --node-id, and each Kubernetes cluster its own --instance", h.id, ErrNodeIDInUse, rival.Boot.Host)
	}
	h.problem = volume.ErrUnavailable.Errorf("node id %q was last used by another plugin, on host %s: waiting to see whether that is alive", h.id, rival.Boot.Host)
	return h.problem
}

// Registered returns the node's boot, or why it has no standing registration.
func (h *Writer) Registered() (record.Boot, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.boot, h.problem
}

// Await is Registered, but waits for a registration that may yet come.
func (h *Writer) Await(ctx context.Context) (record.Boot, error) {
	for {
		boot, err := h.Registered()
		if !errors.Is(err, volume.ErrUnavailable) || ctx.Err() != nil {
			return boot, err
		}
		sleep(ctx, retryInterval/5)
	}
}

// Heartbeat reports on the node's own heartbeat.
func (h *Writer) Heartbeat(node string) record.Heartbeat {
	h.mu.Lock()
	defer h.mu.Unlock()
	return record.Heartbeat{Known: node == h.id && !h.lastBeat.IsZero(), Age: time.Since(h.lastBeat)}
}

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}

// outageLog logs a repeated failure when it starts or changes, and when it ends.
type outageLog struct{ last string }

func (o *outageLog) note(ctx context.Context, what string, err error) {
	switch {
	case ctx.Err() != nil:
	case err != nil && err.Error() != o.last:
		o.last = err.Error()
		slog.Warn(what+" failed", "error", err)
	case err == nil && o.last != "":
		o.last = ""
		slog.Info(what + " works again")
	}
}
