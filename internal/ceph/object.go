package ceph

import (
	"syscall"

	"github.com/ceph/go-ceph/rados"
)

// CreateObject makes an empty object even in a full pool, where no other write would.
func (p *Pool) CreateObject(object string) error {
	return p.Call("create "+p.Name+"/"+object, func() error {
		op := rados.CreateWriteOp()
		defer op.Release()
		op.Create(rados.CreateIdempotent)
		return op.Operate(p.io, object, rados.OperationFullForce)
	})
}

// RemoveObject removes a RADOS object. One that is gone is no error.
func (p *Pool) RemoveObject(object string) error {
	return p.Call("remove "+p.Name+"/"+object, func() error { return Ignore(p.io.Delete(object), syscall.ENOENT) })
}
