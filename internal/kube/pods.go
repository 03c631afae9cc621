package kube

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// DeletePod deletes a pod that has not changed since it was read, so that of two callers one gets a conflict.
// Without force, the pod has its own grace period.
func (c *Client) DeletePod(ctx context.Context, pod *corev1.Pod, force bool) error {
	unchanged := &metav1.Preconditions{UID: &pod.UID, ResourceVersion: &pod.ResourceVersion}
	options := &metav1.DeleteOptions{Preconditions: unchanged}
	if force {
		options.GracePeriodSeconds = new(int64(0))
	}
	return c.Pods.delete(ctx, pod, options)
}

// Disruption is why a pod ends through no fault of its own.
type Disruption struct {
	Reason, Message string
	// FailedAt, if set, also marks the pod as Failed, in place of a kubelet that cannot.
	// A Job counts its backoff from then.
	FailedAt time.Time
}

// Disrupt gives a pod the DisruptionTarget condition, which a Job's podFailurePolicy can match.
// It returns the changed pod.
func (c *Client) Disrupt(ctx context.Context, pod *corev1.Pod, disruption Disruption) (*corev1.Pod, error) {
	var patch struct {
		// The API server refuses to change a UID, so the patch cannot reach a successor of the same name.
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   corev1.PodStatus  `json:"status"`
	}
	patch.Metadata.UID = pod.UID
	patch.Status.Conditions = []corev1.PodCondition{{
		Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(),
		Reason: disruption.Reason, Message: disruption.Message,
	}}
	if !disruption.FailedAt.IsZero() {
		patch.Status.Phase = corev1.PodFailed
		patch.Status.Conditions = append(patch.Status.Conditions, corev1.PodCondition{
			Type: corev1.PodReady, Status: corev1.ConditionFalse,
			LastTransitionTime: metav1.NewTime(disruption.FailedAt),
		})
	}
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	pods := c.Pods.In(pod.Namespace)
	request := pods.at(pods.api.Patch(types.StrategicMergePatchType)).Name(pod.Name).SubResource("status")
	return decode[*corev1.Pod](request.Body(body).Do(ctx).Get())
}

// PodReady reports whether a pod has the condition Ready.
func PodReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// Evict deletes a pod if its disruption budget allows that, and never a successor of the same name.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	body, err := json.Marshal(struct {
		metav1.TypeMeta
		Metadata metav1.ObjectMeta    `json:"metadata"`
		Options  metav1.DeleteOptions `json:"deleteOptions"`
	}{
		metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))},
	})
	if err != nil {
		return err
	}
	pods := c.Pods.In(pod.Namespace)
	request := pods.at(pods.api.Post()).Name(pod.Name).SubResource("eviction").MaxRetries(0)
	return request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
}

// Outdated reports whether a pod's StatefulSet would now make it differently.
func (c *Client) Outdated(ctx context.Context, pod *corev1.Pod) (bool, error) {
	owner := metav1.GetControllerOf(pod)
	if owner == nil {
		return false, nil
	}
	request := c.raw.Get().AbsPath("apis/apps/v1/namespaces", pod.Namespace, "statefulsets", owner.Name)
	set, err := askJSON[struct {
		Status struct{ UpdateRevision string }
	}](ctx, request)
	latest := set.Status.UpdateRevision
	return latest != "" && latest != pod.Labels["controller-revision-hash"], err
}
