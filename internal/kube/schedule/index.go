package schedule

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// index is what one round looks up in the cluster.
type index struct {
	// claims are those that are bound to a volume of the driver's.
	claims     []*corev1.PersistentVolumeClaim
	namespaces map[string]*corev1.Namespace
	// restoring holds the snapshots that an unbound claim is to be restored from.
	restoring map[types.NamespacedName]bool
}

func newIndex(objects Objects, driver string) index {
	x := index{namespaces: map[string]*corev1.Namespace{}, restoring: map[types.NamespacedName]bool{}}
	for _, namespace := range objects.Namespaces {
		x.namespaces[namespace.Name] = namespace
	}
	ours := map[string]bool{}
	for _, pv := range objects.Volumes {
		ours[pv.Name] = pv.Spec.CSI != nil && pv.Spec.CSI.Driver == driver
	}
	for _, claim := range objects.Claims {
		if claim.Status.Phase == corev1.ClaimBound {
			if ours[claim.Spec.VolumeName] {
				x.claims = append(x.claims, claim)
			}
			continue
		}
		// The API server copies dataSource to dataSourceRef.
		if source := claim.Spec.DataSourceRef; source != nil && source.Kind == "VolumeSnapshot" {
			snapshot := types.NamespacedName{Namespace: claim.Namespace, Name: source.Name}
			if source.Namespace != nil && *source.Namespace != "" {
				snapshot.Namespace = *source.Namespace
			}
			x.restoring[snapshot] = true
		}
	}
	return x
}
