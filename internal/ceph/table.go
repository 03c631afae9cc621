package ceph

/*
#include <stdlib.h>
#include <string.h>
#include <rados/librados.h>

// swap_entry sets one omap entry, or removes it if value is empty, provided
// that it equals old. Ceph compares a missing entry as empty.
static int swap_entry(rados_ioctx_t io, const char *object, const char *key,
                      const char *old, const char *value, int remove_object) {
	size_t key_len = strlen(key), value_len = strlen(value);
	int compared = 0;
	rados_write_op_t op = rados_create_write_op();
	if (!old[0])
		rados_write_op_create(op, LIBRADOS_CREATE_IDEMPOTENT, NULL);
	rados_write_op_omap_cmp2(op, key, LIBRADOS_CMPXATTR_OP_EQ, old, key_len, strlen(old), &compared);
	if (value_len)
		rados_write_op_omap_set2(op, &key, &value, &key_len, &value_len, 1);
	else if (remove_object)
		rados_write_op_remove(op);
	else
		rados_write_op_omap_rm_keys2(op, &key, &key_len, 1);
	int code = rados_write_op_operate(op, io, object, NULL, 0);
	rados_release_write_op(op);
	return code;
}
*/
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/fence"
)

// Table is the omap of one RADOS object. Unlike object data, an omap can be
// changed in a full pool. A missing entry and an empty one are the same.
type Table struct {
	pool   *Pool
	object string
}

// Entry is one key of a table and its value.
type Entry struct{ Key, Value string }

// Table returns the table in that object, which comes to exist when it is first written.
func (p *Pool) Table(object string) Table { return Table{pool: p, object: object} }

func (t Table) call(verb string, call func() error) error {
	return t.pool.call(verb+" "+t.pool.Name+"/"+t.object, call)
}

// Get returns the value of a key.
func (t Table) Get(key string) (value string, err error) {
	err = t.call("read", func() error {
		op := rados.CreateReadOp()
		defer op.Release()
		step := op.GetOmapValuesByKeys([]string{key})
		if err := op.Operate(t.pool.io, t.object, rados.OperationNoFlag); err != nil {
			return ignore(err, syscall.ENOENT)
		}
		entry, err := step.Next()
		if entry != nil {
			value = string(entry.Value)
		}
		return err
	})
	return value, err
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
			if err := op.Operate(t.pool.io, t.object, rados.OperationNoFlag); err != nil {
				return ignore(err, syscall.ENOENT)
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
	return t.call("write", func() error { return t.pool.io.SetOmap(t.object, map[string][]byte{key: []byte(value)}) })
}

// Remove removes a key whatever it held.
func (t Table) Remove(key string) error {
	return t.call("write", func() error { return ignore(t.pool.io.RmOmapKeys(t.object, []string{key}), syscall.ENOENT) })
}

// Create makes the empty object even in a full pool, where no other write would.
func (t Table) Create() error {
	return t.call("create", func() error {
		op := rados.CreateWriteOp()
		defer op.Release()
		op.Create(rados.CreateIdempotent)
		return op.Operate(t.pool.io, t.object, rados.OperationFullForce)
	})
}

// Exists reports whether the object does.
func (t Table) Exists() (exists bool, err error) {
	err = t.call("read", func() error {
		_, err := t.pool.io.Stat(t.object)
		exists = err == nil
		return ignore(err, syscall.ENOENT)
	})
	return exists, err
}

// Swap sets a key, or removes it for "", if it still holds old. Otherwise it returns fence.ErrConflict.
func (t Table) Swap(key, old, value string) error { return t.swap(key, old, value, 0) }

// Destroy removes the whole object if the key still holds old.
func (t Table) Destroy(key, old string) error { return t.swap(key, old, "", 1) }

func (t Table) swap(key, old, value string, removeObject C.int) error {
	return t.call("write", func() error {
		texts := [...]*C.char{C.CString(t.object), C.CString(key), C.CString(old), C.CString(value)}
		defer func() {
			for _, text := range texts {
				C.free(unsafe.Pointer(text))
			}
		}()
		err := result(C.swap_entry(ioctxOf(t.pool.io), texts[0], texts[1], texts[2], texts[3], removeObject))
		if errno := errnoOf(err); errno == syscall.ECANCELED || errno == syscall.ENOENT {
			return fence.ErrConflict
		}
		return err
	})
}

func ioctxOf(io *rados.IOContext) C.rados_ioctx_t { return C.rados_ioctx_t(io.Pointer()) }

// Touch makes a write that every replica of the object must commit, and changes no entry.
func (t Table) Touch() error {
	return t.call("write", func() error { return t.pool.io.SetXattr(t.object, "touched", []byte{1}) })
}
