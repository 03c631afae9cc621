package heartbeat

import (
	"context"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/stopwatch"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	pollInterval = time.Second
	// longestGap is the longest pause between two polls in which the monitor still counts as seeing Ceph.
	longestGap = 3 * time.Second
)

// After a longer outage every node's silence starts afresh, as the node needs time to reconnect too.
var gaps = stopwatch.Gaps{Counted: longestGap, Restart: 10 * time.Second}

// Monitor watches every node's heartbeat.
type Monitor struct {
	client *ceph.Client

	mu       sync.Mutex
	nodes    map[string]*watched
	lastPoll time.Time
	problem  error
}

type watched struct {
	known bool
	// silence observes the number of the node's latest beat.
	silence stopwatch.Stopwatch[uint64]
	beat    uint64
	heard   time.Time
	health  map[string]volume.Health
	dead    map[string]volume.DeadTargets
	// asked is when a node that has no record was last asked about.
	asked time.Time
}

func newWatched() *watched { return &watched{silence: stopwatch.Stopwatch[uint64]{Gaps: gaps}} }

// NewMonitor returns a monitor that knows nothing until it runs.
func NewMonitor(client *ceph.Client) *Monitor {
	return &Monitor{
		client: client, nodes: map[string]*watched{},
		problem: volume.ErrUnavailable.Errorf("Ceph has not been reached yet"),
	}
}

// Run polls until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	var outage outageLog
	failpoint.Reach("monitor.starting")
	for ctx.Err() == nil {
		pollCtx, cancel := context.WithTimeout(ctx, beatTimeout)
		rows, err := ceph.Run(pollCtx, m.client, nil, poll)
		cancel()
		m.observe(rows, err, time.Now())
		outage.note(ctx, "reading the heartbeats", err)
		sleep(ctx, pollInterval)
	}
}

// poll writes to the object that holds the heartbeats, to see that a node could have, and reads them.
func poll(s *ceph.Session) ([]state.Row[state.Node], error) {
	if err := state.Nodes.Touch(s); err != nil {
		return nil, err
	}
	return state.Nodes.List(s, "", "", 0)
}

func (m *Monitor) observe(rows []state.Row[state.Node], err error, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.problem = err
	if err != nil {
		return
	}
	m.lastPoll = now
	for _, node := range m.nodes {
		node.known = false
	}
	for _, row := range rows {
		latest := newWatched()
		latest.beat, latest.heard = row.Value.Beat, now
		latest.health, latest.dead = row.Value.Health, row.Value.Dead
		switch node := m.nodes[row.Key]; {
		case node == nil:
			latest.heard = row.Value.Time // until a beat is seen, the node's own clock is all there is to show
			m.nodes[row.Key] = latest
		case node.beat != row.Value.Beat || row.Err != nil: // an unreadable row never counts as silence
			m.nodes[row.Key] = latest
		}
		m.nodes[row.Key].known = true
	}
	for id, node := range m.nodes {
		node.silence.Observe(node.beat, now)
		if !node.known && now.Sub(node.asked) > time.Hour && now.Sub(node.heard) > time.Hour {
			delete(m.nodes, id)
		}
	}
}

// Heartbeat reports on a node. One that has no record is silent from when it was first asked about.
func (m *Monitor) Heartbeat(id string) record.Heartbeat {
	m.mu.Lock()
	defer m.mu.Unlock()
	node := m.nodes[id]
	if node == nil {
		node = newWatched()
		node.silence.Observe(node.beat, m.lastPoll)
		m.nodes[id] = node
	}
	node.asked = time.Now()
	beat := record.Heartbeat{Known: node.known, Age: node.age()}
	if m.check() == nil {
		beat.Silence = node.silence.Elapsed()
	}
	return beat
}

// Reported returns what a node's latest heartbeat says is wrong with a volume there.
func (m *Monitor) Reported(id, handle string) volume.Health {
	m.mu.Lock()
	defer m.mu.Unlock()
	if node := m.nodes[id]; node != nil {
		return node.health[handle]
	}
	return nil
}

// Dead returns the dead targets in a node's latest heartbeat, by handle. Do not change them.
func (m *Monitor) Dead(id string) map[string]volume.DeadTargets {
	m.mu.Lock()
	defer m.mu.Unlock()
	if node := m.nodes[id]; node != nil {
		return node.dead
	}
	return nil
}

// Ages returns the age of each known node's heartbeat, or nothing while the monitor is blind.
func (m *Monitor) Ages() map[string]time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	ages := map[string]time.Duration{}
	for id, node := range m.nodes {
		if node.known && m.check() == nil {
			ages[id] = node.age()
		}
	}
	return ages
}

func (w *watched) age() time.Duration { return max(time.Since(w.heard), w.silence.Elapsed()) }

// Check returns why the monitor cannot see Ceph take writes just now, or nil.
func (m *Monitor) Check() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.check()
}

func (m *Monitor) check() error {
	if m.problem == nil && time.Since(m.lastPoll) > longestGap {
		return volume.ErrUnavailable.Errorf("Ceph has taken no write for %s", time.Since(m.lastPoll).Round(time.Second))
	}
	return m.problem
}
