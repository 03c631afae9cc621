package admin

import (
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Adopt moves a PVC from ceph-csi to Palisade, or back. Secret, which may be empty, names its passphrase's Secret.
func (a *Admin) Adopt(ctx context.Context, request cephcsi.AdoptRequest, secret string) (_ cephcsi.Adoption, err error) {
	if a.Kube == nil {
		return cephcsi.Adoption{}, volume.ErrInvalid.Errorf("%w", kube.ErrNotConfigured)
	}
	if a.Namespace != "" && !strings.Contains(request.PVC, "/") {
		request.PVC = a.Namespace + "/" + request.PVC
	}
	if request.Secret, err = a.secretRef(secret); err != nil {
		return cephcsi.Adoption{}, err
	}
	api := adoptAPI{Client: a.Kube, driver: a.DriverName}
	adopter := cephcsi.Adopter{Kubernetes: api, Ceph: a.Ceph, Driver: a.DriverName, Timeout: a.Timeout, Warn: a.Warn}
	return adopter.Adopt(ctx, request)
}

// adoptAPI implements cephcsi.Kubernetes. SetReclaimPolicy and DropFinalizers are the client's own.
type adoptAPI struct {
	*kube.Client
	driver string
}

func (k adoptAPI) PVC(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	return k.Claims.In(namespace).Get(ctx, name)
}

func (k adoptAPI) PV(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	return k.Volumes.Get(ctx, name)
}

func (k adoptAPI) PodsUsing(ctx context.Context, namespace, pvc string) ([]*corev1.Pod, error) {
	pods, err := k.Pods.In(namespace).List(ctx)
	return podsUsing(pods, pvc), err
}

func (k adoptAPI) Attachments(ctx context.Context) ([]*storagev1.VolumeAttachment, error) {
	return k.Client.Attachments.List(ctx)
}

func (k adoptAPI) Nodes(ctx context.Context) ([]*corev1.Node, error) { return k.Client.Nodes.List(ctx) }

func (k adoptAPI) DeletePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	return k.Volumes.ForceDelete(ctx, pv)
}

func (k adoptAPI) CreatePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	return k.Volumes.Create(ctx, pv)
}

func (k adoptAPI) RecordEvent(ctx context.Context, pvc *corev1.PersistentVolumeClaim, reason, message string) error {
	return k.RecordNow(ctx, k.driver, kube.Event{About: kube.Refer(pvc), Reason: reason, Message: message})
}
