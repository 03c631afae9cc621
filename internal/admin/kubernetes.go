package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/ephemeral"
)

// The commands are needed most when the cluster is in trouble, so they do not wait long for it.
const kubernetesTimeout = 2 * time.Second

// Pod is a pod that mounts a volume's claim.
type Pod struct {
	// Name is namespace/name.
	Name  string `json:"name"`
	Node  string `json:"node,omitempty"`
	Phase string `json:"phase"`
}

// nameAsKubernetes replaces the names that volumes were created with: a PV can pass to another claim.
func (a *Admin) nameAsKubernetes(ctx context.Context, entries []entry) {
	if a.Kube == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	pvs, err := a.Kube.Volumes.List(ctx)
	if err != nil {
		a.Warn(fmt.Sprintf("going on without Kubernetes, so with no pods, and claims as they were at creation: %v", err))
		a.Kube = nil
		return
	}
	byHandle := map[string]*corev1.PersistentVolume{}
	for _, pv := range pvs {
		if csi := pv.Spec.CSI; csi != nil && (byHandle[csi.VolumeHandle] == nil || pv.Status.Phase == corev1.VolumeBound) {
			byHandle[csi.VolumeHandle] = pv
		}
	}
	for i := range entries {
		if pv := byHandle[entries[i].ID]; pv != nil {
			entries[i].PV, entries[i].Claim, entries[i].hasPV = pv.Name, "", true
			if claim := pv.Spec.ClaimRef; claim != nil && pv.Status.Phase != corev1.VolumeReleased {
				entries[i].Claim = claim.Namespace + "/" + claim.Name
			}
		}
	}
}

// podsOf returns the pods that mount a claim and have not ended.
func (a *Admin) podsOf(ctx context.Context, claim string) []Pod {
	found := []Pod{}
	namespace, name, _ := strings.Cut(claim, "/")
	if a.Kube == nil || name == "" {
		return found
	}
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	pods, err := a.Kube.Pods.In(namespace).List(ctx)
	if err != nil {
		a.Warn(fmt.Sprintf("not showing pods: %v", err))
	}
	for _, pod := range podsUsing(pods, name) {
		phase := pod.Status.Phase
		if pod.DeletionTimestamp != nil {
			phase = "Terminating"
		}
		found = append(found, Pod{Name: namespace + "/" + pod.Name, Node: pod.Spec.NodeName, Phase: string(phase)})
	}
	return found
}

// podsUsing returns those of a namespace's pods that mount the PVC and have not ended.
func podsUsing(pods []*corev1.Pod, pvc string) (using []*corev1.Pod) {
	for _, pod := range pods {
		isPVC := func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == pvc ||
				v.Ephemeral != nil && ephemeral.VolumeClaimName(pod, &v) == pvc
		}
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		if !ended && slices.ContainsFunc(pod.Spec.Volumes, isPVC) {
			using = append(using, pod)
		}
	}
	return using
}
