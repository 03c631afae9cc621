package cephcsi

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/ceph"
)

const bindPoll = 250 * time.Millisecond

// Kubernetes is what a move needs of the API server. Its errors are the API server's own.
type Kubernetes interface {
	PVC(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error)
	PV(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	// PodsUsing returns the pods that mount the PVC and have not ended.
	PodsUsing(ctx context.Context, namespace, pvc string) ([]*corev1.Pod, error)
	Attachments(ctx context.Context) ([]*storagev1.VolumeAttachment, error)
	Nodes(ctx context.Context) ([]*corev1.Node, error)
	ReadSecret(ctx context.Context, name types.NamespacedName) (map[string]string, error)

	// The next three go by the PV's UID, so they never reach a later PV of the same name.
	SetReclaimPolicy(context.Context, *corev1.PersistentVolume, corev1.PersistentVolumeReclaimPolicy) error
	DeletePV(context.Context, *corev1.PersistentVolume) error
	DropFinalizers(context.Context, *corev1.PersistentVolume) error

	CreatePV(context.Context, *corev1.PersistentVolume) error
	RecordEvent(ctx context.Context, pvc *corev1.PersistentVolumeClaim, reason, message string) error
}

// Adopter moves PVCs from ceph-csi to Palisade, or back, and copies no data.
//
// A PV's driver cannot change, so the PV is replaced by one of the same name and handle, and the PVC stays as it is.
// Meanwhile a copy of the PV is kept in Ceph, from which a later run can go on in either direction.
type Adopter struct {
	Kubernetes Kubernetes
	Ceph       *ceph.Client
	// Driver is Palisade's name.
	Driver string
	// Timeout bounds the checks, and then the move. Kubernetes may take 15 s to bind a PVC that has lost its PV.
	Timeout time.Duration
	// Warn is told of failures that do not stop the move.
	Warn func(message string)
}

// AdoptRequest asks for one PVC to be moved.
type AdoptRequest struct {
	// PVC is NAMESPACE/NAME.
	PVC          string
	Undo, DryRun bool
	// Secret, if set, has an encrypted volume's passphrase, in place of the PV's node-stage Secret.
	Secret *corev1.SecretReference
}

// Adoption is what a move did or, in a dry run, would do.
type Adoption struct {
	PVC    string `json:"claim"`
	PV     string `json:"pv"`
	Handle string `json:"handle"`
	From   string `json:"from"`
	To     string `json:"to"`
	// Resumed is set where an earlier run was interrupted.
	Resumed bool `json:"resumed"`
	DryRun  bool `json:"dryRun"`
}

func (a Adoption) String() string {
	const dryRun = "This is a dry run: nothing was changed.\n"
	subject := fmt.Sprintf("Claim %s (PV %s, handle %s)", a.PVC, a.PV, a.Handle)
	if a.Resumed {
		subject = "An earlier move of this claim was interrupted.\n" + subject
	}
	switch {
	case a.DryRun && a.From != a.To:
		return fmt.Sprintf("%s would move from %s to %s.\n", subject, a.From, a.To) + dryRun
	case a.DryRun && a.Resumed:
		return fmt.Sprintf("%s would be left with %s.\n", subject, a.To) + dryRun
	case a.From != a.To:
		return fmt.Sprintf("%s has moved from %s to %s.\n", subject, a.From, a.To)
	case a.Resumed:
		return fmt.Sprintf("%s is now with %s.\n", subject, a.To)
	}
	return fmt.Sprintf("%s is already with %s.\n", subject, a.To)
}

// Adopt moves a PVC. Wherever it stops, nothing is lost: the same request again finishes the move, and one with
// the other Undo takes it back.
func (a Adopter) Adopt(ctx context.Context, request AdoptRequest) (Adoption, error) {
	m := &move{Adopter: a, AdoptRequest: request, storage: &cephStorage{client: a.Ceph}}
	return m.run(ctx)
}

// move is one run of Adopt.
type move struct {
	Adopter
	AdoptRequest
	storage moveStorage

	pvc *corev1.PersistentVolumeClaim
	// live is the PV in Kubernetes, and saved is the copy that an interrupted run left in Ceph. Either may be nil.
	live, saved *corev1.PersistentVolume
	// source is the PV that the PVC is moving from.
	source *corev1.PersistentVolume
}

func (m *move) run(ctx context.Context) (Adoption, error) {
	checking, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	if err := m.read(checking); err != nil {
		return Adoption{}, err
	}
	if err := m.pickSource(); err != nil {
		return Adoption{}, err
	}
	target, err := m.plan(checking)
	if err != nil {
		return Adoption{}, fmt.Errorf("not moving claim %s: %w", m.PVC, err)
	}
	adoption := Adoption{
		PVC: m.PVC, PV: target.Name, Handle: target.Spec.CSI.VolumeHandle,
		From: m.source.Spec.CSI.Driver, To: target.Spec.CSI.Driver, Resumed: m.saved != nil, DryRun: m.DryRun,
	}
	if m.DryRun || adoption.From == adoption.To && !adoption.Resumed {
		return adoption, nil
	}

	moving, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	if err := m.apply(moving, target); err != nil {
		return Adoption{}, fmt.Errorf(`%w; the data is safe: run "palisade adopt %s" again to have the claim `+
			"with Palisade, or with --undo for ceph-csi", err, m.PVC)
	}
	// While the PVC had no PV, Kubernetes wrote the Event "Data on the volume is lost!"
	message := fmt.Sprintf(`"palisade adopt" replaced PV %s, and %s now serves it. `+
		"No data was lost, whatever ClaimLost says", adoption.PV, adoption.To)
	if err := m.Kubernetes.RecordEvent(moving, m.pvc, "VolumeMoved", message); err != nil {
		m.Warn(fmt.Sprintf("could not note the move in the claim's Events: %v", err))
	}
	return adoption, nil
}

func (m *move) apply(ctx context.Context, target *corev1.PersistentVolume) error {
	if err := m.replacePV(ctx, target); err != nil {
		return err
	}
	if err := m.awaitBound(ctx, target); err != nil {
		return err
	}
	return m.storage.finish(ctx, target, m.Undo)
}

func (m *move) replacePV(ctx context.Context, target *corev1.PersistentVolume) error {
	if m.live == nil {
		return m.Kubernetes.CreatePV(ctx, target)
	}
	if m.live.DeletionTimestamp == nil && m.live.Spec.CSI.Driver == target.Spec.CSI.Driver {
		// The PV is already the right one, but an interrupted run may have set it to Retain.
		return m.Kubernetes.SetReclaimPolicy(ctx, m.live, target.Spec.PersistentVolumeReclaimPolicy)
	}
	if err := m.removePV(ctx); err != nil {
		return err
	}
	return m.Kubernetes.CreatePV(ctx, target)
}

// removePV takes the live PV away, and leaves its data alone.
func (m *move) removePV(ctx context.Context) error {
	if err := m.storage.savePV(ctx, m.source); err != nil {
		return fmt.Errorf("keep a copy of PV %s: %w", m.live.Name, err)
	}
	if err := m.Kubernetes.SetReclaimPolicy(ctx, m.live, corev1.PersistentVolumeReclaimRetain); err != nil {
		return fmt.Errorf("retain PV %s: %w", m.live.Name, err)
	}
	if err := m.Kubernetes.DeletePV(ctx, m.live); err != nil {
		return fmt.Errorf("delete PV %s: %w", m.live.Name, err)
	}
	// A pod may have started since the first check. None can after this one: a deleted PV is never attached.
	if err := m.checkIdle(ctx); err != nil {
		return fmt.Errorf("claim %s: %w", m.PVC, err)
	}
	if err := m.Kubernetes.DropFinalizers(ctx, m.live); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the finalizers of PV %s: %w", m.live.Name, err)
	}
	return nil
}

func (m *move) awaitBound(ctx context.Context, target *corev1.PersistentVolume) error {
	err := wait.PollUntilContextCancel(ctx, bindPoll, true, func(ctx context.Context) (bool, error) {
		// Look at the PV first. Until it is bound, a PVC that says Bound may still mean the old PV.
		pv, err := m.Kubernetes.PV(ctx, target.Name)
		if err != nil || pv.Status.Phase != corev1.VolumeBound {
			return false, err
		}
		pvc, err := m.Kubernetes.PVC(ctx, m.pvc.Namespace, m.pvc.Name)
		return err == nil && pvc.Status.Phase == corev1.ClaimBound, err
	})
	if err != nil {
		return fmt.Errorf("wait for claim %s to be bound again: %w", m.PVC, err)
	}
	return nil
}
