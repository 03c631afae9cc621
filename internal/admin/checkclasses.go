package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

// checkClasses reads this driver's classes and PVs as the driver would, and ceph-csi's classes too.
func checkClasses(ctx context.Context, d *Doctor) error {
	if d.Kube == nil {
		return nil
	}
	classes, pvs := d.listClassesAndPVs(ctx)
	for _, class := range classes {
		warnings, err := judgeClass(class)
		switch {
		case err != nil && class.Driver == d.DriverName:
			d.report(Warning, fmt.Sprintf("%s is refused: %v", class, err), "replace the class")
		case err != nil:
			d.report(Warning, fmt.Sprintf("Palisade would refuse ceph-csi's %s: %v", class, err), "")
		case len(warnings) > 0:
			d.report(Warning, fmt.Sprintf("in %s, %s", class, strings.Join(warnings, "; ")), "")
		}
	}
	for _, pv := range pvs {
		if cephcsi.Surveyed(pv) {
			continue // checkCephCSI reports it
		}
		if err := cephcsi.CheckMountable(pv); err != nil {
			d.report(Failure, fmt.Sprintf("%s cannot be mounted: %v", describePV(pv), err), "")
		}
	}
	ours := filter(classes, func(c kube.Class) bool { return c.Driver == d.DriverName })
	d.checkSecrets(ctx, ours, pvs)
	d.allWell("the driver can use each of its classes and PVs")
	return nil
}

// listClassesAndPVs returns this driver's PVs, and its classes and ceph-csi's. It reports what it cannot list.
func (d *Doctor) listClassesAndPVs(ctx context.Context) (classes []kube.Class, pvs []*corev1.PersistentVolume) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	pvs, err := d.Kube.Volumes.List(ctx)
	if err != nil {
		d.report(Warning, fmt.Sprintf("could not look at the PVs and classes: %v", err), "")
		return nil, nil
	}
	pvs = slices.DeleteFunc(pvs, func(pv *corev1.PersistentVolume) bool {
		return pv.Spec.CSI == nil || pv.Spec.CSI.Driver != d.DriverName
	})
	kinds := []kube.ClassKind{kube.StorageClass, kube.AttributesClass, kube.SnapshotClass, kube.GroupSnapshotClass}
	for _, kind := range kinds {
		found, err := d.Kube.Classes(ctx, kind)
		if err != nil {
			d.report(Warning, fmt.Sprintf("could not %v", err), "")
		}
		classes = append(classes, found...)
	}
	classes = slices.DeleteFunc(classes, func(class kube.Class) bool {
		return class.Driver != d.DriverName && !cephcsi.IsRBDDriver(class.Driver)
	})
	return classes, pvs
}

func judgeClass(class kube.Class) (volume.Warnings, error) {
	switch class.Kind {
	case kube.AttributesClass:
		return volume.CheckAttributesClass(class.Parameters)
	case kube.SnapshotClass:
		parsed, err := volume.ParseSnapshotClass(class.Parameters)
		return parsed.Warnings, err
	case kube.GroupSnapshotClass:
		parsed, err := volume.ParseGroupClass(class.Parameters)
		return parsed.Warnings, err
	default:
		parsed, classErr := volume.ParseClass(class.Parameters)
		filesystem := cmp.Or(class.Parameters["csi.storage.k8s.io/fstype"], parsed.Filesystem)
		_, filesystemErr := volume.NewAccess(volume.SingleNodeWriter, false, filesystem)
		_, mountErr := volume.ParseMountFlags(class.MountOptions)
		return parsed.Warnings, cmp.Or(classErr, filesystemErr, mountErr)
	}
}

func describePV(pv *corev1.PersistentVolume) string {
	if pvc := pv.Spec.ClaimRef; pvc != nil {
		return fmt.Sprintf("PV %s (claim %s/%s)", pv.Name, pvc.Namespace, pvc.Name)
	}
	return "PV " + pv.Name
}
