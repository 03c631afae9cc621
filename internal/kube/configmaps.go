package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// SetEntry writes one entry of a ConfigMap, and leaves those that others write. It makes the ConfigMap if there is none.
func (c *Client) SetEntry(ctx context.Context, configMap metav1.ObjectMeta, key, value string) error {
	err := c.patchEntry(ctx, configMap, key, &value)
	if apierrors.IsNotFound(err) {
		object := &corev1.ConfigMap{ObjectMeta: configMap, Data: map[string]string{key: value}}
		err = c.ConfigMaps.In(configMap.Namespace).Create(ctx, object)
	}
	if apierrors.IsAlreadyExists(err) {
		err = c.patchEntry(ctx, configMap, key, &value)
	}
	return err
}

// RemoveEntry takes one entry out of a ConfigMap.
func (c *Client) RemoveEntry(ctx context.Context, configMap metav1.ObjectMeta, key string) error {
	return c.patchEntry(ctx, configMap, key, nil)
}

func (c *Client) patchEntry(ctx context.Context, configMap metav1.ObjectMeta, key string, value *string) error {
	changes := map[string]map[string]*string{"data": {key: value}}
	return c.ConfigMaps.In(configMap.Namespace).patch(ctx, configMap.Name, changes)
}
