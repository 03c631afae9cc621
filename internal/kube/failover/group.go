package failover

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/kube"
)

// Group is pods of one node and all the driver's volumes that they use.
type Group struct {
	Pods    []*corev1.Pod
	Volumes []Volume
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
				merged.Pods = slices.Concat(other.Pods, merged.Pods)
				merged.Volumes = slices.Concat(other.Volumes, merged.Volumes)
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

func (g Group) has(handle string) bool {
	return slices.ContainsFunc(g.Volumes, func(v Volume) bool { return v.Handle == handle })
}

// forceDeleted reports whether only finalizers keep the pod's object.
func forceDeleted(pod *corev1.Pod) bool {
	return pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0
}

// remaining returns the pods that have not been force-deleted.
func (g Group) remaining() []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(g.Pods), forceDeleted)
}

func (g Group) abandoned() bool { return len(g.remaining()) == 0 }

// about returns what an Event on the group is about: its pods, their PVCs and the node.
func (g Group) about(node *corev1.Node) []corev1.ObjectReference {
	about := slices.Concat(kube.Refer(g.Pods...), kube.Refer(node))
	for _, v := range g.Volumes {
		if v.PVC != nil {
			about = append(about, kube.Refer(v.PVC)...)
		}
	}
	return about
}

func (g Group) volumeNames() string {
	names := make([]string, len(g.Volumes))
	for i, v := range g.Volumes {
		names[i] = v.String()
	}
	return strings.Join(names, ", ")
}
