package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// volumePatch holds a UID, so that it cannot reach a successor of the same name.
type volumePatch struct {
	Metadata struct {
		UID        types.UID `json:"uid"`
		Finalizers []string  `json:"finalizers,omitzero"`
	} `json:"metadata"`
	Spec struct {
		Policy corev1.PersistentVolumeReclaimPolicy `json:"persistentVolumeReclaimPolicy,omitempty"`
	} `json:"spec"`
}

// SetReclaimPolicy changes the reclaim policy of the PV with that UID.
func (c *Client) SetReclaimPolicy(
	ctx context.Context, pv *corev1.PersistentVolume, policy corev1.PersistentVolumeReclaimPolicy,
) error {
	var change volumePatch
	change.Metadata.UID, change.Spec.Policy = pv.UID, policy
	return c.Volumes.patch(ctx, pv.Name, change)
}

// DropFinalizers lets the PV with that UID go once it has been deleted, even while it is bound.
func (c *Client) DropFinalizers(ctx context.Context, pv *corev1.PersistentVolume) error {
	var change volumePatch
	change.Metadata.UID, change.Metadata.Finalizers = pv.UID, []string{}
	return c.Volumes.patch(ctx, pv.Name, change)
}
