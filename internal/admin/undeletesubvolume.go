package admin

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	cephfsbackend "github.com/palisade-csi/palisade/internal/backend/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// checkForSubvolume refuses what a CephFS volume cannot be brought back as.
func (o UndeleteOptions) checkForSubvolume(e entry) error {
	switch {
	case o.Block:
		return volume.ErrInvalid.Errorf("--block is for images, and volume %s is on CephFS", e.title())
	case o.Image != "":
		return volume.ErrInvalid.Errorf("--image is for images: volume %s is on CephFS, and keeps its name", e.title())
	case e.rec.Spec.IsView() && o.AccessMode != "" && o.AccessMode != corev1.ReadOnlyMany:
		return volume.ErrInvalid.Errorf("--access-mode is %s, and volume %s shows a snapshot: allowed is %s",
			o.AccessMode, e.title(), corev1.ReadOnlyMany)
	}
	return nil
}

func (a *Admin) undeleteSubvolume(ctx context.Context, e entry, options UndeleteOptions) (*Plan, error) {
	if err := options.checkForSubvolume(e); err != nil {
		return nil, err
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		v, err := e.open(s)
		if err == nil {
			err = cephfsbackend.CheckRestorable(v, e.rec)
		}
		if err != nil {
			return nil, err
		}
		plan := a.planPV(e, e.Image, options)
		if !e.deleted() {
			plan.Warnings = []string{fmt.Sprintf("volume %s is not deleted", e.title())}
			return plan, nil
		}
		plan.add(Step{Action: "undelete", Volume: e.ID, Description: "bring back volume " + e.title()},
			withFencer(e, func(_ *fencing.Fencer, v *state.Volume) error { return cephfsbackend.Undelete(v) }))
		return plan, nil
	})
}

// usualAccess returns the access mode that a volume was created with, or the likeliest if its record does not say.
func usualAccess(spec volume.Spec) corev1.PersistentVolumeAccessMode {
	switch {
	case spec.IsView():
		return corev1.ReadOnlyMany
	case spec.Shared, spec.OnCephFS() && spec.Inherited():
		return corev1.ReadWriteMany
	}
	return corev1.ReadWriteOnce
}

// subvolumeAttributes are the volumeAttributes of a CephFS volume's PV.
func subvolumeAttributes(e entry) map[string]string {
	spec := e.rec.Spec
	folder := folderOf(spec).Path
	_, ofCephCSI := cephcsi.ParseHandle(e.ID)
	if _, err := volume.ParseID(e.ID); err != nil && !ofCephCSI {
		return map[string]string{
			"staticVolume": "true", "clusterID": e.at.Cluster, "fsName": spec.Pool, "rootPath": folder,
		}
	}
	attributes := map[string]string{"fsName": spec.Pool, "subvolumeName": spec.Image, "subvolumePath": folder}
	if ofCephCSI {
		attributes["clusterID"] = e.at.Cluster
	}
	return attributes
}
