// Package omap reads and writes the omap of a RADOS object as a table, with compare-and-swap.
package omap

/*
#cgo LDFLAGS: -lrados
#include <stdlib.h>
#include <string.h>
#include <rados/librados.h>

// Ceph compares a missing entry as empty.
static void compare_entry(rados_write_op_t op, const char *key, const char *old) {
	rados_write_op_omap_cmp2(op, key, LIBRADOS_CMPXATTR_OP_EQ, old, strlen(key), strlen(old), NULL);
}

// set_entry removes the entry if value is empty.
static void set_entry(rados_write_op_t op, const char *key, const char *value) {
	size_t key_len = strlen(key), value_len = strlen(value);
	if (value_len)
		rados_write_op_omap_set2(op, &key, &value, &key_len, &value_len, 1);
	else
		rados_write_op_omap_rm_keys2(op, &key, &key_len, 1);
}

// The version comes from a completion, as the one in the context is that of whichever call ended last.
static int read_version(rados_ioctx_t io, const char *object, uint64_t *version) {
	rados_completion_t call;
	int result = rados_aio_create_completion2(NULL, NULL, &call);
	if (result < 0)
		return result;
	uint64_t size;
	time_t modified;
	result = rados_aio_stat(io, object, call, &size, &modified);
	if (result == 0) {
		rados_aio_wait_for_complete(call);
		result = rados_aio_get_return_value(call);
		*version = rados_aio_get_version(call);
	}
	rados_aio_release(call);
	return result;
}
*/
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Table is the omap of one RADOS object. Unlike object data, an omap can be
// changed in a full pool. A missing entry and an empty one are the same.
type Table struct {
	pool   *ceph.Pool
	object string
}

// Entry is one key of a table and its value.
type Entry struct{ Key, Value string }

// Of returns the table in that object, which comes to exist when it is first written.
func Of(p *ceph.Pool, object string) Table { return Table{pool: p, object: object} }

func (t Table) call(verb string, call func() error) error {
	return t.pool.Call(verb+" "+t.pool.Name+"/"+t.object, call)
}

// Get returns the value of a key.
func (t Table) Get(key string) (string, error) {
	values, err := t.GetAll(key)
	return values[key], err
}

// GetAll returns, from one read, those of the keys that the table has.
func (t Table) GetAll(keys ...string) (map[string]string, error) {
	values := make(map[string]string, len(keys))
	err := t.call("read", func() error {
		op := rados.CreateReadOp()
		defer op.Release()
		step := op.GetOmapValuesByKeys(keys)
		if err := op.Operate(t.pool.IO(), t.object, rados.OperationNoFlag); err != nil {
			return ceph.Ignore(err, syscall.ENOENT)
		}
		for {
			entry, err := step.Next()
			if entry == nil {
				return err
			}
			values[entry.Key] = string(entry.Value)
		}
	})
	return values, err
}

// List returns, in order, up to limit entries that have the prefix and follow the key after. A limit of 0 means all.
func (t Table) List(prefix, after string, limit int) (entries []Entry, err error) {
	const batch = 1000
	for more := true; more && (limit == 0 || len(entries) < limit) && err == nil; {
		count := batch
		if limit > 0 {
			count = min(batch, limit-len(entries))
		}
		more = false
		err = t.call("list", func() error {
			op := rados.CreateReadOp()
			defer op.Release()
			step := op.GetOmapValues(after, prefix, uint64(count))
			if err := op.Operate(t.pool.IO(), t.object, rados.OperationNoFlag); err != nil {
				return ceph.Ignore(err, syscall.ENOENT)
			}
			for {
				entry, err := step.Next()
				if entry == nil {
					return err
				}
				entries = append(entries, Entry{Key: entry.Key, Value: string(entry.Value)})
				after, more = entry.Key, step.More()
			}
		})
	}
	return entries, err
}

// Put sets a key whatever it held.
func (t Table) Put(key, value string) error {
	return t.call("write", func() error { return t.pool.IO().SetOmap(t.object, map[string][]byte{key: []byte(value)}) })
}

// PutExisting sets keys in an object that exists, and gives ENOENT otherwise.
func (t Table) PutExisting(values map[string][]byte) error {
	return t.call("write", func() error {
		op := rados.CreateWriteOp()
		defer op.Release()
		op.AssertExists()
		op.SetOmap(values)
		return op.Operate(t.pool.IO(), t.object, rados.OperationNoFlag)
	})
}

// Remove removes a key whatever it held.
func (t Table) Remove(key string) error {
	return t.call("write", func() error {
		return ceph.Ignore(t.pool.IO().RmOmapKeys(t.object, []string{key}), syscall.ENOENT)
	})
}

// Exists reports whether the object does.
func (t Table) Exists() (exists bool, err error) {
	err = t.call("read", func() error {
		_, err := t.pool.IO().Stat(t.object)
		exists = err == nil
		return ceph.Ignore(err, syscall.ENOENT)
	})
	return exists, err
}

// Version returns a number that each write to the table raises.
func (t Table) Version() (version uint64, err error) {
	err = t.call("read", func() error {
		object := C.CString(t.object)
		defer C.free(unsafe.Pointer(object))
		result := C.read_version(C.rados_ioctx_t(t.pool.IO().Pointer()), object, (*C.uint64_t)(&version))
		return ceph.Ignore(ceph.Result(result), syscall.ENOENT)
	})
	return version, err
}

// Change sets a key that holds Old to New, or removes it for "".
type Change struct{ Key, Old, New string }

// Swap sets a key, or removes it for "", if it still holds old. Otherwise it returns volume.ErrConflict.
func (t Table) Swap(key, old, value string) error { return t.SwapAll(Change{key, old, value}) }

// SwapAll makes all the changes in one write, or none. The object is created only if the first key is to be new.
func (t Table) SwapAll(changes ...Change) error {
	if changes[0].Old == "" {
		return t.swap(changes, createObject)
	}
	return t.swap(changes, keepObject)
}

// SwapExisting is Swap, but never creates the object.
func (t Table) SwapExisting(key, old, value string) error {
	return t.swap([]Change{{key, old, value}}, keepObject)
}

// Destroy removes the whole object if the key still holds old.
func (t Table) Destroy(key, old string) error {
	if old == "" {
		return t.swap([]Change{{key, "", ""}}, createObject|removeObject)
	}
	return t.swap([]Change{{key, old, ""}}, removeObject)
}

// objectChanges are what a swap does to the object itself.
type objectChanges int

const (
	keepObject   objectChanges = 0
	createObject objectChanges = 1 << iota
	removeObject
)

func (t Table) swap(changes []Change, object objectChanges) error {
	return t.call("write", func() error {
		var texts []*C.char
		text := func(s string) *C.char {
			texts = append(texts, C.CString(s))
			return texts[len(texts)-1]
		}
		op := C.rados_create_write_op()
		defer func() {
			C.rados_release_write_op(op)
			for _, text := range texts {
				C.free(unsafe.Pointer(text))
			}
		}()
		if object&createObject != 0 {
			C.rados_write_op_create(op, C.LIBRADOS_CREATE_IDEMPOTENT, nil)
		}
		// Every comparison goes first: one that follows a write to a new object fails.
		for _, change := range changes {
			C.compare_entry(op, text(change.Key), text(change.Old))
		}
		if object&removeObject != 0 {
			C.rados_write_op_remove(op)
		} else {
			for _, change := range changes {
				C.set_entry(op, text(change.Key), text(change.New))
			}
		}
		err := ceph.Result(C.rados_write_op_operate(op, C.rados_ioctx_t(t.pool.IO().Pointer()), text(t.object), nil, 0))
		if errno := ceph.ErrnoOf(err); errno == syscall.ECANCELED || errno == syscall.ENOENT {
			return volume.ErrConflict
		}
		return err
	})
}

// Touch makes a write that every replica of the object must commit, and changes no entry.
func (t Table) Touch() error {
	return t.call("write", func() error { return t.pool.IO().SetXattr(t.object, "touched", []byte{1}) })
}
