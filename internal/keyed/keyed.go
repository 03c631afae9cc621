// Package keyed has a mutex for each key.
package keyed

import (
	"context"
	"sync"
)

// Mutex locks each key independently of the others. The zero value is ready for use.
type Mutex struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for the key until ctx ends.
func (m *Mutex) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		unlock, released := m.try(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// TryLock takes the key only if it is free.
func (m *Mutex) TryLock(key string) (unlock func(), ok bool) {
	unlock, _ = m.try(key)
	return unlock, unlock != nil
}

// try takes the key. If it is held, try returns a channel that is closed when it is released.
func (m *Mutex) try(key string) (unlock func(), released chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if released, held := m.held[key]; held {
		return nil, released
	}
	if m.held == nil {
		m.held = map[string]chan struct{}{}
	}
	mine := make(chan struct{})
	m.held[key] = mine
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.held, key)
		close(mine)
	}, nil
}
