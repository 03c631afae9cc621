package cephcsi

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// read loads the PVC, its PV, and the copy that an interrupted run may have saved.
func (m *move) read(ctx context.Context) (err error) {
	namespace, name, _ := strings.Cut(m.PVC, "/")
	if len(validation.IsDNS1123Label(namespace)) > 0 || len(validation.IsDNS1123Subdomain(name)) > 0 {
		return volume.ErrInvalid.Errorf("the claim is %.128q: name it as NAMESPACE/CLAIM", m.PVC)
	}
	m.pvc, err = m.Kubernetes.PVC(ctx, namespace, name)
	switch {
	case apierrors.IsNotFound(err):
		return volume.ErrNotFound.Errorf("claim %s does not exist", m.PVC)
	case err != nil:
		return fmt.Errorf("read claim %s: %w", m.PVC, err)
	case m.pvc.Spec.VolumeName == "":
		return volume.ErrRefused.Errorf("claim %s has no volume yet", m.PVC)
	}
	m.live, err = m.Kubernetes.PV(ctx, m.pvc.Spec.VolumeName)
	if apierrors.IsNotFound(err) {
		m.live = nil
	} else if err != nil {
		return fmt.Errorf("read PV %s: %w", m.pvc.Spec.VolumeName, err)
	}
	m.saved, err = m.storage.loadPV(ctx, m.pvc.UID)
	return err
}

// pickSource works out which PV the PVC is moving from, however far an earlier run came.
func (m *move) pickSource() error {
	switch {
	case m.live == nil && m.saved == nil:
		return volume.ErrNotFound.Errorf("claim %s has lost PV %s, and not in a move that this state pool knows of",
			m.PVC, m.pvc.Spec.VolumeName)
	case m.live == nil:
		m.source = m.saved
	case m.saved != nil && m.saved.UID == m.live.UID:
		// The earlier run may have set the PV to Retain, so only the copy has its real policy.
		m.source = m.live.DeepCopy()
		m.source.Spec.PersistentVolumeReclaimPolicy = m.saved.Spec.PersistentVolumeReclaimPolicy
	case m.live.DeletionTimestamp != nil:
		return volume.ErrRefused.Errorf("PV %s is being deleted", m.live.Name)
	default:
		m.source = m.live
	}
	boundTo := m.source.Spec.ClaimRef
	if boundTo == nil || boundTo.UID != m.pvc.UID || m.source.Name != m.pvc.Spec.VolumeName {
		return volume.ErrRefused.Errorf("PV %s is not bound to claim %s", m.source.Name, m.PVC)
	}
	return nil
}

// plan returns the PV that the PVC is to have, or why it cannot.
func (m *move) plan(ctx context.Context) (*corev1.PersistentVolume, error) {
	if m.source.Spec.CSI == nil {
		return nil, checkKind(m.source)
	}
	withPalisade := m.source.Spec.CSI.Driver == m.Driver
	switch {
	case !withPalisade && m.source.Annotations[originAnnotation] != "":
		return nil, volume.ErrRefused.Errorf("PV %s was adopted by the driver %s: give that as --driver-name",
			m.source.Name, m.source.Spec.CSI.Driver)
	case withPalisade && m.Undo:
		return m.planUndo(ctx)
	case !withPalisade && !m.Undo:
		return m.planAdoption(ctx)
	}
	// The source has the wanted driver. An interrupted run may have deleted it, so it may have to be created again.
	return replacementPV(m.source), nil
}

func (m *move) planAdoption(ctx context.Context) (*corev1.PersistentVolume, error) {
	if err := checkKind(m.source); err != nil {
		return nil, err
	}
	target, err := adoptedPV(m.source, m.Driver)
	if err != nil {
		return nil, err
	}
	if err := m.checkNodes(ctx, target); err != nil {
		return nil, err
	}
	if err := m.checkPVC(ctx); err != nil {
		return nil, err
	}
	key, err := m.storage.checkAdoptable(ctx, target)
	if err == nil && key.Type != "" {
		err = m.keepSecret(ctx, target, key)
	}
	return target, err
}

// keepSecret has the PV of an encrypted volume bring the passphrase to the node, and tries that where it can.
func (m *move) keepSecret(ctx context.Context, target *corev1.PersistentVolume, key lockedKey) error {
	const advice = "name the Secret that has its " + volume.PassphraseEntry + " with --secret"
	secret := cmp.Or(m.Secret, m.source.Spec.CSI.NodeStageSecretRef)
	if secret == nil {
		return volume.ErrRefused.Errorf("it is encrypted, and its PV has no node-stage Secret: %s", advice)
	}
	target.Spec.CSI.NodeStageSecretRef, target.Spec.CSI.NodePublishSecretRef = secret, secret
	name := types.NamespacedName{Namespace: secret.Namespace, Name: secret.Name}
	entries, err := m.Kubernetes.ReadSecret(ctx, name)
	if entries[volume.PassphraseEntry] != "" && ceph.Secrets(entries).ForLogin() != nil {
		m.Warn(fmt.Sprintf("Secret %s has a key for Ceph too, so nodes will use that for this volume: "+
			"for them to use their own, name a Secret that has only the passphrase with --secret", name))
	}
	switch passphrase := volume.Passphrase(entries[volume.PassphraseEntry]); {
	case apierrors.IsForbidden(err):
		m.Warn(fmt.Sprintf("could not check the passphrase in Secret %s: %v", name, err))
		return nil
	case err != nil:
		return fmt.Errorf("read Secret %s: %w", name, err)
	case passphrase == "":
		return volume.ErrRefused.Errorf("it is encrypted, and Secret %s has no passphrase: %s", name, advice)
	default:
		_, err = UnwrapKey(key.CephCSIKey, key.stored, passphrase, volume.Passphrase(entries[volume.PreviousPassphraseEntry]))
		return err
	}
}

func (m *move) planUndo(ctx context.Context) (*corev1.PersistentVolume, error) {
	target, err := originalPV(m.source)
	if err != nil {
		return nil, err
	}
	if err := m.checkPVC(ctx); err != nil {
		return nil, err
	}
	return target, m.storage.checkReturnable(ctx, target)
}

// checkPVC refuses a PVC that is in use, or that its driver is in the middle of changing.
func (m *move) checkPVC(ctx context.Context) error {
	if m.live == nil {
		// Nothing can attach a PV that is gone, and a pod that waits for it must not keep it from coming back.
		return nil
	}
	if err := m.checkIdle(ctx); err != nil {
		return err
	}
	switch {
	case m.pvc.DeletionTimestamp != nil:
		return volume.ErrRefused.Errorf("it is being deleted")
	case m.pvc.Spec.Resources.Requests.Storage().Cmp(*m.source.Spec.Capacity.Storage()) > 0:
		return volume.ErrRefused.Errorf("it is being grown: try again once PV %s has its new size", m.source.Name)
	}
	return nil
}

// checkIdle refuses a PVC that a pod uses, or whose volume is attached.
func (m *move) checkIdle(ctx context.Context) error {
	pods, err := m.Kubernetes.PodsUsing(ctx, m.pvc.Namespace, m.pvc.Name)
	if err != nil {
		return fmt.Errorf("list the pods: %w", err)
	}
	if len(pods) > 0 {
		return volume.ErrRefused.Errorf("it is still being used by pod %s: scale its workload down first", pods[0].Name)
	}
	attachments, err := m.Kubernetes.Attachments(ctx)
	if err != nil {
		return fmt.Errorf("list the volume attachments: %w", err)
	}
	for _, attachment := range attachments {
		if name := attachment.Spec.Source.PersistentVolumeName; name != nil && *name == m.pvc.Spec.VolumeName {
			return volume.ErrRefused.Errorf(
				"it is still attached to node %q: try again once VolumeAttachment %s is gone",
				attachment.Spec.NodeName, attachment.Name)
		}
	}
	return nil
}

// checkNodes refuses a PV that no node with Palisade's plugin could mount.
func (m *move) checkNodes(ctx context.Context, pv *corev1.PersistentVolume) error {
	nodes, err := m.Kubernetes.Nodes(ctx)
	if err != nil {
		return fmt.Errorf("list the nodes: %w", err)
	}
	reported := func(label string) bool {
		return slices.ContainsFunc(nodes, func(node *corev1.Node) bool { return node.Labels[label] != "" })
	}
	if !reported(topologyPrefix(m.Driver) + volume.CephDomain) {
		return volume.ErrRefused.Errorf(
			"no node runs a driver named %s: install Palisade first, or give its --driver-name", m.Driver)
	}
	for _, requirement := range nodeRequirements(pv) {
		domain, isTopology := strings.CutPrefix(requirement.Key, topologyPrefix(m.Driver))
		if isTopology && !reported(requirement.Key) {
			return volume.ErrRefused.Errorf("PV %s is pinned by %s, which Palisade's nodes do not report: "+
				"add that label to the chart's domainLabels", pv.Name, domain)
		}
	}
	return nil
}
