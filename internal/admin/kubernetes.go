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

// Pod is a pod that mounts a volume's PVC.
type Pod struct {
	// Name is namespace/name.
	Name  string `json:"name"`
	Node  string `json:"node,omitempty"`
	Phase string `json:"phase"`
}

// useKubernetesNames replaces the PV and PVC names in the records with today's, as a PV can pass to another PVC.
func (a *Admin) useKubernetesNames(ctx context.Context, entries []entry) {
	if a.Kube == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	pvs, err := a.Kube.Volumes.List(ctx)
	if err != nil {
		a.Warn("going on without Kubernetes, so with no pods, and claims as they were at creation: " + err.Error())
		a.Kube = nil
		return
	}
	nameAfterPVs(entries, pvs)
}

func nameAfterPVs(entries []entry, pvs []*corev1.PersistentVolume) {
	byHandle := map[string]*corev1.PersistentVolume{}
	for _, pv := range pvs {
		csi := pv.Spec.CSI
		// Of several PVs with one handle, a bound one wins.
		if csi != nil && (byHandle[csi.VolumeHandle] == nil || pv.Status.Phase == corev1.VolumeBound) {
			byHandle[csi.VolumeHandle] = pv
		}
	}
	for i := range entries {
		e := &entries[i]
		pv := byHandle[e.ID]
		if pv == nil {
			continue
		}
		e.PV, e.Claim, e.hasPV = pv.Name, "", true
		if secret := pv.Spec.CSI.NodeStageSecretRef; secret != nil {
			e.stageSecret = *secret
		}
		if pvc := pv.Spec.ClaimRef; pvc != nil && pv.Status.Phase != corev1.VolumeReleased {
			e.Claim = pvc.Namespace + "/" + pvc.Name
		}
	}
}

// podsOf returns the pods that mount a PVC, given as namespace/name, and have not ended.
func (a *Admin) podsOf(ctx context.Context, pvc string) []Pod {
	found := []Pod{}
	namespace, name, _ := strings.Cut(pvc, "/")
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
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		if !ended && slices.Contains(claimsOf(pod), pvc) {
			using = append(using, pod)
		}
	}
	return using
}

func claimsOf(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, ephemeral.VolumeClaimName(pod, &v))
		}
	}
	return names
}
