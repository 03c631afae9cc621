package admin

import (
	"context"
	"fmt"
	"slices"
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

// meaning is what a name stands for in Kubernetes. Its PVCs are given as namespace/name.
type meaning struct {
	pvc string
	// podsPVCs are those of the pod of that name.
	podsPVCs []string
}

// fits needs a PV for a pod's PVC. Without one, the volume may be another cluster's, from a PVC of the same name.
func (m meaning) fits(e entry) bool {
	return m.pvc != "" && e.Claim == m.pvc || e.hasPV && slices.Contains(m.podsPVCs, e.Claim)
}

// meaningOf reads a name as a PVC's and as a pod's. apiFailed says that Kubernetes is there, and has not answered.
// A name that could be a pod's then means nothing, so that a release never guesses.
func (a *Admin) meaningOf(ctx context.Context, text string, apiFailed bool) (found meaning) {
	object := readObjectName(text, a.Namespace)
	if object.pod && apiFailed {
		return meaning{}
	}
	if object.pvc {
		found.pvc = object.namespace + "/" + object.name
	}
	if !object.pod || a.Kube == nil {
		return found
	}
	ctx, cancel := context.WithTimeout(ctx, kubernetesTimeout)
	defer cancel()
	pod, err := a.Kube.Pods.In(object.namespace).Get(ctx, object.name)
	switch {
	case apierrors.IsNotFound(err):
		return found
	case err != nil:
		a.Warn(fmt.Sprintf("cannot look for a pod called %s, so name a claim as NAMESPACE/NAME: %v", object.name, err))
		return meaning{}
	}
	for _, pvc := range claimsOf(pod) {
		found.podsPVCs = append(found.podsPVCs, object.namespace+"/"+pvc)
	}
	return found
}
