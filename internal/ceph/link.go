package ceph

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Link is a session's connection to one cluster.
type Link struct {
	*sharedConn
	session *Session
	backing volume.Backing
}

// Pool is a session's handle on one pool and RADOS namespace.
type Pool struct {
	Link  *Link
	Name  string
	Place volume.Place
	io    *rados.IOContext
}

// Address returns the address that Ceph knows this connection by.
func (l *Link) Address() entity.Address { return l.address }

// Login returns what the connection logged in with.
func (l *Link) Login() Login { return l.login }

// Session returns the session that has the link.
func (l *Link) Session() *Session { return l.session }

// Cluster returns the cluster's entry in the cluster file.
func (l *Link) Cluster() Cluster { return l.login.Cluster }

// Call runs one Ceph call, unless nobody waits for the session any more.
func (l *Link) Call(doing string, call func() error) error {
	if err := l.session.ctx.Err(); err != nil {
		return err
	}
	l.session.wait.on(&l.login.Cluster, &l.conn)
	return l.explain(call(), doing)
}

// NoteClose notes if closing an image found the connection blocklisted. A failed close does not fail the change itself.
func (l *Link) NoteClose(err error) {
	if ErrnoOf(err) == Blocklisted {
		l.blocklisted.Store(true)
	}
}

// IO returns go-ceph's handle, for use inside Call. The session destroys it.
func (p *Pool) IO() *rados.IOContext { return p.io }

// Context ends when nobody waits for the pool's session any more.
func (p *Pool) Context() context.Context { return p.Link.session.ctx }

// Call is the link's Call.
func (p *Pool) Call(doing string, call func() error) error { return p.Link.Call(doing, call) }

// CallInTurn is Call for heavy calls that come in bursts. At most maxTurns of them run in one pool at a time.
func (p *Pool) CallInTurn(doing string, call func() error) error {
	p.Link.turnsMu.Lock()
	turns := p.Link.turns[p.Place.Pool]
	if turns == nil {
		turns = make(chan struct{}, maxTurns)
		p.Link.turns[p.Place.Pool] = turns
	}
	p.Link.turnsMu.Unlock()
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-p.Link.session.ctx.Done():
	}
	return p.Call(doing, call)
}

// AwaitLatestMap returns once this connection has the monitors' newest OSD map.
func (l *Link) AwaitLatestMap() error {
	return l.Call("wait for the OSD map", l.rados.WaitForLatestOSDMap)
}

// Pool opens a pool by id. One that is gone gives ErrNotFound.
func (l *Link) Pool(place volume.Place) (*Pool, error) {
	for _, pool := range l.session.pools {
		if pool.Link == l && pool.Place == place {
			return pool, nil
		}
	}
	var name string
	err := l.Call("find the volume's pool", func() (err error) {
		if name, err = l.rados.GetPoolByID(place.Pool); ErrnoOf(err) != syscall.ENOENT {
			return err
		}
		// A missing pool makes an Unpublish succeed, so make sure with the newest OSD map.
		if err = l.rados.WaitForLatestOSDMap(); err == nil {
			name, err = l.rados.GetPoolByID(place.Pool)
		}
		return err
	})
	var pool *Pool
	if err == nil {
		pool, err = l.open(name, place.Namespace)
	}
	if errors.Is(err, syscall.ENOENT) {
		return nil, volume.ErrNotFound.Errorf("%w", err)
	}
	return pool, err
}

// PoolNamed opens a pool that field names. One that does not exist gives ErrInvalid.
func (l *Link) PoolNamed(field, name, namespace string) (*Pool, error) {
	pool, err := l.open(name, namespace)
	if errors.Is(err, syscall.ENOENT) {
		names, _ := l.rados.ListPools()
		return nil, volume.ErrInvalid.Errorf("%s is %q, which cluster %q does not have: allowed are %s",
			field, name, l.login.Cluster.ID, strings.Join(names, ", "))
	}
	return pool, err
}

func (l *Link) open(name, namespace string) (*Pool, error) {
	for _, pool := range l.session.pools {
		if pool.Link == l && pool.Name == name && pool.Place.Namespace == namespace {
			return pool, nil
		}
	}
	place := volume.Place{Cluster: l.login.Cluster.ID, Namespace: namespace, Backing: l.backing}
	pool := &Pool{Link: l, Name: name, Place: place}
	err := l.Call("open pool "+name, func() (err error) {
		if pool.io, err = l.rados.OpenIOContext(name); err != nil {
			return err
		}
		l.session.pools = append(l.session.pools, pool)
		pool.io.SetNamespace(namespace)
		pool.Place.Pool = pool.io.GetPoolID()
		// In a full pool, writes that take no space then pass, and the others fail rather than wait.
		return pool.io.SetPoolFullTry()
	})
	return pool, err
}

// Ignore drops an error that has that errno.
func Ignore(err error, errno syscall.Errno) error {
	if ErrnoOf(err) == errno {
		return nil
	}
	return err
}
