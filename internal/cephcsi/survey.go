package cephcsi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Verdict says whether one of ceph-csi's PVs can move to Palisade.
type Verdict struct {
	PV *corev1.PersistentVolume
	// Obstacle is nil for one that can.
	Obstacle error
}

// Survey judges each PV that is on Ceph and is not Palisade's own. It changes nothing.
func Survey(s *ceph.Session, pvs []*corev1.PersistentVolume) ([]Verdict, error) {
	var verdicts []Verdict
	for _, pv := range pvs {
		if !Surveyed(pv) {
			continue
		}
		err := checkKind(pv)
		if err == nil {
			_, _, err = inspect(s, pv)
		}
		if errors.Is(err, volume.ErrUnavailable) {
			return nil, err
		}
		verdicts = append(verdicts, Verdict{PV: pv, Obstacle: err})
	}
	return verdicts, nil
}

// Surveyed reports whether Survey judges the PV.
func Surveyed(pv *corev1.PersistentVolume) bool {
	return isRBD(pv) || isCephFS(pv) || pv.Spec.RBD != nil
}

// isRBD reports whether ceph-csi's RBD driver made the PV or could serve it, whatever that driver is called.
func isRBD(pv *corev1.PersistentVolume) bool {
	source := pv.Spec.CSI
	if source == nil || isCephFS(pv) || pv.Annotations[originAnnotation] != "" {
		return false
	}
	if _, err := volume.ParseID(source.VolumeHandle); err == nil {
		return false
	}
	_, dynamic := ParseHandle(source.VolumeHandle)
	return IsRBDDriver(source.Driver) || dynamic && source.VolumeAttributes["imageName"] != ""
}

// isCephFS reports whether the PV is on CephFS, directly or through ceph-csi's NFS driver.
func isCephFS(pv *corev1.PersistentVolume) bool {
	source := pv.Spec.CSI
	if source == nil {
		return pv.Spec.CephFS != nil
	}
	return strings.HasSuffix(source.Driver, "cephfs.csi.ceph.com") ||
		strings.HasSuffix(source.Driver, "nfs.csi.ceph.com") ||
		source.VolumeAttributes["subvolumeName"] != ""
}

func checkKind(pv *corev1.PersistentVolume) error {
	switch {
	case isCephFS(pv):
		return volume.ErrRefused.Errorf("it is on CephFS, and Palisade serves only RBD: keep its driver running")
	case pv.Spec.RBD != nil:
		return volume.ErrRefused.Errorf("it is the in-tree RBD driver's: make a static PV for its image")
	case !isRBD(pv):
		return volume.ErrRefused.Errorf("it is not one of ceph-csi's RBD volumes")
	}
	return nil
}

// inspect returns the image of a PV and its name, or why Palisade could not serve the PV as it stands.
func inspect(s *ceph.Session, pv *corev1.PersistentVolume) (*Volume, string, error) {
	source := pv.Spec.CSI
	if usesNBD(pv) {
		return nil, "", volume.ErrRefused.Errorf(
			`it has mounter: rbd-nbd, which Palisade lacks: "palisade adopt" moves it and drops that`)
	}
	if err := Attributes(source.VolumeAttributes).Check(source.VolumeHandle); err != nil {
		return nil, "", err
	}
	mode := volume.SingleNodeWriter
	if slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteMany) {
		mode = volume.MultiNodeWriter
	}
	block, filesystem := isBlock(pv), source.FSType
	if block {
		filesystem = ""
	}
	access, err := volume.NewAccess(mode, block, filesystem)
	if err := cmp.Or(err, access.CheckForImage()); err != nil {
		return nil, "", err
	}
	if err := checkMountOptions(pv); err != nil {
		return nil, "", err
	}
	v, err := findPV(s, pv)
	if err != nil {
		return nil, "", err
	}
	name, err := v.Check()
	return v, name, err
}

func isBlock(pv *corev1.PersistentVolume) bool {
	return pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == corev1.PersistentVolumeBlock
}

// CheckMountable refuses a CSI PV whose attributes or mount options Palisade would refuse.
func CheckMountable(pv *corev1.PersistentVolume) error {
	source := pv.Spec.CSI
	return cmp.Or(Attributes(source.VolumeAttributes).Check(source.VolumeHandle), checkMountOptions(pv))
}

// checkMountOptions refuses a PV whose mountOptions Palisade would refuse. Kubernetes sends none for a block volume.
func checkMountOptions(pv *corev1.PersistentVolume) error {
	if _, err := volume.ParseMountFlags(pv.Spec.MountOptions); err != nil && !isBlock(pv) {
		return fmt.Errorf(`%w; change it with "kubectl edit pv %s"`, err, pv.Name)
	}
	return nil
}
