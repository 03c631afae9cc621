package kube

import (
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
)

// Mirror is a local copy of a resource, kept up by a watch. Its objects are shared: do not change them.
type Mirror[T Object] struct {
	store     cache.Store
	reflector *cache.Reflector
}

// Mirror starts a copy that lasts as long as ctx. Trim, which may be nil, drops what need not be kept of each object.
func (r Resource[T]) Mirror(ctx context.Context, trim func(T)) *Mirror[T] {
	store := cache.NewStore(cache.MetaNamespaceKeyFunc, cache.WithTransformer(func(received any) (any, error) {
		if object, ok := received.(T); ok {
			object.SetManagedFields(nil)
			if trim != nil {
				trim(object)
			}
		}
		return received, nil
	}))
	source := cache.NewListWatchFromClient(r.api, r.plural, r.namespace, fields.Everything())
	reflector := cache.NewReflectorWithOptions(source, nil, store, cache.ReflectorOptions{
		Name:            r.plural,
		TypeDescription: r.plural,
		// The default backs off for up to a minute, during which no failure would be seen.
		Backoff: &wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 0.5, Cap: 4 * time.Second, Steps: math.MaxInt},
	})
	go reflector.RunWithContext(ctx)
	return &Mirror[T]{store: store, reflector: reflector}
}

// Filled reports whether the first listing has arrived.
func (m *Mirror[T]) Filled() bool { return m.reflector.LastSyncResourceVersion() != "" }

// All returns the objects, in no order.
func (m *Mirror[T]) All() []T {
	items := m.store.List()
	objects := make([]T, 0, len(items))
	for _, item := range items {
		if object, ok := item.(T); ok {
			objects = append(objects, object)
		}
	}
	return objects
}

// Get returns one object, or nil.
func (m *Mirror[T]) Get(namespace, name string) T {
	item, _, _ := m.store.GetByKey(cache.NewObjectName(namespace, name).String()) // A store never fails.
	object, _ := item.(T)
	return object
}
