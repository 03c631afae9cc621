// Package state keeps Palisade's state in Ceph: a record beside each image,
// and a few tables in the state pool. docs/architecture.md lists them.
package state

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Table is a table in the state pool whose values are JSON.
type Table[T any] struct{ object string }

// NewTable returns the table in that object, for a package that has values of its own.
func NewTable[T any](object string) Table[T] { return Table[T]{object} }

// Row is one entry of a table. It remembers what was stored, for a compare-and-swap.
type Row[T any] struct {
	Key   string
	Value T
	// Err is set by List, in place of Value, for an entry that cannot be read.
	Err    error
	stored string
}

// Exists reports whether the table had the key.
func (r Row[T]) Exists() bool { return r.stored != "" }

// OwnPool opens the pool that holds the tables.
func OwnPool(s *ceph.Session) (*ceph.Pool, error) {
	link, err := s.HomeLink()
	if err != nil {
		return nil, asMisconfigured(err)
	}
	pool, err := link.PoolNamed("--state-pool", s.Client().StatePool, link.Cluster().Namespace)
	return pool, asMisconfigured(err)
}

// asMisconfigured keeps the driver's own bad settings from reading as a bad request.
func asMisconfigured(err error) error {
	if volume.KindOf(err) == volume.ErrInvalid {
		return volume.ErrRefused.Errorf("%w", err)
	}
	return err
}

// HasTables reports whether a driver keeps its state in that pool.
func HasTables(pool *ceph.Pool) (bool, error) { return omap.Of(pool, Nodes.object).Exists() }

// CreateTables makes the tables' objects now, as a full pool would take no new ones.
func CreateTables(s *ceph.Session) error {
	pool, err := OwnPool(s)
	for _, object := range tableObjects {
		if err == nil {
			err = pool.CreateObject(object)
		}
	}
	return err
}

func (t Table[T]) with(s *ceph.Session, use func(omap.Table) error) error {
	pool, err := OwnPool(s)
	if err != nil {
		return err
	}
	return use(omap.Of(pool, t.object))
}

func (t Table[T]) decode(key, stored string) Row[T] {
	row := Row[T]{Key: key, stored: stored}
	if stored != "" {
		if err := json.Unmarshal([]byte(stored), &row.Value); err != nil {
			row.Err = volume.ErrRefused.Errorf("entry %q of %s is unreadable: %w", key, t.object, err)
		}
	}
	return row
}

// Get returns the row of a key, which need not exist.
func (t Table[T]) Get(s *ceph.Session, key string) (row Row[T], err error) {
	err = t.with(s, func(table omap.Table) error {
		stored, err := table.Get(key)
		row = t.decode(key, stored)
		return errors.Join(err, row.Err)
	})
	return row, err
}

// GetAll returns, from one read, the rows of those of the keys that the table has.
func (t Table[T]) GetAll(s *ceph.Session, keys []string) (rows []Row[T], err error) {
	err = t.with(s, func(table omap.Table) error {
		values, err := table.GetAll(keys...)
		for key, stored := range values {
			rows = append(rows, t.decode(key, stored))
		}
		return err
	})
	return rows, err
}

// List returns, in order, up to limit rows that have the prefix and follow the key after. A limit of 0 means all.
func (t Table[T]) List(s *ceph.Session, prefix, after string, limit int) (rows []Row[T], err error) {
	err = t.with(s, func(table omap.Table) error {
		entries, err := table.List(prefix, after, limit)
		for _, entry := range entries {
			rows = append(rows, t.decode(entry.Key, entry.Value))
		}
		return err
	})
	return rows, err
}

// ListIn is List for the table in another state pool.
func (t Table[T]) ListIn(pool *ceph.Pool, limit int) (rows []Row[T], _ error) {
	entries, err := omap.Of(pool, t.object).List("", "", limit)
	for _, entry := range entries {
		rows = append(rows, t.decode(entry.Key, entry.Value))
	}
	return rows, err
}

// Put sets a key whatever it held.
func (t Table[T]) Put(s *ceph.Session, key string, value T) error {
	return t.write(s, value, func(table omap.Table, encoded string) error { return table.Put(key, encoded) })
}

// Replace sets a row that has not changed since it was read, or returns volume.ErrConflict.
func (t Table[T]) Replace(s *ceph.Session, old Row[T], value T) (Row[T], error) {
	row := Row[T]{Key: old.Key, Value: value}
	err := t.write(s, value, func(table omap.Table, encoded string) error {
		row.stored = encoded
		return table.Swap(old.Key, old.stored, encoded)
	})
	return row, err
}

func (t Table[T]) write(s *ceph.Session, value T, write func(omap.Table, string) error) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("an entry of %s: %w", t.object, err)
	}
	return t.with(s, func(table omap.Table) error { return write(table, string(encoded)) })
}

// Remove removes a key whatever it held.
func (t Table[T]) Remove(s *ceph.Session, key string) error {
	return t.with(s, func(table omap.Table) error { return table.Remove(key) })
}

// Drop removes a row unless it has changed since it was read.
func (t Table[T]) Drop(s *ceph.Session, old Row[T]) error {
	return volume.IgnoreConflict(t.with(s, func(table omap.Table) error { return table.Swap(old.Key, old.stored, "") }))
}

// Touch writes to the table's object and changes no entry.
func (t Table[T]) Touch(s *ceph.Session) error { return t.with(s, omap.Table.Touch) }

// Version returns a number that each write to the table raises.
func (t Table[T]) Version(s *ceph.Session) (version uint64, err error) {
	err = t.with(s, func(table omap.Table) (err error) {
		version, err = table.Version()
		return err
	})
	return version, err
}
