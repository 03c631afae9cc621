package failover

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// OptOut is the annotation that, set to "false" on a pod, a PVC, a namespace or a node, keeps failover away from it.
const OptOut = "palisade.rbd.csi/failover"

// whyUnable says why this controller can move no pod at all, or returns "".
func (x *index) whyUnable() string {
	switch {
	case !x.Enabled:
		return "failover is turned off"
	case !x.CephWorks:
		return "the controller cannot write to Ceph, so it cannot fence"
	}
	return ""
}

// whyPaused says why no node is to be failed over at present, or returns "".
func (x *index) whyPaused() string {
	dead, most := mostLookDead(x.Nodes)
	switch {
	case x.whyUnable() != "":
		return x.whyUnable()
	case most:
		return fmt.Sprintf("%d of %d nodes look dead, so the fault may lie elsewhere", dead, len(x.Nodes))
	case x.Recovering:
		return "most nodes looked dead a moment ago, and this one may yet come back too"
	}
	return ""
}

// blocker says why a group's pods must not be force-deleted, or returns "".
func (x *index) blocker(node Node, group Group) string {
	if optedOut(node) {
		return "the node has opted out with " + OptOut
	}
	for _, pod := range group.remaining() {
		if why := cmp.Or(x.mustStay(node, pod), x.unfenceableVolume(pod), x.comesBack(pod)); why != "" {
			return why
		}
	}
	return ""
}

// mustStay says why a pod must not be deleted in any way, or returns "".
func (x *index) mustStay(node Node, pod *corev1.Pod) string {
	for _, object := range slices.Concat(x.scopesOf(node, pod)...) {
		if optedOut(object) {
			return describe(object) + " has opted out with " + OptOut
		}
	}
	if metav1.GetControllerOf(pod) == nil && pod.DeletionTimestamp == nil {
		return describe(pod) + " has no controller that would replace it"
	}
	return ""
}

// comesBack says why deleting a pod would only bring its successor to the same node, or returns "".
func (x *index) comesBack(pod *corev1.Pod) string {
	if x.Returned[pod.UID] && !terminating(pod) {
		return describe(pod) + " came to this node in spite of its taint, and so would its successor"
	}
	return ""
}

func optedOut(object metav1.Object) bool {
	return strings.EqualFold(strings.TrimSpace(object.GetAnnotations()[OptOut]), "false")
}

// unfenceableVolume names a volume of another driver that a second copy of the pod could destroy, or returns "".
func (x *index) unfenceableVolume(pod *corev1.Pod) string {
	if why := x.writesForeignDisk(pod); why != "" {
		return why
	}
	for _, source := range pod.Spec.Volumes {
		_, pv := x.bound(pod, source)
		safe := pv != nil && (x.ours(pv) || allows(pv, corev1.ReadWriteMany) || !singleNode(pv) && !writes(source, pv))
		if !safe && (pvcName(pod, source) != "" || inlineDisk(source.VolumeSource)) {
			return fmt.Sprintf("%s also has the single-node volume %q, which Palisade cannot fence",
				describe(pod), source.Name)
		}
	}
	return ""
}

// writesForeignDisk names a block volume of another driver that the pod can write, or returns "".
// Kubernetes may give such a volume to a successor while the pod still runs.
func (x *index) writesForeignDisk(pod *corev1.Pod) string {
	for _, source := range pod.Spec.Volumes {
		if _, pv := x.bound(pod, source); pv != nil && !x.ours(pv) && isBlock(pv) && writes(source, pv) {
			return fmt.Sprintf("%s also has the writable block volume %q, which Palisade cannot fence",
				describe(pod), source.Name)
		}
	}
	return ""
}

func isBlock(pv *corev1.PersistentVolume) bool {
	return pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == corev1.PersistentVolumeBlock
}

func writes(source corev1.Volume, pv *corev1.PersistentVolume) bool {
	readOnly := source.PersistentVolumeClaim != nil && source.PersistentVolumeClaim.ReadOnly
	return !readOnly && !slices.Equal(pv.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany})
}

func inlineDisk(s corev1.VolumeSource) bool {
	return s.RBD != nil || s.ISCSI != nil || s.FC != nil || s.FlexVolume != nil || s.Cinder != nil ||
		s.PortworxVolume != nil || s.AWSElasticBlockStore != nil || s.GCEPersistentDisk != nil ||
		s.AzureDisk != nil || s.VsphereVolume != nil
}
