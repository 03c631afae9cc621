package failover

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Volume is one of the driver's volumes.
type Volume struct {
	Handle string
	// PV is nil for a volume that only a node's status still names. PVC is nil where no pod uses the volume.
	PV  *corev1.PersistentVolume
	PVC *corev1.PersistentVolumeClaim
}

func (v Volume) String() string {
	switch {
	case v.PV == nil:
		return v.Handle
	case v.PV.Spec.ClaimRef == nil:
		return v.PV.Name
	}
	return fmt.Sprintf("%s (claim %s/%s)", v.PV.Name, v.PV.Spec.ClaimRef.Namespace, v.PV.Spec.ClaimRef.Name)
}

// pool names the volume's cluster and pool. One pool can be slow or down while the others work.
func (v Volume) pool() string {
	if v.PV == nil {
		return ""
	}
	return v.PV.Spec.CSI.VolumeAttributes["clusterID"] + "/" + poolOf(v.PV)
}

// poolOf returns the pool of an image, or the filesystem of a subvolume.
func poolOf(pv *corev1.PersistentVolume) string {
	attributes := pv.Spec.CSI.VolumeAttributes
	return cmp.Or(attributes["fsName"], attributes["pool"])
}

func (v Volume) onCephFS() bool { return v.PV != nil && v.PV.Spec.CSI.VolumeAttributes["fsName"] != "" }

// A placement is a volume on a node.
type placement struct{ node, handle string }

// inUsePrefix starts the names of a driver's volumes in a node's status.volumesInUse. The handle follows.
func inUsePrefix(driver string) string { return "kubernetes.io/csi/" + driver + "^" }

// index is an Observation with its objects joined.
type index struct {
	Observation
	pvcs     map[types.NamespacedName]*corev1.PersistentVolumeClaim
	volumes  map[string]*corev1.PersistentVolume
	byHandle map[string]*corev1.PersistentVolume
	// podsOn holds the pods that have not ended, by node. Those under "" are not scheduled.
	podsOn map[string][]*corev1.Pod
	// attachedTo holds the nodes that each PV of the driver is attached to, and attachedOn is its inverse.
	attachedTo, attachedOn map[string][]string
	// attachments also holds those that are not complete.
	attachments map[placement]*storagev1.VolumeAttachment
	namespaces  map[string]*corev1.Namespace
}

func newIndex(o Observation) *index {
	x := &index{
		Observation: o,
		pvcs:        map[types.NamespacedName]*corev1.PersistentVolumeClaim{},
		volumes:     map[string]*corev1.PersistentVolume{},
		byHandle:    map[string]*corev1.PersistentVolume{},
		podsOn:      map[string][]*corev1.Pod{},
		attachedTo:  map[string][]string{},
		attachedOn:  map[string][]string{},
		attachments: map[placement]*storagev1.VolumeAttachment{},
		namespaces:  map[string]*corev1.Namespace{},
	}
	for _, namespace := range o.Namespaces {
		x.namespaces[namespace.Name] = namespace
	}
	for _, pvc := range o.PVCs {
		x.pvcs[types.NamespacedName{Namespace: pvc.Namespace, Name: pvc.Name}] = pvc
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
		name, node := attachment.Spec.Source.PersistentVolumeName, attachment.Spec.NodeName
		if name == nil || attachment.Spec.Attacher != o.Driver {
			continue
		}
		if pv := x.volumes[*name]; pv != nil && x.ours(pv) {
			x.attachments[placement{node, pv.Spec.CSI.VolumeHandle}] = attachment
		}
		if attachment.Status.Attached {
			x.attachedTo[*name] = append(x.attachedTo[*name], node)
			x.attachedOn[node] = append(x.attachedOn[node], *name)
		}
	}
	return x
}

func (x *index) attachment(node string, v Volume) *storagev1.VolumeAttachment {
	return x.attachments[placement{node, v.Handle}]
}

func (x *index) ours(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == x.Driver
}

// pvcName returns the name of the PVC behind a pod's volume, or "".
func pvcName(pod *corev1.Pod, source corev1.Volume) string {
	switch {
	case source.PersistentVolumeClaim != nil:
		return source.PersistentVolumeClaim.ClaimName
	case source.Ephemeral != nil:
		return pod.Name + "-" + source.Name
	}
	return ""
}

// bound returns the PVC behind a pod's volume and its PV. Both are nil unless both are known.
func (x *index) bound(pod *corev1.Pod, source corev1.Volume) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	pvc := x.pvcs[types.NamespacedName{Namespace: pod.Namespace, Name: pvcName(pod, source)}]
	if pvc == nil || x.volumes[pvc.Spec.VolumeName] == nil {
		return nil, nil
	}
	return pvc, x.volumes[pvc.Spec.VolumeName]
}

// volumesOf returns the driver's volumes that a pod uses.
func (x *index) volumesOf(pod *corev1.Pod) []Volume {
	var volumes []Volume
	for _, source := range pod.Spec.Volumes {
		if pvc, pv := x.bound(pod, source); pv != nil && x.ours(pv) {
			volumes = append(volumes, Volume{Handle: pv.Spec.CSI.VolumeHandle, PV: pv, PVC: pvc})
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

func sortedPods(pods []*corev1.Pod) []*corev1.Pod {
	return slices.SortedFunc(slices.Values(pods), func(a, b *corev1.Pod) int {
		return cmp.Compare(podName(a), podName(b))
	})
}

func podName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }

func allows(pv *corev1.PersistentVolume, mode corev1.PersistentVolumeAccessMode) bool {
	return slices.Contains(pv.Spec.AccessModes, mode)
}

func singleNode(pv *corev1.PersistentVolume) bool {
	return !allows(pv, corev1.ReadWriteMany) && !allows(pv, corev1.ReadOnlyMany)
}
