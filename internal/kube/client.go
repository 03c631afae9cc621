// Package kube is Palisade's access to the Kubernetes API. It knows only the few types that Palisade uses, because
// the whole clientset would double the program, which also runs once for every fuse volume.
package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// Object is a pointer to an API object, such as *corev1.Pod.
type Object interface {
	runtime.Object
	metav1.Object
}

// Client reaches one cluster.
type Client struct {
	Namespaces  Resource[*corev1.Namespace]
	Nodes       Resource[*corev1.Node]
	Pods        Resource[*corev1.Pod]
	Claims      Resource[*corev1.PersistentVolumeClaim]
	Volumes     Resource[*corev1.PersistentVolume]
	Events      Resource[*corev1.Event]
	ConfigMaps  Resource[*corev1.ConfigMap]
	Secrets     Resource[*corev1.Secret]
	Leases      Resource[*coordinationv1.Lease]
	Attachments Resource[*storagev1.VolumeAttachment]

	// raw is for requests that give their whole path, and speak JSON.
	raw *rest.RESTClient
}

// InCluster returns a client with the service account of the pod that it runs in.
func InCluster() (*Client, error) { return InClusterWithin(0) }

// InClusterWithin is InCluster with a time limit on each request, for a program that watches nothing.
func InClusterWithin(timeout time.Duration) (*Client, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("this needs to run in a Kubernetes pod with a service account: %w", err)
	}
	config.Timeout = timeout
	return New(config)
}

// New returns a client. It does not connect yet.
func New(config *rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	connection, err := rest.HTTPClientFor(config)
	errs := []error{err, corev1.AddToScheme(scheme), coordinationv1.AddToScheme(scheme), storagev1.AddToScheme(scheme)}
	group := func(path string, version schema.GroupVersion) *rest.RESTClient {
		config := rest.CopyConfig(config)
		config.APIPath, config.GroupVersion = path, &version
		config.ContentType = runtime.ContentTypeProtobuf
		config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
		// Failing over a full node takes several calls for each of a hundred pods.
		config.QPS, config.Burst = 100, 500
		client, err := rest.RESTClientForConfigAndClient(config, connection)
		errs = append(errs, err)
		return client
	}
	core := group("/api", corev1.SchemeGroupVersion)
	coordination := group("/apis", coordinationv1.SchemeGroupVersion)
	storage := group("/apis", storagev1.SchemeGroupVersion)
	client := &Client{
		Namespaces:  Resource[*corev1.Namespace]{api: core, plural: "namespaces"},
		Nodes:       Resource[*corev1.Node]{api: core, plural: "nodes"},
		Pods:        Resource[*corev1.Pod]{api: core, plural: "pods"},
		Claims:      Resource[*corev1.PersistentVolumeClaim]{api: core, plural: "persistentvolumeclaims"},
		Volumes:     Resource[*corev1.PersistentVolume]{api: core, plural: "persistentvolumes"},
		Events:      Resource[*corev1.Event]{api: core, plural: "events"},
		ConfigMaps:  Resource[*corev1.ConfigMap]{api: core, plural: "configmaps"},
		Secrets:     Resource[*corev1.Secret]{api: core, plural: "secrets"},
		Leases:      Resource[*coordinationv1.Lease]{api: coordination, plural: "leases"},
		Attachments: Resource[*storagev1.VolumeAttachment]{api: storage, plural: "volumeattachments"},
		raw:         core,
	}
	return client, errors.Join(errs...)
}

// Resource is the objects of one kind, in all namespaces or in one.
type Resource[T Object] struct {
	api       *rest.RESTClient
	plural    string
	namespace string
	selector  string
}

// In narrows the resource to a namespace.
func (r Resource[T]) In(namespace string) Resource[T] {
	r.namespace = namespace
	return r
}

// Labelled narrows what List returns to the objects that match a label selector.
func (r Resource[T]) Labelled(selector string) Resource[T] {
	r.selector = selector
	return r
}

func (r Resource[T]) at(request *rest.Request) *rest.Request {
	return request.NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.plural)
}

// Get reads an object from the API server.
func (r Resource[T]) Get(ctx context.Context, name string) (T, error) {
	return decode[T](r.at(r.api.Get()).Name(name).Do(ctx).Get())
}

// List reads all the objects from the API server.
func (r Resource[T]) List(ctx context.Context) ([]T, error) {
	request := r.at(r.api.Get())
	if r.selector != "" {
		request = request.Param("labelSelector", r.selector)
	}
	list, err := request.Do(ctx).Get()
	if err != nil {
		return nil, err
	}
	var objects []T
	err = meta.EachListItem(list, func(item runtime.Object) error {
		object, err := decode[T](item, nil)
		objects = append(objects, object)
		return err
	})
	return objects, err
}

// Create stores a new object.
func (r Resource[T]) Create(ctx context.Context, object T) error {
	return r.at(r.api.Post()).Body(object).Do(ctx).Error()
}

// ForceDelete deletes the object with that UID at once, and never a successor of the same name.
func (r Resource[T]) ForceDelete(ctx context.Context, object T) error {
	options := metav1.NewDeleteOptions(0)
	options.Preconditions = metav1.NewUIDPreconditions(string(object.GetUID()))
	return r.delete(ctx, object, options)
}

func (r Resource[T]) delete(ctx context.Context, object T, options *metav1.DeleteOptions) error {
	return r.In(object.GetNamespace()).at(r.api.Delete()).Name(object.GetName()).Body(options).Do(ctx).Error()
}

// patch applies a JSON merge patch.
func (r Resource[T]) patch(ctx context.Context, name string, changes any, subresource ...string) error {
	body, err := json.Marshal(changes)
	if err != nil {
		return err
	}
	return r.at(r.api.Patch(types.MergePatchType)).Name(name).SubResource(subresource...).Body(body).Do(ctx).Error()
}

func decode[T Object](received runtime.Object, err error) (T, error) {
	object, ok := received.(T)
	if err == nil && !ok {
		err = fmt.Errorf("the API server sent a %T in place of a %T", received, object)
	}
	return object, err
}
