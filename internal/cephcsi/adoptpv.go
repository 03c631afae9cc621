package cephcsi

import (
	"encoding/json"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// originAnnotation is on an adopted PV, whatever the driver's name. It holds an origin.
	originAnnotation = "palisade.rbd.csi/adopted-from"

	// The provisioner sidecar writes these on a PV, to know which driver deletes it and with which Secret.
	provisionedBy           = "pv.kubernetes.io/provisioned-by"
	deletionSecretName      = "volume.kubernetes.io/provisioner-deletion-secret-name"
	deletionSecretNamespace = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
)

var driverAnnotations = []string{provisionedBy, deletionSecretName, deletionSecretNamespace}

// origin is all that adopting changes in a PV, as it was before.
type origin struct {
	CSI          *corev1.CSIPersistentVolumeSource `json:"csi"`
	NodeAffinity *corev1.VolumeNodeAffinity        `json:"nodeAffinity,omitempty"`
	Annotations  map[string]string                 `json:"annotations,omitempty"`
}

// replacementPV returns a copy of a PV to create in its place. It has no finalizers: their owners add them again.
func replacementPV(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	pv = pv.DeepCopy()
	next := &corev1.PersistentVolume{Spec: pv.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: pv.Name, Labels: pv.Labels, OwnerReferences: pv.OwnerReferences, Annotations: map[string]string{},
	}}
	maps.Copy(next.Annotations, pv.Annotations)
	return next
}

// adoptedPV returns the PV as Palisade is to have it. It keeps its handle, and names no Secret, as the driver has
// its own key.
func adoptedPV(pv *corev1.PersistentVolume, driver string) (*corev1.PersistentVolume, error) {
	next := replacementPV(pv)
	before := origin{CSI: pv.Spec.CSI, NodeAffinity: pv.Spec.NodeAffinity, Annotations: map[string]string{}}
	for _, key := range driverAnnotations {
		if value, set := pv.Annotations[key]; set {
			before.Annotations[key] = value
		}
	}
	encoded, err := json.Marshal(before)
	if err != nil {
		return nil, err
	}
	next.Annotations[originAnnotation] = string(encoded)
	if pv.Annotations[provisionedBy] != "" {
		// Empty, not absent, or the provisioner would fall back on the Secret of the claim's class.
		maps.Copy(next.Annotations, map[string]string{
			provisionedBy: driver, deletionSecretName: "", deletionSecretNamespace: "",
		})
	}

	old := next.Spec.CSI
	next.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: driver, VolumeHandle: old.VolumeHandle, ReadOnly: old.ReadOnly, FSType: old.FSType,
		VolumeAttributes: old.VolumeAttributes,
	}
	if usesNBD(next) {
		delete(old.VolumeAttributes, "mounter")
	}
	for _, requirement := range nodeRequirements(next) {
		if domain, isTopology := strings.CutPrefix(requirement.Key, topologyPrefix(old.Driver)); isTopology {
			requirement.Key = topologyPrefix(driver) + domain
		}
	}
	return next, nil
}

// originalPV is the inverse of adoptedPV. What has changed since, such as the capacity, stays.
func originalPV(pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	text, set := pv.Annotations[originAnnotation]
	if !set {
		return nil, volume.ErrRefused.Errorf("PV %s was not adopted: it has no annotation %s",
			pv.Name, originAnnotation)
	}
	var before origin
	err := json.Unmarshal([]byte(text), &before)
	if err != nil || before.CSI == nil || before.CSI.VolumeHandle != pv.Spec.CSI.VolumeHandle {
		return nil, volume.ErrRefused.Errorf("the annotation %s of PV %s is damaged, or another volume's",
			originAnnotation, pv.Name)
	}
	next := replacementPV(pv)
	delete(next.Annotations, originAnnotation)
	for _, key := range driverAnnotations {
		delete(next.Annotations, key)
	}
	maps.Copy(next.Annotations, before.Annotations)
	next.Spec.CSI, next.Spec.NodeAffinity = before.CSI, before.NodeAffinity
	return next, nil
}

func usesNBD(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI.VolumeAttributes["mounter"] == "rbd-nbd"
}

func topologyPrefix(driver string) string { return "topology." + driver + "/" }

// nodeRequirements returns what a PV's node affinity asks of node labels.
func nodeRequirements(pv *corev1.PersistentVolume) (all []*corev1.NodeSelectorRequirement) {
	if affinity := pv.Spec.NodeAffinity; affinity != nil && affinity.Required != nil {
		for _, term := range affinity.Required.NodeSelectorTerms {
			for i := range term.MatchExpressions {
				all = append(all, &term.MatchExpressions[i])
			}
		}
	}
	return all
}
