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
	found := d.inventory(ctx)
	for _, problem := range found.problems {
		d.report(Warning, problem, "")
	}
	pvs := found.pvs
	for _, class := range found.classes {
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
	d.checkSecrets(ctx, d.ownClasses(ctx), pvs)
	d.allWell("the driver can use each of its classes and PVs")
	return nil
}

// inventory is this driver's PVs, and its classes and ceph-csi's. Problems say what could not be listed.
type inventory struct {
	classes  []kube.Class
	pvs      []*corev1.PersistentVolume
	problems []string
}

func (d *Doctor) ownClasses(ctx context.Context) []kube.Class {
	if d.Kube == nil {
		return nil
	}
	return filter(d.inventory(ctx).classes, func(c kube.Class) bool { return c.Driver == d.DriverName })
}

// inventory asks Kubernetes only once.
func (d *Doctor) inventory(ctx context.Context) *inventory {
	if d.inKubernetes == nil {
		d.inKubernetes = d.takeInventory(ctx)
	}
	return d.inKubernetes
}

func (d *Doctor) takeInventory(ctx context.Context) *inventory {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	pvs, err := d.Kube.Volumes.List(ctx)
	if err != nil {
		return &inventory{problems: []string{fmt.Sprintf("could not look at the PVs and classes: %v", err)}}
	}
	var classes []kube.Class
	var problems []string
	pvs = slices.DeleteFunc(pvs, func(pv *corev1.PersistentVolume) bool {
		return pv.Spec.CSI == nil || pv.Spec.CSI.Driver != d.DriverName
	})
	kinds := []kube.ClassKind{kube.StorageClass, kube.AttributesClass, kube.SnapshotClass, kube.GroupSnapshotClass}
	for _, kind := range kinds {
		found, err := d.Kube.Classes(ctx, kind)
		if err != nil {
			problems = append(problems, fmt.Sprintf("could not %v", err))
		}
		classes = append(classes, found...)
	}
	classes = slices.DeleteFunc(classes, func(class kube.Class) bool {
		ofCephCSI := cephcsi.IsRBDDriver(class.Driver) || strings.HasSuffix(class.Driver, "cephfs.csi.ceph.com")
		return class.Driver != d.DriverName && !ofCephCSI
	})
	return &inventory{classes: classes, pvs: pvs, problems: problems}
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
		access, filesystemErr := volume.NewAccess(volume.SingleNodeWriter, false, filesystem)
		flags, mountErr := volume.ParseMountFlags(class.MountOptions)
		if parsed.Backing == volume.RBD {
			filesystemErr = cmp.Or(filesystemErr, access.CheckForImage())
		} else if mountErr == nil {
			_, mountErr = volume.SortClientOptions(flags, parsed.Node)
		}
		if lacksPassphrase(class, parsed) {
			parsed.Warnings = append(parsed.Warnings, `"encrypted" has no passphrase, so no pod can have its volumes: `+
				"name a Secret as csi.storage.k8s.io/node-stage-secret-name")
		}
		return parsed.Warnings, cmp.Or(classErr, filesystemErr, mountErr)
	}
}

func lacksPassphrase(class kube.Class, parsed volume.Class) bool {
	namesSecret := class.Parameters["csi.storage.k8s.io/node-stage-secret-name"] != "" ||
		class.Parameters["csiNodeStageSecretName"] != ""
	kms := cmp.Or(parsed.Encryption.KMS, volume.DefaultKMS)
	return parsed.Encryption.Format != "" && kms == volume.DefaultKMS && !namesSecret
}

func describePV(pv *corev1.PersistentVolume) string {
	if pvc := pv.Spec.ClaimRef; pvc != nil {
		return fmt.Sprintf("PV %s (claim %s/%s)", pv.Name, pvc.Namespace, pvc.Name)
	}
	return "PV " + pv.Name
}
