package failover

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Volume is one of the driver's volumes.
type Volume struct {
	Handle string
	// PV is nil for a volume that only a node's status still names. Claim is nil where no pod uses the volume.
	PV    *corev1.PersistentVolume
	Claim *corev1.PersistentVolumeClaim
}

func (v Volume) String() string {
	if v.PV == nil {
		return v.Handle
	}
	return v.PV.Name
}

// inUsePrefix starts the names of a driver's volumes in a node's status.volumesInUse. The handle follows.
func inUsePrefix(driver string) string { return "kubernetes.io/csi/" + driver + "^" }

// index is an Observation with its objects joined.
type index struct {
	Observation
	claims   map[types.NamespacedName]*corev1.PersistentVolumeClaim
	volumes  map[string]*corev1.PersistentVolume
	byHandle map[string]*corev1.PersistentVolume
	// podsOn holds the pods that have not ended, by node. Those under "" are not scheduled.
	podsOn map[string][]*corev1.Pod
	// attachedTo holds the nodes that each PV of the driver is attached to, and attachedOn is its inverse.
	attachedTo, attachedOn map[string][]string
}

func newIndex(o Observation) *index {
	x := &index{
		Observation: o,
		claims:      map[types.NamespacedName]*corev1.PersistentVolumeClaim{},
		volumes:     map[string]*corev1.PersistentVolume{},
		byHandle:    map[string]*corev1.PersistentVolume{},
		podsOn:      map[string][]*corev1.Pod{},
		attachedTo:  map[string][]string{},
		attachedOn:  map[string][]string{},
	}
	for _, claim := range o.Claims {
		x.claims[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = claim
	}
	for _, pv := range o.Volumes {
		x.volumes[pv.Name] = pv
		if x.ours(pv) {
			x.byHandle[pv.Spec.CSI.VolumeHandle] = pv
		}
	}
	for _, pod := range o.Pods {
		if pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
			x.podsOn[pod.Spec.NodeName] = append(x.podsOn[pod.Spec.NodeName], pod)
		}
	}
	for _, attachment := range o.Attachments {
		if pv := attachment.Spec.Source.PersistentVolumeName; pv != nil && attachment.Spec.Attacher == o.Driver && attachment.Status.Attached {
			x.attachedTo[*pv] = append(x.attachedTo[*pv], attachment.Spec.NodeName)
			x.attachedOn[attachment.Spec.NodeName] = append(x.attachedOn[attachment.Spec.NodeName], *pv)
		}
	}
	return x
}

func (x *index) ours(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == x.Driver
}

// claimName returns the name of the claim behind a pod's volume, or "".
func claimName(pod *corev1.Pod, source corev1.Volume) string {
	switch {
	case source.PersistentVolumeClaim != nil:
		return source.PersistentVolumeClaim.ClaimName
	case source.Ephemeral != nil:
		return pod.Name + "-" + source.Name
	}
	return ""
}

// bound returns the claim behind a pod's volume and its PV. Both are nil unless both are known.
func (x *index) bound(pod *corev1.Pod, source corev1.Volume) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim := x.claims[types.NamespacedName{Namespace: pod.Namespace, Name: claimName(pod, source)}]
	if claim == nil || x.volumes[claim.Spec.VolumeName] == nil {
		return nil, nil
	}
	return claim, x.volumes[claim.Spec.VolumeName]
}

// volumesOf returns the driver's volumes that a pod uses.
func (x *index) volumesOf(pod *corev1.Pod) []Volume {
	var volumes []Volume
	for _, source := range pod.Spec.Volumes {
		if claim, pv := x.bound(pod, source); pv != nil && x.ours(pv) {
			volumes = append(volumes, Volume{Handle: pv.Spec.CSI.VolumeHandle, PV: pv, Claim: claim})
		}
	}
	return volumes
}

// usersOf returns the pods on a node that use a volume.
func (x *index) usersOf(handle, node string) []*corev1.Pod {
	var users []*corev1.Pod
	for _, pod := range x.podsOn[node] {
		if slices.ContainsFunc(x.volumesOf(pod), func(v Volume) bool { return v.Handle == handle }) {
			users = append(users, pod)
		}
	}
	return sortedPods(users)
}

// groupsOn returns a node's pods and volumes, in the smallest groups that share no volume. A fence takes a volume
// from every pod on the node, so a group moves whole or not at all. A volume that the node's status lists with
// no pod left to use it is a group of its own.
func (x *index) groupsOn(node Node) []Group {
	var groups []Group
	for _, pod := range sortedPods(x.podsOn[node.Name]) {
		merged := Group{Pods: []*corev1.Pod{pod}, Volumes: x.volumesOf(pod)}
		if len(merged.Volumes) == 0 {
			continue
		}
		groups = slices.DeleteFunc(groups, func(other Group) bool {
			shares := slices.ContainsFunc(other.Volumes, func(v Volume) bool { return merged.has(v.Handle) })
			if shares {
				merged = Group{Pods: slices.Concat(other.Pods, merged.Pods), Volumes: slices.Concat(other.Volumes, merged.Volumes)}
			}
			return shares
		})
		slices.SortFunc(merged.Volumes, func(a, b Volume) int { return cmp.Compare(a.Handle, b.Handle) })
		merged.Volumes = slices.CompactFunc(merged.Volumes, func(a, b Volume) bool { return a.Handle == b.Handle })
		groups = append(groups, merged)
	}
	for _, name := range node.Status.VolumesInUse {
		handle, ours := strings.CutPrefix(string(name), inUsePrefix(x.Driver))
		if ours && !slices.ContainsFunc(groups, func(g Group) bool { return g.has(handle) }) {
			groups = append(groups, Group{Volumes: []Volume{{Handle: handle, PV: x.byHandle[handle]}}})
		}
	}
	return groups
}

func sortedPods(pods []*corev1.Pod) []*corev1.Pod {
	return slices.SortedFunc(slices.Values(pods), func(a, b *corev1.Pod) int { return cmp.Compare(podName(a), podName(b)) })
}

func podName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }

func singleNode(pv *corev1.PersistentVolume) bool {
	return !slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteMany) && !slices.Contains(pv.Spec.AccessModes, corev1.ReadOnlyMany)
}
