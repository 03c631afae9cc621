package ceph

import (
	"errors"
	"fmt"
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
)

// AskManager runs a call to the manager, on a connection of its own with the link's key.
// After ErrUnavailable the call may still land.
func AskManager[T any](l *Link, doing string, call func(*rados.Conn) (T, error)) (value T, _ error) {
	s, client := l.session, l.session.client
	if err := s.ctx.Err(); err != nil {
		return value, err
	}
	defer s.Awaiting("Ceph's manager to " + doing)()
	select {
	case client.managerCalls <- struct{}{}:
	case <-time.After(turnPatience):
		return value, unavailable("%s: %d calls are already waiting for Ceph's manager", doing, maxManagerCalls)
	}
	shared, err := client.acquire(s.ctx, l.login, manager)
	if err != nil {
		<-client.managerCalls
		return value, err
	}
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		defer func() { client.release(shared); <-client.managerCalls }()
		value, err := call(shared.rados)
		done <- outcome{value, err}
	}()
	select {
	case out := <-done:
		return out.value, shared.explainManager(out.err, doing)
	case <-s.ctx.Done():
		return value, s.ctx.Err()
	case <-time.After(managerPatience):
		return value, unavailable(`%s: Ceph's manager has not answered in %s: see "ceph status"`, doing, managerPatience)
	}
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
