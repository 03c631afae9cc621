package adopt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// checkIdle refuses a claim that a pod has, or whose volume is attached.
func (m *move) checkIdle(ctx context.Context) error {
	pods, err := m.Kube.Pods.In(m.claim.Namespace).List(ctx)
	if err != nil {
		return fmt.Errorf("list the pods: %w", err)
	}
	for _, pod := range pods {
		uses := func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == m.claim.Name ||
				v.Ephemeral != nil && ephemeral.VolumeClaimName(pod, &v) == m.claim.Name
		}
		if pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed && slices.ContainsFunc(pod.Spec.Volumes, uses) {
			return volume.ErrRefused.Errorf("it is still being used by pod %s: scale its workload down first", pod.Name)
		}
	}
	attachments, err := m.Kube.Attachments.List(ctx)
	if err != nil {
		return fmt.Errorf("list the volume attachments: %w", err)
	}
	for _, attachment := range attachments {
		if name := attachment.Spec.Source.PersistentVolumeName; name != nil && *name == m.claim.Spec.VolumeName {
			return volume.ErrRefused.Errorf("it is still attached to node %q: try again once VolumeAttachment %s is gone",
				attachment.Spec.NodeName, attachment.Name)
		}
	}
	return nil
}

// checkSettled refuses a claim that its driver is in the middle of changing.
func (m *move) checkSettled(pv *corev1.PersistentVolume) error {
	switch {
	case m.claim.DeletionTimestamp != nil:
		return volume.ErrRefused.Errorf("it is being deleted")
	case m.claim.Spec.Resources.Requests.Storage().Cmp(*pv.Spec.Capacity.Storage()) > 0:
		return volume.ErrRefused.Errorf("it is being grown: try again once PV %s has its new size", pv.Name)
	}
	return nil
}

// checkNodes refuses a PV that no node with Palisade's plugin could have.
func (m *move) checkNodes(ctx context.Context, pv *corev1.PersistentVolume) error {
	nodes, err := m.Kube.Nodes.List(ctx)
	if err != nil {
		return fmt.Errorf("list the nodes: %w", err)
	}
	reported := func(label string) bool {
		return slices.ContainsFunc(nodes, func(node *corev1.Node) bool { return node.Labels[label] != "" })
	}
	if !reported(topologyLabel(m.Driver, volume.CephDomain)) {
		return volume.ErrRefused.Errorf("no node runs a driver named %s: install Palisade first, or give its --driver-name", m.Driver)
	}
	for _, requirement := range requirements(pv) {
		if domain, ours := strings.CutPrefix(requirement.Key, topologyLabel(m.Driver, "")); ours && !reported(requirement.Key) {
			return volume.ErrRefused.Errorf("PV %s is pinned by %s, which Palisade's nodes do not report: add that label to the chart's domainLabels", pv.Name, domain)
		}
	}
	return nil
}

// checkAdoptable refuses an image that Palisade cannot serve, or that anybody has open.
func checkAdoptable(s *ceph.Session, pv *corev1.PersistentVolume) error {
	v, name, err := inspect(s, pv)
	if err != nil {
		return err
	}
	return checkClosed(v, name)
}

func checkClosed(v *cephcsi.Volume, name string) error {
	users, err := v.Users()
	if err != nil || len(users) == 0 {
		return err
	}
	strangers, err := v.Identify(users)
	if i := slices.IndexFunc(strangers, func(s record.ForeignClient) bool { return !s.Controller && !s.Blocklisted }); i >= 0 {
		return volume.ErrRefused.Errorf("image %s/%s is still being used by %s: unmap it on host %s first",
			v.Pool.Name, name, strangers[i].User, strangers[i].Address.Host())
	}
	return err
}

// checkReturnable refuses an image that still needs Palisade.
func checkReturnable(s *ceph.Session, pv *corev1.PersistentVolume) error {
	v, err := cephcsi.Find(s, pv.Spec.CSI.VolumeHandle, pv.Spec.CSI.VolumeAttributes)
	if err != nil {
		return err
	}
	rec, err := v.Load()
	switch {
	case errors.Is(err, volume.ErrNotFound):
		return nil
	case err != nil:
		return err
	case len(rec.Holders) > 0:
		return volume.ErrRefused.Errorf("volume %s is still published to node %q: ceph-csi would not wait for it to be fenced", rec.Spec, rec.Holders[0].Node)
	case !rec.Settled():
		return volume.ErrRefused.Errorf("volume %s has a fence that is not confirmed yet: attach it once more with Palisade", rec.Spec)
	}
	for _, snapshot := range rec.Snapshots {
		if snapshot.State != volume.SnapshotDeleted {
			return volume.ErrRefused.Errorf("volume %s has Palisade's snapshot %s, which ceph-csi would not keep: restore it to a new claim or delete it first",
				rec.Spec, snapshot.Name)
		}
	}
	return checkClosed(v, rec.Spec.Image)
}
