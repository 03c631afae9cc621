// Package adopt moves one claim from ceph-csi to Palisade, or back, and copies no data.
//
// A PV's driver cannot change, so the PV is replaced by one of the same name and handle, while the claim stays as
// it is. For as long as that takes, a copy of the PV is kept in Ceph, from which a later run goes on in either
// direction. It is not kept on the claim, where whoever may edit the claim could have any PV created.
package adopt

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const bindPoll = 250 * time.Millisecond

// saved is by the claim's UID: the PV as it was when its move began.
var saved = state.NewTable[*corev1.PersistentVolume](state.AdoptionsObject)

// Order asks for a claim to be moved.
type Order struct {
	Kube *kube.Client
	Ceph *ceph.Client
	// Driver is Palisade's name, and Claim is NAMESPACE/NAME.
	Driver, Claim string
	Undo, DryRun  bool
	// Timeout bounds the checks, and then the move. Kubernetes looks at a claim that has lost its PV only every 15 s.
	Timeout time.Duration
	// Warn, which may be nil, hears of what the move can do without.
	Warn func(message string)
}

// Outcome is what was done, or with DryRun what would be.
type Outcome struct {
	Claim  string `json:"claim"`
	PV     string `json:"pv"`
	Handle string `json:"handle"`
	From   string `json:"from"`
	To     string `json:"to"`
	// Resumed is set where an earlier run was interrupted.
	Resumed bool `json:"resumed"`
	DryRun  bool `json:"dryRun"`
}

func (o Outcome) String() string {
	var resumed string
	if o.Resumed {
		resumed = "An earlier move of this claim was interrupted.\n"
	}
	claim := fmt.Sprintf("Claim %s (PV %s, handle %s)", o.Claim, o.PV, o.Handle)
	switch {
	case o.DryRun && o.From != o.To:
		return fmt.Sprintf("%s%s would move from %s to %s.\nThis is a dry run: nothing was changed.\n", resumed, claim, o.From, o.To)
	case o.DryRun && o.Resumed:
		return fmt.Sprintf("%s%s would be left with %s.\nThis is a dry run: nothing was changed.\n", resumed, claim, o.To)
	case o.From != o.To:
		return fmt.Sprintf("%s%s has moved from %s to %s.\n", resumed, claim, o.From, o.To)
	case o.Resumed:
		return fmt.Sprintf("%s%s is now with %s.\n", resumed, claim, o.To)
	}
	return fmt.Sprintf("%s is already with %s.\n", claim, o.To)
}

type move struct {
	Order
	claim *corev1.PersistentVolumeClaim
	row   state.Row[*corev1.PersistentVolume]
	// live is the PV in Kubernetes, or nil. Source is the PV that the claim is moving from.
	live, source *corev1.PersistentVolume
}

// Run moves the claim. Wherever it stops, nothing is lost, and running it again finishes the move or, with the other Undo, takes it back.
func Run(ctx context.Context, order Order) (Outcome, error) {
	m := &move{Order: order}
	checking, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	if err := m.read(checking); err != nil {
		return Outcome{}, err
	}
	target, err := m.plan(checking)
	if err != nil {
		return Outcome{}, fmt.Errorf("not moving claim %s: %w", m.Claim, err)
	}
	outcome := Outcome{
		Claim: m.Claim, PV: target.Name, Handle: target.Spec.CSI.VolumeHandle,
		From: m.source.Spec.CSI.Driver, To: target.Spec.CSI.Driver, Resumed: m.row.Exists(), DryRun: m.DryRun,
	}
	if m.DryRun || outcome.From == outcome.To && !outcome.Resumed {
		return outcome, nil
	}
	moving, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	if err := m.apply(moving, target); err != nil {
		return Outcome{}, fmt.Errorf(`%w; the data is safe: run "palisade adopt %s" again to have the claim with Palisade, or with --undo for ceph-csi`, err, m.Claim)
	}
	m.announce(moving, outcome)
	return outcome, nil
}

// announce answers the Event that Kubernetes wrote while the claim had no PV: "Data on the volume is lost!"
func (m *move) announce(ctx context.Context, outcome Outcome) {
	err := m.Kube.RecordNow(ctx, m.Driver, kube.Event{
		About: kube.Refer(m.claim), Reason: "VolumeMoved",
		Message: fmt.Sprintf(`"palisade adopt" replaced PV %s, and %s now serves it. `+
			"No data was lost, whatever ClaimLost says", outcome.PV, outcome.To),
	})
	if err != nil && m.Warn != nil {
		m.Warn(fmt.Sprintf("could not note the move in the claim's Events: %v", err))
	}
}

func (m *move) inCeph(ctx context.Context, work func(*ceph.Session) error) error {
	return ceph.Do(ctx, m.Ceph, nil, work)
}

// read finds out how far the claim has come.
func (m *move) read(ctx context.Context) (err error) {
	namespace, name, _ := strings.Cut(m.Claim, "/")
	if len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return volume.ErrInvalid.Errorf("the claim is %.128q: name it as NAMESPACE/CLAIM", m.Claim)
	}
	if m.claim, err = m.Kube.Claims.In(namespace).Get(ctx, name); apierrors.IsNotFound(err) {
		return volume.ErrNotFound.Errorf("claim %s does not exist", m.Claim)
	} else if err != nil {
		return fmt.Errorf("read claim %s: %w", m.Claim, err)
	}
	if m.claim.Spec.VolumeName == "" {
		return volume.ErrRefused.Errorf("claim %s has no volume yet", m.Claim)
	}
	if m.live, err = m.Kube.Volumes.Get(ctx, m.claim.Spec.VolumeName); apierrors.IsNotFound(err) {
		m.live = nil
	} else if err != nil {
		return fmt.Errorf("read PV %s: %w", m.claim.Spec.VolumeName, err)
	}
	if err := m.inCeph(ctx, func(s *ceph.Session) (err error) { m.row, err = saved.Get(s, string(m.claim.UID)); return err }); err != nil {
		return err
	}
	return m.pickSource()
}

func (m *move) pickSource() error {
	switch copied := m.row.Value; {
	case m.live == nil && copied == nil:
		return volume.ErrNotFound.Errorf("claim %s has lost PV %s, and not in a move that this state pool knows of", m.Claim, m.claim.Spec.VolumeName)
	case m.live == nil:
		m.source = copied
	case copied != nil && copied.UID == m.live.UID:
		m.source = m.live.DeepCopy()
		m.source.Spec.PersistentVolumeReclaimPolicy = copied.Spec.PersistentVolumeReclaimPolicy
	case m.live.DeletionTimestamp != nil:
		return volume.ErrRefused.Errorf("PV %s is being deleted", m.live.Name)
	default:
		m.source = m.live
	}
	if bound := m.source.Spec.ClaimRef; bound == nil || bound.UID != m.claim.UID || m.source.Name != m.claim.Spec.VolumeName {
		return volume.ErrRefused.Errorf("PV %s is not bound to claim %s", m.source.Name, m.Claim)
	}
	if m.source.Spec.CSI == nil {
		return fmt.Errorf("not moving claim %s: %w", m.Claim, checkKind(m.source))
	}
	return nil
}

// plan returns the PV that the claim is to have, or why it cannot.
func (m *move) plan(ctx context.Context) (target *corev1.PersistentVolume, err error) {
	check := checkAdoptable
	switch ours := m.source.Spec.CSI.Driver == m.Driver; {
	case !ours && m.source.Annotations[originAnnotation] != "":
		return nil, volume.ErrRefused.Errorf("PV %s was adopted by the driver %s: give that as --driver-name", m.source.Name, m.source.Spec.CSI.Driver)
	case ours != m.Undo:
		return successor(m.source), nil
	case m.Undo:
		check = checkReturnable
		target, err = givenBack(m.source)
	default:
		if err = checkKind(m.source); err == nil {
			target, err = adopted(m.source, m.Driver)
		}
		if err == nil {
			err = m.checkNodes(ctx, target)
		}
	}
	// With the PV gone nothing can attach it, and a pod that waits for it must not hold up its return.
	if err == nil && m.live != nil {
		if err = m.checkIdle(ctx); err == nil {
			err = m.checkSettled(m.source)
		}
	}
	if err != nil {
		return nil, err
	}
	return target, m.inCeph(ctx, func(s *ceph.Session) error { return check(s, target) })
}

func (m *move) apply(ctx context.Context, target *corev1.PersistentVolume) (err error) {
	if m.live != nil && m.live.DeletionTimestamp == nil && m.live.Spec.CSI.Driver == target.Spec.CSI.Driver {
		err = m.Kube.SetReclaimPolicy(ctx, m.live, target.Spec.PersistentVolumeReclaimPolicy)
	} else if err = m.remove(ctx); err == nil {
		err = m.Kube.Volumes.Create(ctx, target)
	}
	if err == nil {
		err = m.awaitBound(ctx, target)
	}
	if err != nil {
		return err
	}
	return m.inCeph(ctx, func(s *ceph.Session) error {
		v, err := cephcsi.Find(s, target.Spec.CSI.VolumeHandle, target.Spec.CSI.VolumeAttributes)
		if err == nil && m.Undo {
			err = v.Disown()
		} else if err == nil {
			err = v.Bind()
		}
		if err != nil && !errors.Is(err, volume.ErrNotFound) {
			return err
		}
		return saved.Drop(s, m.row)
	})
}

// remove takes the claim's PV away, and leaves its image alone.
func (m *move) remove(ctx context.Context) error {
	if m.live == nil {
		return nil
	}
	row, err := ceph.Run(ctx, m.Ceph, nil, func(s *ceph.Session) (state.Row[*corev1.PersistentVolume], error) {
		return saved.Replace(s, m.row, m.source)
	})
	if err != nil {
		return fmt.Errorf("keep a copy of PV %s: %w", m.live.Name, err)
	}
	m.row = row
	if err := m.Kube.SetReclaimPolicy(ctx, m.live, corev1.PersistentVolumeReclaimRetain); err != nil {
		return fmt.Errorf("retain PV %s: %w", m.live.Name, err)
	}
	if err := m.Kube.Volumes.ForceDelete(ctx, m.live); err != nil {
		return fmt.Errorf("delete PV %s: %w", m.live.Name, err)
	}
	// Its finalizers keep it, and no attacher attaches a deleted PV. So this check, unlike the first, stays true.
	if err := m.checkIdle(ctx); err != nil {
		return fmt.Errorf("claim %s: %w", m.Claim, err)
	}
	if err := m.Kube.DropFinalizers(ctx, m.live); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the finalizers of PV %s: %w", m.live.Name, err)
	}
	return nil
}

func (m *move) awaitBound(ctx context.Context, target *corev1.PersistentVolume) error {
	err := wait.PollUntilContextCancel(ctx, bindPoll, true, func(ctx context.Context) (bool, error) {
		// The PV first: until Kubernetes has seen that one, the claim may only not have noticed its loss.
		pv, err := m.Kube.Volumes.Get(ctx, target.Name)
		if err != nil || pv.Status.Phase != corev1.VolumeBound {
			return false, err
		}
		claim, err := m.Kube.Claims.In(m.claim.Namespace).Get(ctx, m.claim.Name)
		return err == nil && claim.Status.Phase == corev1.ClaimBound, err
	})
	if err != nil {
		return fmt.Errorf("wait for claim %s to be bound again: %w", m.Claim, err)
	}
	return nil
}
