package ceph

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	"github.com/ceph/go-ceph/rados"
)

// A call to the manager has no timeout of its own, so it is left behind if it takes too long. These limits keep a
// manager that hangs from using up the sessions that block volumes need.
const (
	maxManagerCalls = 64
	turnPatience    = 5 * time.Second
	managerPatience = 20 * time.Second
	// New calls are refused at once while the manager has left all its calls unanswered for this long.
	managerStall = 10 * time.Second
)

// managerCalls times for how long a connection's calls have waited with no answer to any.
type managerCalls struct {
	mu      sync.Mutex
	waiting int
	since   time.Time
}

// begin counts a call in, unless the manager has stalled.
func (m *managerCalls) begin(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiting == 0 {
		m.since = now
	}
	if now.Sub(m.since) > managerStall {
		return false
	}
	m.waiting++
	return true
}

func (m *managerCalls) end(now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.waiting, m.since = m.waiting-1, now
}

// AskManager runs a call to the manager, on a connection of its own with the link's key.
// After ErrUnavailable the call may still land.
func AskManager[T any](l *Link, doing string, call func(*rados.Conn) (T, error)) (value T, _ error) {
	s, client := l.session, l.session.client
	if err := s.ctx.Err(); err != nil {
		return value, err
	}
	defer s.Awaiting("Ceph's manager to " + doing)()
	shared, err := client.acquire(s.ctx, l.login, manager)
	if err != nil {
		return value, err
	}
	end, err := client.takeManagerTurn(shared, doing)
	if err != nil {
		client.release(shared)
		return value, err
	}
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		defer client.release(shared)
		defer end()
		value, err := call(shared.rados)
		done <- outcome{value, err}
	}()
	select {
	case out := <-done:
		return out.value, shared.explainManager(out.err, doing)
	case <-s.ctx.Done():
		return value, s.ctx.Err()
	case <-time.After(managerPatience):
		return value, errManagerSilent(doing)
	}
}

func (c *Client) takeManagerTurn(shared *sharedConn, doing string) (end func(), _ error) {
	select {
	case c.managerTurns <- struct{}{}:
	case <-time.After(turnPatience):
		return nil, unavailable("%s: %d calls are already waiting for Ceph's manager", doing, maxManagerCalls)
	}
	if !shared.managerCalls.begin(time.Now()) {
		<-c.managerTurns
		return nil, errManagerSilent(doing)
	}
	// A call that was given up stops counting, or one that a manager has lost would shut out all later ones.
	uncount := sync.OnceFunc(func() { shared.managerCalls.end(time.Now()) })
	givenUp := time.AfterFunc(managerPatience, uncount)
	return func() {
		givenUp.Stop()
		uncount()
		<-c.managerTurns
	}, nil
}

func errManagerSilent(doing string) error {
	return unavailable(`%s: Ceph's manager does not answer: see "ceph status"; `+
		"it may be waiting for a dead node's mount, until that is fenced", doing)
}

// explainManager keeps the manager's own words, which say more than its errno.
func (c *conn) explainManager(err error, doing string) error {
	var said string
	if response, ok := errors.AsType[withStatus](err); ok {
		said = response.Status()
	}
	_, noHandler := errors.AsType[fsadmin.NotImplementedError](err)
	switch errno := ErrnoOf(err); {
	case err == nil:
		return nil
	case noHandler, errno == syscall.EOPNOTSUPP:
		return unavailable(`%s: the manager's module volumes is not running: see "ceph mgr module ls" `+
			"and the manager's log; it says: %.300s", doing, said)
	case said == "":
		return c.explain(err, doing)
	}
	return fmt.Errorf("%w; the manager says: %.600s", c.explain(err, doing), said)
}

type withStatus interface {
	error
	Status() string
}
