package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/kube"
)

const (
	controllerPods = "app.kubernetes.io/name=palisade,app.kubernetes.io/component=controller"
	readSecretsFix = "set the Helm value rbac.readSecrets=true"
)

// checkSecrets reports each Secret that this driver's classes and PVs name, and that its sidecars may not read.
func (d *Doctor) checkSecrets(ctx context.Context, classes []kube.Class, pvs []*corev1.PersistentVolume) {
	namedBy := secretsOf(classes, pvs)
	if len(namedBy) == 0 {
		return
	}
	secrets := slices.SortedFunc(maps.Keys(namedBy), func(a, b types.NamespacedName) int {
		return cmp.Compare(a.String(), b.String())
	})
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	account, err := d.sidecarAccount(ctx)
	for _, secret := range secrets {
		var allowed bool
		if err == nil {
			allowed, err = d.Kube.MayReadSecret(ctx, account, secret)
		}
		named := fmt.Sprintf("Secret %s, named by %s", secret, namedBy[secret][0])
		if others := len(namedBy[secret]) - 1; others > 0 {
			named += fmt.Sprintf(" and %d more", others)
		}
		if err != nil {
			message := fmt.Sprintf("could not check that the sidecars may read %s: %v", named, err)
			d.report(Warning, message, readSecretsFix)
			return
		}
		if !allowed {
			message := fmt.Sprintf(`the sidecars may not read %s: claims wait with "secrets is forbidden"`, named)
			d.report(Failure, message, readSecretsFix)
		}
	}
}

// secretsOf returns, for each Secret that a sidecar would read, the classes and PVs that name it.
func secretsOf(classes []kube.Class, pvs []*corev1.PersistentVolume) map[types.NamespacedName][]string {
	namedBy := map[types.NamespacedName][]string{}
	add := func(object string, secrets []types.NamespacedName) {
		for _, secret := range secrets {
			// An object often names one Secret for several calls.
			if earlier := namedBy[secret]; len(earlier) == 0 || earlier[len(earlier)-1] != object {
				namedBy[secret] = append(earlier, object)
			}
		}
	}
	for _, class := range classes {
		add(class.String(), class.SidecarSecrets())
	}
	for _, pv := range pvs {
		add("PV "+pv.Name, kube.SidecarSecrets(pv))
	}
	return namedBy
}

// sidecarAccount returns the service account of this driver's controller pods.
func (d *Doctor) sidecarAccount(ctx context.Context) (types.NamespacedName, error) {
	pods, err := d.Kube.Pods.Labelled(controllerPods).List(ctx)
	if err != nil {
		return types.NamespacedName{}, err
	}
	if i := slices.IndexFunc(pods, d.runsDriver); i >= 0 {
		return types.NamespacedName{Namespace: pods[i].Namespace, Name: pods[i].Spec.ServiceAccountName}, nil
	}
	return types.NamespacedName{}, fmt.Errorf("no pod runs Palisade's controller as %s", d.DriverName)
}
