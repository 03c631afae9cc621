package kube

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// The annotations in which the provisioner notes the Secret for deleting a PV.
const (
	DeletionSecretName      = "volume.kubernetes.io/provisioner-deletion-secret-name"
	DeletionSecretNamespace = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
)

// SidecarSecrets returns the Secrets of a class that the sidecars read. The kubelet reads the node's, and always may.
// Either part of a name may be a template, such as ${pvc.namespace}.
func (c Class) SidecarSecrets() []types.NamespacedName {
	var secrets []types.NamespacedName
	for _, key := range slices.Sorted(maps.Keys(c.Parameters)) {
		prefixed := strings.HasPrefix(key, "csi.storage.k8s.io/") && strings.HasSuffix(key, "-secret-name")
		old := strings.HasPrefix(key, "csi") && strings.HasSuffix(key, "SecretName")
		forNode := strings.HasPrefix(key, "csi.storage.k8s.io/node-") || strings.HasPrefix(key, "csiNode")
		if (prefixed || old) && !forNode {
			namespace := c.Parameters[key+"space"] // the key that ends in "name" has a twin that ends in "namespace"
			secrets = append(secrets, types.NamespacedName{Namespace: namespace, Name: c.Parameters[key]})
		}
	}
	return secrets
}

// SidecarSecrets returns the Secrets of a CSI driver's PV that the sidecars read.
func SidecarSecrets(pv *corev1.PersistentVolume) []types.NamespacedName {
	var secrets []types.NamespacedName
	source := pv.Spec.CSI
	deletion := &corev1.SecretReference{
		Namespace: pv.Annotations[DeletionSecretNamespace], Name: pv.Annotations[DeletionSecretName],
	}
	refs := []*corev1.SecretReference{source.ControllerPublishSecretRef, source.ControllerExpandSecretRef, deletion}
	for _, ref := range refs {
		if ref != nil && ref.Name != "" {
			secrets = append(secrets, types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name})
		}
	}
	return secrets
}

// MayReadSecret asks the API server whether a service account may read a Secret.
// A template in the Secret's namespace or name stands for every one.
func (c *Client) MayReadSecret(ctx context.Context, account, secret types.NamespacedName) (bool, error) {
	literal := func(text string) string {
		if strings.Contains(text, "${") {
			return ""
		}
		return text
	}
	body, err := json.Marshal(authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User: "system:serviceaccount:" + account.Namespace + ":" + account.Name,
		Groups: []string{
			"system:authenticated", "system:serviceaccounts", "system:serviceaccounts:" + account.Namespace,
		},
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: "get", Resource: "secrets", Namespace: literal(secret.Namespace), Name: literal(secret.Name),
		},
	}})
	if err != nil {
		return false, err
	}
	request := c.raw.Post().AbsPath("apis", authorizationv1.SchemeGroupVersion.String(), "subjectaccessreviews")
	request = request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body)
	review, err := askJSON[authorizationv1.SubjectAccessReview](ctx, request)
	return review.Status.Allowed, err
}
