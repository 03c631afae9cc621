package kube

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// requesters are the kinds of object for which a sidecar creates something. The key is KIND in the parameter
// csi.storage.k8s.io/KIND/name.
var requesters = map[string]corev1.ObjectReference{
	"pvc":                 {APIVersion: "v1", Kind: "PersistentVolumeClaim"},
	"volumesnapshot":      {APIVersion: "snapshot.storage.k8s.io/v1", Kind: "VolumeSnapshot"},
	"volumegroupsnapshot": {APIVersion: "groupsnapshot.storage.k8s.io/v1", Kind: "VolumeGroupSnapshot"},
}

// Requester returns the PVC, snapshot or group snapshot that a CSI call to create something is for.
// It returns none unless the sidecar has --extra-create-metadata.
func Requester(csiName string, parameters map[string]string) []corev1.ObjectReference {
	for key, reference := range requesters {
		reference.Namespace = parameters["csi.storage.k8s.io/"+key+"/namespace"]
		reference.Name = parameters["csi.storage.k8s.io/"+key+"/name"]
		if reference.Name == "" {
			continue
		}
		// "kubectl describe" finds Events by UID, and each sidecar names what it makes PREFIX-UID.
		_, uid, _ := strings.Cut(csiName, "-")
		reference.UID = types.UID(uid)
		return []corev1.ObjectReference{reference}
	}
	return nil
}
