package admin

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
)

// objectName is a name read as that of a PVC or a pod.
type objectName struct {
	namespace, name string
	pvc, pod        bool
}

// readObjectName reads NAME, NAMESPACE/NAME, pvc/NAME or pod/NAME. Neither pvc nor pod is set if it is none of them.
func readObjectName(text, namespace string) objectName {
	object := objectName{namespace: namespace, name: text, pvc: true, pod: true}
	if prefix, name, qualified := strings.Cut(text, "/"); qualified {
		object.name = name
		switch prefix {
		case "pvc", "persistentvolumeclaim":
			object.pod = false
		case "pod", "pods", "po":
			object.pvc = false
		default:
			object.namespace = prefix
		}
	}
	if len(validation.IsDNS1123Label(object.namespace))+len(validation.IsDNS1123Subdomain(object.name)) > 0 {
		return objectName{}
	}
	return object
}

// claimsMeant returns the PVCs, as namespace/name, that a name can stand for: itself, and those of the pod of that name.
func (a *Admin) claimsMeant(ctx context.Context, text string) (claims []string) {
	object := readObjectName(text, a.Namespace)
	if object.pvc {
		claims = append(claims, object.namespace+"/"+object.name)
	}
	if !object.pod || a.Kube == nil {
		return claims
	}
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	pod, err := a.Kube.Pods.In(object.namespace).Get(ctx, object.name)
	if err != nil {
		if !apierrors.IsNotFound(err) {
			a.Warn(fmt.Sprintf("not looking for a pod called %s: %v", object.name, err))
		}
		return claims
	}
	for _, pvc := range claimsOf(pod) {
		claims = append(claims, object.namespace+"/"+pvc)
	}
	return claims
}

// claimIn returns a PVC's name as namespace/name, if it can.
func claimIn(namespace, text string) string {
	if object := readObjectName(text, namespace); object.pvc {
		return object.namespace + "/" + object.name
	}
	return text
}
