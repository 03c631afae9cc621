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
	// silence keeps a filesystem that is down from holding up the survey, once for each of its PVs.
	silence := map[[2]string]error{}
	for _, pv := range pvs {
		if !Surveyed(pv) {
			continue
		}
		err := checkKind(pv)
		switch {
		case err == nil && isCephFS(pv):
			attributes := pv.Spec.CSI.VolumeAttributes
			filesystem := [2]string{attributes["clusterID"], attributes["fsName"]}
			if err = silence[filesystem]; err == nil {
				_, _, err = inspect(s, pv)
			}
			if errors.Is(err, volume.ErrUnavailable) {
				silence[filesystem] = err
			}
		case err == nil:
			if _, _, err = inspect(s, pv); errors.Is(err, volume.ErrUnavailable) {
				return nil, err
			}
		}
		verdicts = append(verdicts, Verdict{PV: pv, Obstacle: err})
	}
	return verdicts, nil
}

// Surveyed reports whether Survey judges the PV.
func Surveyed(pv *corev1.PersistentVolume) bool {
	return isRBD(pv) || isCephFS(pv) || pv.Spec.RBD != nil || pv.Spec.CephFS != nil
}

// isForeign reports whether the PV is a CSI driver's, and Palisade has neither created nor adopted it.
func isForeign(pv *corev1.PersistentVolume) bool {
	if pv.Spec.CSI == nil || pv.Annotations[originAnnotation] != "" {
		return false
	}
	_, err := volume.ParseID(pv.Spec.CSI.VolumeHandle)
	return err != nil
}

// isRBD reports whether ceph-csi's RBD driver made the PV or could serve it, whatever that driver is called.
func isRBD(pv *corev1.PersistentVolume) bool {
	if !isForeign(pv) || isCephFS(pv) {
		return false
	}
	source := pv.Spec.CSI
	_, dynamic := ParseHandle(source.VolumeHandle)
	return IsRBDDriver(source.Driver) || dynamic && source.VolumeAttributes["imageName"] != ""
}

// isCephFS is isRBD for ceph-csi's CephFS driver, and for its NFS driver, which exports subvolumes.
func isCephFS(pv *corev1.PersistentVolume) bool {
	source := pv.Spec.CSI
	return isForeign(pv) && (strings.HasSuffix(source.Driver, "cephfs.csi.ceph.com") || isNFS(source) ||
		source.VolumeAttributes["subvolumeName"] != "")
}

func isNFS(source *corev1.CSIPersistentVolumeSource) bool {
	return strings.HasSuffix(source.Driver, "nfs.csi.ceph.com") || source.VolumeAttributes["nfsCluster"] != ""
}

func checkKind(pv *corev1.PersistentVolume) error {
	switch {
	case pv.Spec.RBD != nil:
		return volume.ErrRefused.Errorf("it is the in-tree RBD driver's: make a static PV for its image")
	case pv.Spec.CephFS != nil:
		return volume.ErrRefused.Errorf("it is the in-tree CephFS driver's: make a static PV for its folder")
	case isRBD(pv):
		return nil
	case !isCephFS(pv):
		return volume.ErrRefused.Errorf("it is not one of ceph-csi's volumes")
	case isNFS(pv.Spec.CSI):
		return volume.ErrRefused.Errorf("it is exported by NFS, which Palisade does not serve: keep its driver running")
	case !volume.DescribesCephFS(pv.Spec.CSI.VolumeAttributes):
		return volume.ErrRefused.Errorf("it is on CephFS, and has neither fsName nor rootPath: " +
			"make a static PV for its folder")
	}
	return nil
}

// inspect returns the volume of a PV and its description, or why Palisade could not serve the PV as it stands.
func inspect(s *ceph.Session, pv *corev1.PersistentVolume) (*Volume, volume.Spec, error) {
	if err := checkPV(pv); err != nil {
		return nil, volume.Spec{}, err
	}
	v, err := findPV(s, pv)
	if err != nil {
		return nil, volume.Spec{}, err
	}
	spec, err := v.check()
	if err == nil {
		err = Attributes(pv.Spec.CSI.VolumeAttributes).checkEncryption(spec)
	}
	return v, spec, err
}

// checkPV is the part of inspect that needs no Ceph.
func checkPV(pv *corev1.PersistentVolume) error {
	source := pv.Spec.CSI
	if usesNBD(pv) {
		return volume.ErrRefused.Errorf(
			`it has mounter: rbd-nbd, which Palisade lacks: "palisade adopt" moves it and drops that`)
	}
	if err := Attributes(source.VolumeAttributes).Check(source.VolumeHandle); err != nil {
		return err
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
	checkAccess := access.CheckForImage
	if volume.DescribesCephFS(source.VolumeAttributes) {
		checkAccess = access.CheckForCephFS
	}
	return cmp.Or(err, checkAccess(), checkMountOptions(pv))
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
	flags, err := volume.ParseMountFlags(pv.Spec.MountOptions)
	if err == nil && volume.DescribesCephFS(pv.Spec.CSI.VolumeAttributes) {
		_, err = volume.SortClientOptions(flags, volume.NodeOptions{})
	}
	if err != nil && !isBlock(pv) {
		return fmt.Errorf(`%w; change it with "kubectl edit pv %s"`, err, pv.Name)
	}
	return nil
}
