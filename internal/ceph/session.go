package ceph

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
)

const maxAttempts = 3

// Session is one piece of work's hold on connections and pools. It is for one
// goroutine, and its calls block: only Run keeps to the deadline.
type Session struct {
	ctx     context.Context
	client  *Client
	secrets Secrets
	conns   map[linkKey]*Link
	pools   []*Pool
	wait    *waiting
	// blocklisted is set once work beside this session has had its connection blocklisted.
	blocklisted bool
	// stopMaintaining is set once the session has asked for a maintenance connection.
	stopMaintaining func()
}

type linkKey struct {
	cluster string
	use     purpose
	own     bool
	backing volume.Backing
}

// waiting is what a session was last busy with, for the error at its deadline.
type waiting struct {
	mu      sync.Mutex
	cluster *Cluster
	conn    *conn
	// note names what the session waits for other than Ceph. It first waited at since, and last stopped at resumed,
	// which is zero while it waits.
	note           string
	since, resumed time.Time
}

// Run calls work with a session, and returns by the end of ctx whatever Ceph does.
//
// A call into librados cannot be cancelled, so work may go on after Run has
// returned UNAVAILABLE: a timeout means "unknown". Work runs again on a new
// connection if Ceph blocklisted the one it had, so it must be idempotent.
func Run[T any](ctx context.Context, client *Client, secrets Secrets, work func(*Session) (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	var none T
	select {
	case client.slots <- struct{}{}:
	case <-ctx.Done():
		return none, unavailable("no turn before the deadline: %d calls are waiting for Ceph", maxSessions)
	}
	wait, secrets := &waiting{}, secrets.ForLogin()
	done := make(chan outcome, 1)
	go func() {
		defer func() { <-client.slots }()
		for attempt := 1; ; attempt++ {
			session := &Session{ctx: ctx, client: client, secrets: secrets, conns: map[linkKey]*Link{}, wait: wait}
			value, err := guarded(session, work)
			blocklisted := session.close()
			if err == nil || !blocklisted || attempt == maxAttempts || ctx.Err() != nil {
				done <- outcome{value, err}
				return
			}
		}
	}()
	select {
	case out := <-done:
		if ctx.Err() != nil && errors.Is(out.err, ctx.Err()) {
			return none, wait.expired(client)
		}
		return out.value, out.err
	case <-ctx.Done():
		return none, wait.expired(client)
	}
}

// Do is Run for work that has no result.
func Do(ctx context.Context, client *Client, secrets Secrets, work func(*Session) error) error {
	_, err := Run(ctx, client, secrets, func(s *Session) (struct{}, error) { return struct{}{}, work(s) })
	return err
}

// Beside starts work in a session of its own, so that two writes wait for Ceph together. The caller must call wait.
func (s *Session) Beside(work func(*Session) error) (wait func() error) {
	other := &Session{ctx: s.ctx, client: s.client, secrets: s.secrets, conns: map[linkKey]*Link{}, wait: s.wait}
	done := make(chan error, 1)
	go func() {
		_, err := guarded(other, func(s *Session) (struct{}, error) { return struct{}{}, work(s) })
		done <- err
	}()
	return func() error {
		err := <-done
		s.blocklisted = other.close() || s.blocklisted
		return err
	}
}

// Regardless runs work in a session of its own, whether or not anybody still waits for this one.
func (s *Session) Regardless(timeout time.Duration, work func(*Session) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.ctx), timeout)
	defer cancel()
	return Do(ctx, s.client, s.secrets, work)
}

func guarded[T any](session *Session, work func(*Session) (T, error)) (value T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return work(session)
}

func (w *waiting) expired(client *Client) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A session that polls may be in a call to Ceph at its deadline. The longer wait is the cause.
	if w.note != "" && (w.resumed.IsZero() || time.Since(w.resumed) < w.resumed.Sub(w.since)) {
		return unavailable("out of time while waiting for %s", w.note)
	}
	if w.cluster == nil {
		return unavailable("out of time before Ceph was asked")
	}
	if w.conn != nil {
		w.conn.suspect.Store(true)
	}
	client.lastUnanswered.Store(new(time.Now()))
	return unavailable("no answer from %s before the deadline", w.cluster)
}

func (w *waiting) on(cluster *Cluster, conn *conn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cluster, w.conn = cluster, conn
}

// Context ends when nobody waits for the session any more.
func (s *Session) Context() context.Context { return s.ctx }

// Client returns the client that the session runs on.
func (s *Session) Client() *Client { return s.client }

// Awaiting names what the session waits for until done is called, where that is not Ceph.
func (s *Session) Awaiting(what string) (done func()) {
	w := s.wait
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.note != what {
		w.note, w.since = what, time.Now()
	}
	w.resumed = time.Time{}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.resumed = time.Now()
	}
}

// Sleep pauses, unless the session ends first.
func (s *Session) Sleep(duration time.Duration, awaiting string) error {
	defer s.Awaiting(awaiting)()
	select {
	case <-time.After(duration):
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

// Login returns the login that the session uses for the volumes of a place.
func (s *Session) Login(place volume.Place) (Login, error) {
	return s.client.LoginFor(place.Backing, place.Cluster, s.secrets)
}

// Link connects to a cluster for reading and for records, with the request's secrets if it sent any.
func (s *Session) Link(cluster string) (*Link, error) {
	return s.link(linkKey{cluster: cluster, use: control, own: len(s.secrets) == 0})
}

// LinkFor is Link for volumes of that backing.
func (s *Session) LinkFor(backing volume.Backing, cluster string) (*Link, error) {
	if backing == volume.RBD {
		return s.Link(cluster)
	}
	return s.link(linkKey{cluster: cluster, use: filesystem, own: len(s.secrets) == 0, backing: backing})
}

// Pool opens a pool on the link to its cluster. One that is gone gives ErrNotFound.
func (s *Session) Pool(place volume.Place) (*Pool, error) {
	link, err := s.LinkFor(place.Backing, place.Cluster)
	if err != nil {
		return nil, err
	}
	return link.Pool(place)
}

// HomeLink connects to the home cluster with the driver's own key.
func (s *Session) HomeLink() (*Link, error) { return s.link(linkKey{use: control, own: true}) }

func (s *Session) link(key linkKey) (*Link, error) {
	if link := s.conns[key]; link != nil {
		return link, nil
	}
	secrets := s.secrets
	if key.own {
		secrets = nil
	}
	login, err := s.client.LoginFor(key.backing, key.cluster, secrets)
	if err != nil {
		return nil, err
	}
	s.wait.on(&login.Cluster, nil)
	shared, err := s.client.acquire(s.ctx, login, key.use)
	if err != nil {
		return nil, err
	}
	s.conns[key] = &Link{sharedConn: shared, session: s, backing: key.backing}
	return s.conns[key], nil
}

func (s *Session) close() (blocklisted bool) {
	for _, pool := range s.pools {
		pool.io.Destroy()
	}
	for _, link := range s.conns {
		if link.blocklisted.Load() {
			blocklisted = true
			link.lookForHostBan()
		}
		s.client.release(link.sharedConn)
	}
	if s.stopMaintaining != nil {
		s.stopMaintaining()
	}
	return blocklisted || s.blocklisted
}
