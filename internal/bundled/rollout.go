package bundled

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/palisade-csi/palisade/internal/kube"
)

// ready is the pod's readiness, by which the disruption budget lets one storage node go. While Ceph can spare none,
// no pod is ready. But a node whose OSDs are all down and whose pod is unready has used up the budget already.
func (a *Agent) ready(ctx context.Context, c cluster, own NodeSpec) bool {
	if !c.serves(own) || !c.usable() {
		return false
	}
	return !c.spec.redundant() || c.canSpareANode() || slices.ContainsFunc(c.spec.Nodes, func(other NodeSpec) bool {
		if c.serves(other) || c.hasOSDUp(other.Name) {
			return false
		}
		pod, err := a.Kube.Pods.In(a.Namespace).Get(ctx, other.Pod)
		return apierrors.IsNotFound(err) || err == nil && (!kube.PodReady(pod) || pod.DeletionTimestamp != nil)
	})
}

// rollOut replaces one pod that an upgrade has outdated. It asks for an eviction, so it shares the budget with drains.
func (a *Agent) rollOut(ctx context.Context, p *plan) error {
	if p.spec.Directory != a.Directory {
		p.note(fmt.Sprintf("no pod is replaced, as lab.directory is %s, and the data is in %s: change it back",
			p.spec.Directory, a.Directory))
		return nil
	}
	var next *corev1.Pod
	for _, node := range p.spec.Nodes {
		pod, err := a.Kube.Pods.In(a.Namespace).Get(ctx, node.Pod)
		if apierrors.IsNotFound(err) || err == nil && pod.DeletionTimestamp != nil {
			continue
		}
		outdated := false
		if err == nil {
			outdated, err = a.Kube.Outdated(ctx, pod)
		}
		switch {
		case err != nil:
			return err
		case !outdated:
		case !p.spec.redundant():
			p.note(fmt.Sprintf("pod %s is out of date. Delete it when the volumes can stall for a moment", pod.Name))
		case pod.Status.Phase == corev1.PodPending: // it runs nothing, and may be waiting for an image that is wrong
			return a.evict(ctx, p, pod)
		case !p.canSpareANode() && (kube.PodReady(pod) || p.hasOSDUp(node.Name) || p.inQuorum(node.Name)):
			p.note("the upgrade goes on once Ceph can spare a node")
		case next == nil || !kube.PodReady(pod) || next.Spec.NodeName == a.Node && kube.PodReady(next):
			next = pod
		}
	}
	if next == nil {
		return nil
	}
	return a.evict(ctx, p, next)
}

func (a *Agent) evict(ctx context.Context, p *plan, pod *corev1.Pod) error {
	err := a.Kube.Evict(ctx, pod)
	if err == nil {
		slog.Info("replacing a pod that is out of date", "pod", pod.Name)
	}
	if apierrors.IsTooManyRequests(err) { // the budget's refusal
		p.note("the upgrade goes on once every storage pod is ready")
		return nil
	}
	return err
}
