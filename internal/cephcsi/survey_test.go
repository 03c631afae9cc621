package cephcsi

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/volume"
)

// onCephFS makes the PV one of Rook's CephFS driver, and returns its attributes.
func onCephFS(p *pv) map[string]string {
	p.Spec.CSI.Driver, p.Spec.AccessModes[0] = "rook-ceph.cephfs.csi.ceph.com", corev1.ReadWriteMany
	p.Spec.CSI.VolumeAttributes = map[string]string{"fsName": "myfs", "subvolumeName": "csi-vol-1"}
	return p.Spec.CSI.VolumeAttributes
}

func TestSurveyedAreCephCSIsPVsUnderAnyName(t *testing.T) {
	for name, test := range map[string]struct {
		vary func(*pv)
		want bool
	}{
		"Rook's":         {func(*pv) {}, true},
		"renamed driver": {func(p *pv) { p.Spec.CSI.Driver = "block.example.com" }, true},
		"static":         {func(p *pv) { p.Spec.CSI.VolumeHandle = "image" }, true},
		"adopted":        {func(p *pv) { *p = *mustAdoptPV(t, p) }, false},
		"Palisade's own": {func(p *pv) { p.Spec.CSI.VolumeHandle = "v1:ceph:2::1f0c" }, false},
		"another driver": {func(p *pv) { p.Spec.CSI.Driver, p.Spec.CSI.VolumeHandle = "ebs", "vol-1" }, false},
		"CephFS":         {func(p *pv) { onCephFS(p) }, true},
		"adopted CephFS": {func(p *pv) { onCephFS(p); *p = *mustAdoptPV(t, p) }, false},
		"own CephFS":     {func(p *pv) { onCephFS(p); p.Spec.CSI.VolumeHandle = "f1:ceph:2:csi:1f0c" }, false},
		"not CSI":        {func(p *pv) { p.Spec.CSI = nil }, false},
	} {
		p := rookPV()
		test.vary(p)
		if Surveyed(p) != test.want {
			t.Errorf("%s: want %t", name, test.want)
		}
	}
}

// These obstacles show in the PV alone, so Survey needs no session.
func TestSurveyNamesTheObstacle(t *testing.T) {
	for phrase, spoil := range map[string]func(*pv){
		"exported by NFS":     func(p *pv) { p.Spec.CSI.Driver = "rook-ceph.nfs.csi.ceph.com" },
		"neither fsName":      func(p *pv) { p.Spec.CSI.VolumeAttributes["subvolumeName"] = "csi-vol-1" },
		"in-tree CephFS":      func(p *pv) { p.Spec.CSI, p.Spec.CephFS = nil, &corev1.CephFSPersistentVolumeSource{} },
		"come back":           func(p *pv) { onCephFS(p)["kernelMountOptions"] = "recover_session=clean" },
		"ceph-csi encrypts":   func(p *pv) { onCephFS(p)["encrypted"] = "true" },
		"mountOptions: share": func(p *pv) { onCephFS(p); p.Spec.MountOptions = []string{"share"} },
		"in-tree":             func(p *pv) { p.Spec.CSI, p.Spec.RBD = nil, &corev1.RBDPersistentVolumeSource{} },
		"rbd-nbd":             func(p *pv) { p.Spec.CSI.VolumeAttributes["mounter"] = "rbd-nbd" },
		"encrypts": func(p *pv) {
			maps.Copy(p.Spec.CSI.VolumeAttributes, Attributes{"encrypted": "true", "encryptionType": "file"})
		},
		"btrfs":                func(p *pv) { p.Spec.CSI.FSType = "btrfs" },
		"ReadWriteMany":        func(p *pv) { p.Spec.AccessModes[0] = corev1.ReadWriteMany },
		"kubectl edit pv pv-1": func(p *pv) { p.Spec.MountOptions = []string{"remount"} },
	} {
		p := rookPV()
		spoil(p)
		verdicts, err := Survey(nil, []*pv{{}, p})
		if err != nil || len(verdicts) != 1 || !strings.Contains(fmt.Sprint(verdicts[0].Obstacle), phrase) {
			t.Errorf("%s: got %v and %v", phrase, verdicts, err)
		}
	}
}

func TestMountOptionsDoNotMatterToABlockVolume(t *testing.T) {
	p := rookPV()
	p.Spec.MountOptions = []string{"remount"}
	wantError(t, CheckMountable(p), volume.ErrInvalid, "remount")
	p.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	wantError(t, CheckMountable(p), "", "")
}
