package kube

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// ClusterID returns the UID of kube-system, the usual stand-in for an id of the cluster.
func (c *Client) ClusterID(ctx context.Context) (string, error) {
	namespace, err := c.Namespaces.Get(ctx, metav1.NamespaceSystem)
	if err != nil {
		return "", fmt.Errorf("read the UID of namespace %s: %w", metav1.NamespaceSystem, err)
	}
	return string(namespace.UID), nil
}

// HasTaint reports whether the node has a taint with that key.
func HasTaint(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == key })
}

// A nodePatch fails with a conflict if the node is no longer at that version. It replaces whole lists.
type nodePatch struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Spec   map[string][]corev1.Taint            `json:"spec,omitempty"`
	Status map[string][]corev1.UniqueVolumeName `json:"status,omitempty"`
}

// AddTaint adds a NoSchedule taint, unless the node has changed since it was read.
func (c *Client) AddTaint(ctx context.Context, node *corev1.Node, key string) error {
	taint := corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule}
	return c.setTaints(ctx, node, append(taintsWithout(node, key), taint))
}

// RemoveTaint removes a taint, unless the node has changed since it was read.
func (c *Client) RemoveTaint(ctx context.Context, node *corev1.Node, key string) error {
	return c.setTaints(ctx, node, taintsWithout(node, key))
}

func taintsWithout(node *corev1.Node, key string) []corev1.Taint {
	return slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(taint corev1.Taint) bool { return taint.Key == key })
}

func (c *Client) setTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint) error {
	patch := nodePatch{Spec: map[string][]corev1.Taint{"taints": taints}}
	patch.Metadata.ResourceVersion = node.ResourceVersion
	return c.Nodes.patch(ctx, node.Name, patch)
}

// ForgetVolumesInUse takes volumes out of a node's status.volumesInUse, as its kubelet would after unmounting them.
// Kubernetes then detaches them at once, rather than after six minutes.
func (c *Client) ForgetVolumesInUse(ctx context.Context, nodeName string, volumes []corev1.UniqueVolumeName) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := c.Nodes.Get(ctx, nodeName)
		if err != nil {
			return err
		}
		inUse := node.Status.VolumesInUse
		forget := func(name corev1.UniqueVolumeName) bool { return slices.Contains(volumes, name) }
		remaining := slices.DeleteFunc(slices.Clone(inUse), forget)
		if len(remaining) == len(inUse) {
			return nil
		}
		patch := nodePatch{Status: map[string][]corev1.UniqueVolumeName{"volumesInUse": remaining}}
		patch.Metadata.ResourceVersion = node.ResourceVersion
		return c.Nodes.patch(ctx, nodeName, patch, "status")
	})
}
