package kube

import (
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
)

// Cache is a local copy of a resource, kept up by a watch. Its objects are shared: do not change them.
type Cache[T Object] struct {
	store     cache.Store
	reflector *cache.Reflector
}

// Cache starts a copy that lasts as long as ctx. To save memory, trim may drop parts of each object. It may be nil.
func (r Resource[T]) Cache(ctx context.Context, trim func(T)) *Cache[T] {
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
	return &Cache[T]{store: store, reflector: reflector}
}

// HasSynced reports whether the first listing has arrived.
func (c *Cache[T]) HasSynced() bool { return c.reflector.LastSyncResourceVersion() != "" }

// List returns the objects, in no order.
func (c *Cache[T]) List() []T {
	items := c.store.List()
	objects := make([]T, 0, len(items))
	for _, item := range items {
		if object, ok := item.(T); ok {
			objects = append(objects, object)
		}
	}
	return objects
}
