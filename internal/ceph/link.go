package ceph

import (
	"errors"
	"strings"
	"syscall"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Link is a session's connection to one cluster.
type Link struct {
	*sharedConn
	session *Session
}

// Pool is a session's handle on one pool and RADOS namespace.
type Pool struct {
	*Link
	Name  string
	Place volume.Place
	io    *rados.IOContext
}

// Address returns the address that Ceph knows this connection by.
func (l *Link) Address() record.Address { return l.address }

// Cluster returns the cluster's entry in the cluster file.
func (l *Link) Cluster() Cluster { return l.login.Cluster }

// call runs one Ceph call, unless nobody waits for the session any more.
func (l *Link) call(doing string, call func() error) error {
	if err := l.session.ctx.Err(); err != nil {
		return err
	}
	l.session.wait.on(&l.login.Cluster, &l.conn)
	return l.explain(call(), doing)
}

// callInTurn is call for the heavy calls that come in crowds.
func (p *Pool) callInTurn(doing string, call func() error) error {
	p.turnsMu.Lock()
	turns := p.turns[p.Place.Pool]
	if turns == nil {
		turns = make(chan struct{}, maxTurns)
		p.turns[p.Place.Pool] = turns
	}
	p.turnsMu.Unlock()
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-p.session.ctx.Done():
	}
	return p.call(doing, call)
}

// AwaitLatestMap returns once this connection has the monitors' newest OSD map.
func (l *Link) AwaitLatestMap() error {
	return l.call("wait for the OSD map", l.rados.WaitForLatestOSDMap)
}

// Pool opens a pool by id. One that is gone gives ErrNotFound.
func (l *Link) Pool(place volume.Place) (*Pool, error) {
	for _, pool := range l.session.pools {
		if pool.Link == l && pool.Place == place {
			return pool, nil
		}
	}
	var name string
	err := l.call("find the volume's pool", func() (err error) {
		if name, err = l.rados.GetPoolByID(place.Pool); errnoOf(err) != syscall.ENOENT {
			return err
		}
		// "Gone" makes an Unpublish succeed, so it is believed only of the newest map.
		if err = l.rados.WaitForLatestOSDMap(); err == nil {
			name, err = l.rados.GetPoolByID(place.Pool)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return l.open(name, place.Namespace)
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
	pool := &Pool{Link: l, Name: name, Place: volume.Place{Cluster: l.login.Cluster.ID, Namespace: namespace}}
	err := l.call("open pool "+name, func() (err error) {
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

// EnsureNamespace creates the pool's RADOS namespace for RBD if it is missing.
func (p *Pool) EnsureNamespace() error {
	namespace := p.Place.Namespace
	if namespace == "" {
		return nil
	}
	root, err := p.open(p.Name, "")
	if err != nil {
		return err
	}
	return p.call("create RBD namespace "+p.Name+"/"+namespace, func() error {
		if exists, err := rbd.NamespaceExists(root.io, namespace); exists || err != nil {
			return err
		}
		return ignore(rbd.NamespaceCreate(root.io, namespace), syscall.EEXIST)
	})
}

func ignore(err error, errno syscall.Errno) error {
	if errnoOf(err) == errno {
		return nil
	}
	return err
}
