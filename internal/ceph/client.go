package ceph

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Each call into librados holds a thread, so their number is bounded.
	maxSessions = 256
	maxTurns    = 24
	idleTimeout = 5 * time.Minute
	// A connection in doubt is kept this long, so that a burst of failures makes no burst of connections.
	minLifetime = 2 * time.Second
)

var unavailable = volume.ErrUnavailable.Errorf

// Client shares connections among sessions, and replaces those that go bad.
type Client struct {
	Config
	slots chan struct{}

	mu     sync.Mutex
	shared map[connKey]*sharedConn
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

	// turns bounds the images that are being made or moved, each of which takes a thread and much memory.
	turns chan struct{}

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
	return &Client{Config: config, slots: make(chan struct{}, maxSessions), shared: map[connKey]*sharedConn{}}
}

// Close shuts down each connection once its last session has ended.
func (c *Client) Close() {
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
		if shared.blocklisted.Load() || shared.suspect.Load() && time.Since(shared.born) > minLifetime ||
			shared.users == 0 && time.Since(shared.lastUsed) > idleTimeout {
			c.retire(other)
		}
	}
	shared := c.shared[key]
	if shared == nil {
		shared = &sharedConn{conn: conn{login: login}, ready: make(chan struct{}), turns: make(chan struct{}, maxTurns), born: time.Now(), users: 1}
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

func (c *Client) dial(key connKey, shared *sharedConn) {
	defer c.release(shared)
	defer close(shared.ready)
	if shared.err = shared.connect(key.use, nil); shared.err != nil {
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
	shared.closeIfDone()
}

func (c *Client) retire(key connKey) {
	shared := c.shared[key]
	delete(c.shared, key)
	shared.retired = true
	shared.closeIfDone()
}

func (c *Client) isRetired(shared *sharedConn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return shared.retired
}

func (s *sharedConn) closeIfDone() {
	if s.retired && s.users == 0 && s.err == nil {
		go s.rados.Shutdown()
	}
}
