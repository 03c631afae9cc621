package ceph

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Each call into librados holds a thread, so their number is bounded.
	maxSessions = 256
	maxTurns    = 24
	idleTimeout = 5 * time.Minute
	// A suspect connection is kept this long, so that a burst of failures does not cause a burst of new connections.
	minLifetime = 2 * time.Second
	// longestLinger and the gRPC server's own grace period together fit in the 30 s that a pod usually has to stop.
	longestLinger = 15 * time.Second
)

var unavailable = volume.ErrUnavailable.Errorf

// Client shares connections among sessions, and replaces those that go bad.
type Client struct {
	Config
	// NotesRefusals is set for a controller, which tells the operator's commands of volumes in another state pool.
	NotesRefusals bool
	State         StateCache

	slots, maintainers, managerTurns chan struct{}
	lingering                        atomic.Int64
	lastUnanswered                   atomic.Pointer[time.Time]

	mu     sync.Mutex
	shared map[connKey]*sharedConn
	// own holds the address of each maintenance connection that was announced.
	own map[entity.Address]bool
	// stuck counts the maintenance connections that are retired and still in use.
	stuck int
	// hostBans is by cluster id.
	hostBans map[string]hostBan
}

type connKey struct {
	cluster, monitors, user string
	key                     Key
	use                     purpose
}

type sharedConn struct {
	conn
	ready chan struct{}
	err   error

	// turns bounds the images that are being made or moved, each of which takes a thread and much memory. It is by
	// pool, so that one which is down holds up no other.
	turnsMu sync.Mutex
	turns   map[int64]chan struct{}

	full   atomic.Pointer[fullPools]
	usages atomic.Pointer[poolUsages]

	managerCalls managerCalls

	// announced is set once a maintenance connection's address is on record.
	announceMu sync.Mutex
	announced  bool

	// Client.mu guards these.
	born, lastUsed time.Time
	users          int
	retired        bool
}

// NewClient returns a client that connects when first used.
func NewClient(config Config) *Client {
	return &Client{
		Config: config, slots: make(chan struct{}, maxSessions), maintainers: make(chan struct{}, maxMaintainers),
		managerTurns: make(chan struct{}, maxManagerCalls),
		shared:       map[connKey]*sharedConn{}, own: map[entity.Address]bool{}, hostBans: map[string]hostBan{},
	}
}

// UnansweredWithin reports whether a call to Ceph has lately run out of time.
func (c *Client) UnansweredWithin(period time.Duration) bool {
	last := c.lastUnanswered.Load()
	return last != nil && time.Since(*last) < period
}

// Linger has Close wait until done is called.
func (c *Client) Linger() (done func()) {
	c.lingering.Add(1)
	return func() { c.lingering.Add(-1) }
}

// Close shuts down each connection once its last session has ended. First it waits a while for the changes to images
// that are under way, since a process that ends in the middle of one has to be fenced.
func (c *Client) Close() {
	for began := time.Now(); c.lingering.Load() > 0 && time.Since(began) < longestLinger; {
		time.Sleep(10 * time.Millisecond)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.shared {
		c.retire(key)
	}
}

func (c *Client) acquire(ctx context.Context, login Login, use purpose) (*sharedConn, error) {
	return c.acquireSince(ctx, login, use, time.Now())
}

func (c *Client) acquireSince(ctx context.Context, login Login, use purpose, asked time.Time) (*sharedConn, error) {
	key := connKey{login.Cluster.ID, strings.Join(login.Cluster.Monitors, ","), login.User, login.Key, use}
	c.mu.Lock()
	for other, shared := range c.shared {
		if c.worn(shared) {
			c.retire(other)
		}
	}
	shared := c.shared[key]
	if shared == nil {
		if err := c.hostBans[key.cluster].check(login.Cluster); err != nil {
			c.mu.Unlock()
			return nil, err
		}
		shared = &sharedConn{
			conn: conn{login: login, use: use}, ready: make(chan struct{}), turns: map[int64]chan struct{}{},
			born: time.Now(), users: 1,
		}
		c.shared[key] = shared
		go c.dial(key, shared)
	}
	shared.users++
	c.mu.Unlock()

	select {
	case <-shared.ready:
		if shared.err != nil {
			c.release(shared)
			if ctx.Err() == nil && shared.born.Before(asked) {
				// That attempt began before this call, so its failure may be old news.
				return c.acquireSince(ctx, login, use, asked)
			}
			return nil, shared.err
		}
		return shared, nil
	case <-ctx.Done():
		// The attempt goes on, to its own timeout. Starting another for each impatient caller would
		// leave a slow machine with many that never finish.
		c.release(shared)
		return nil, unavailable("no answer from %s", login.Cluster)
	}
}

// worn reports whether a connection is to take no new sessions.
func (c *Client) worn(shared *sharedConn) bool {
	replaceable := shared.use != maintenance || shared.users == 0 || c.stuck < maxStuck
	suspect := shared.suspect.Load() && replaceable && time.Since(shared.born) > minLifetime
	idle := shared.users == 0 && time.Since(shared.lastUsed) > idleTimeout
	return shared.blocklisted.Load() || suspect || idle
}

func (c *Client) dial(key connKey, shared *sharedConn) {
	defer c.release(shared)
	defer close(shared.ready)
	shared.err = shared.connect(key.use, nil)
	if shared.err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.shared[key] == shared {
			c.retire(key)
		}
	}
}

func (c *Client) release(shared *sharedConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	shared.users--
	shared.lastUsed = time.Now()
	c.closeIfDone(shared)
}

func (c *Client) retire(key connKey) {
	shared := c.shared[key]
	delete(c.shared, key)
	shared.retired = true
	if shared.use == maintenance {
		c.stuck++
	}
	c.closeIfDone(shared)
}

func (c *Client) isRetired(shared *sharedConn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return shared.retired
}

func (c *Client) closeIfDone(shared *sharedConn) {
	if !shared.retired || shared.users > 0 {
		return
	}
	if shared.use == maintenance {
		c.stuck--
	}
	if shared.err == nil {
		go shared.rados.Shutdown()
	}
}
