// Package keyed has a mutex for each key.
package keyed

import (
	"context"
	"sync"
)

// Mutex locks keys one by one. The zero value is ready for use.
type Mutex struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for the key until ctx ends.
func (m *Mutex) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		m.mu.Lock()
		released, held := m.held[key]
		if !held {
			break
		}
		m.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer m.mu.Unlock()
	if m.held == nil {
		m.held = map[string]chan struct{}{}
	}
	released := make(chan struct{})
	m.held[key] = released
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.held, key)
		close(released)
	}, nil
}
