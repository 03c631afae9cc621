package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	volumekeys "github.com/palisade-csi/palisade/internal/keys"
	"github.com/palisade-csi/palisade/internal/volume"
)

func (a *Admin) readKey(ctx context.Context, e entry) (volumekeys.Locked, error) {
	return ask(ctx, a, func(s *ceph.Session) (volumekeys.Locked, error) {
		v, err := e.open(s)
		if err != nil {
			return volumekeys.Locked{}, err
		}
		return volumekeys.Read(v)
	})
}

// ExportedKey is what cryptsetup needs to open a volume's image, or any of its snapshots.
type ExportedKey struct {
	Names
	Key volume.Passphrase `json:"key"`
}

// ExportKey unwraps a volume's key.
func (a *Admin) ExportKey(ctx context.Context, name string, source KeySource) (ExportedKey, error) {
	secret, err := source.read(ctx, a)
	if err != nil {
		return ExportedKey{}, err
	}
	e, err := a.findReadable(ctx, name, false)
	if err != nil {
		return ExportedKey{}, err
	}
	exported := ExportedKey{Names: e.Names}
	locked, err := a.readKey(ctx, e)
	if err == nil {
		exported.Key, err = source.wrapper().Unlock(ctx, locked, secret)
	}
	if err != nil {
		return exported, fmt.Errorf("volume %s: %w", e.title(), explainMissingSecret(err))
	}
	return exported, nil
}

// Rotation says which keys to wrap anew, and with what.
type Rotation struct {
	// Volumes limits it to those of these names.
	Volumes []string
	// FromKMS and ToKMS are encryptionKMSIDs.
	FromKMS, ToKMS string
}

// RotateKeys plans to wrap anew each key that the old KMS or passphrase has wrapped. The data is not touched.
func (a *Admin) RotateKeys(ctx context.Context, rotation Rotation, source KeySource) (*Plan, error) {
	r := rotator{Admin: a, plan: newPlan(), wrapper: source.wrapper(), named: len(rotation.Volumes) > 0}
	var fromErr, toErr, secretErr error
	r.from, fromErr = r.wrapper.KMSFile.Resolve(rotation.FromKMS)
	r.to, toErr = r.wrapper.KMSFile.Resolve(cmp.Or(rotation.ToKMS, rotation.FromKMS))
	r.secret, secretErr = source.read(ctx, a)
	if err := cmp.Or(fromErr, toErr, secretErr); err != nil {
		return nil, err
	}
	needsToken := r.from != r.to && r.to != "" && !r.wrapper.KMSFile.HasRole(r.to)
	switch {
	case (r.from == "" || r.to == "") && r.secret.Passphrase == "":
		return nil, errNoSecret
	case needsToken && r.secret.VaultToken == "":
		return nil, volume.ErrRefused.Errorf("the KMS %q has no vaultRole, so nodes need a %s: "+
			"put one into the volumes' Secret, and name that with --secret", r.to, volume.VaultTokenEntry)
	}
	r.nodesNeedSecret = r.to == "" || needsToken
	r.secretRef, _ = a.secretRef(source.Secret) // read has checked it
	hadKubernetes := a.Kube != nil
	entries, err := r.volumesNamed(ctx, rotation.Volumes)
	if err != nil {
		return nil, err
	}
	if hadKubernetes && a.Kube == nil && r.nodesNeedSecret {
		return nil, volume.ErrUnavailable.Errorf("without the PVs it is not known which Secret each volume's node gets")
	}
	for _, e := range entries {
		if err := r.consider(ctx, e); err != nil {
			return nil, fmt.Errorf("volume %s: %w", e.title(), err)
		}
	}
	return r.finish()
}

// rotator makes the plan of one rotation.
type rotator struct {
	*Admin
	plan     *Plan
	wrapper  *volumekeys.Wrapper
	secret   volumekeys.Secret
	from, to string
	// nodesNeedSecret is set if the result unwraps only with the operator's Secret, which secretRef may name.
	nodesNeedSecret bool
	secretRef       *corev1.SecretReference
	// named is set if the operator has named each volume, and so expects each to be rotated.
	named bool
	// current counts the keys that need nothing, and passedOver says why the last key that is not to change stays.
	current    int
	passedOver error
}

func (r *rotator) volumesNamed(ctx context.Context, names []string) (entries []entry, _ error) {
	if len(names) == 0 {
		all, err := r.volumes(ctx)
		for _, e := range all {
			if e.rec == nil && !e.at.OnCephFS() {
				r.leaveOut(e, e.problem)
			} else if e.rec != nil && e.rec.Spec.Encrypted() && !slices.ContainsFunc(entries, e.sameImage) {
				entries = append(entries, e)
			}
		}
		return entries, err
	}
	for _, name := range names {
		e, err := r.findReadable(ctx, name, false)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(entries, e.sameImage) {
			entries = append(entries, e)
		}
	}
	return entries, nil
}

// leaveOut has the command fail once it has done the rest, so that nobody takes the old passphrase for unused.
func (r *rotator) leaveOut(e entry, reason error) {
	problem := fmt.Errorf("volume %s was left out, so keep the old passphrase or key: %w", e.title(), reason)
	r.plan.Warnings = append(r.plan.Warnings, problem.Error())
	r.plan.incomplete = errors.Join(r.plan.incomplete, problem)
}

var (
	errCephCSIsKey = volume.ErrRefused.Errorf("its key is in the form of ceph-csi, which must be able to take it back")
	errNoKeyYet    = volume.ErrRefused.Errorf("it has no key until it is first staged, and gets that as its class says")
)

// lacksSecret reports whether the volume's node would not be given the Secret that it is going to need.
func (r *rotator) lacksSecret(e entry) bool {
	return r.nodesNeedSecret && e.hasPV && (e.stageSecret.Name == "" || r.secretRef != nil && e.stageSecret != *r.secretRef)
}

func (r *rotator) passOver(e entry) {
	reason := volume.ErrRefused.Errorf("its PV does not name that Secret, so no node could unwrap its key")
	if r.from != r.to || r.named { // the operator expects it to change
		r.leaveOut(e, reason)
		return
	}
	r.passedOver = fmt.Errorf("volume %s keeps its passphrase: %w", e.title(), reason)
	r.plan.Warnings = append(r.plan.Warnings, r.passedOver.Error())
}

func (r *rotator) consider(ctx context.Context, e entry) error {
	locked, err := r.readKey(ctx, e)
	switch {
	case errors.Is(err, volume.ErrNotFound): // it has been purged meanwhile
		return nil
	case err != nil:
		r.leaveOut(e, err)
		return nil
	case locked.NeedsKey():
		if locked.Encryption.KMS == r.from && r.from != r.to && !e.deleted() {
			r.leaveOut(e, errNoKeyYet)
		}
		return nil
	case locked.Key.KMS == r.to && r.from != r.to: // an earlier run has moved it
		r.current++
		return nil
	case locked.Key.KMS != r.from && r.named:
		return volume.ErrRefused.Errorf("its key is wrapped by %s: give that as --from-kms", volume.DescribeKMS(locked.Key.KMS))
	case locked.Key.KMS != r.from:
		return nil
	case r.lacksSecret(e):
		r.passOver(e)
		return nil
	case locked.IsCephCSIs():
		if r.secret.Previous != "" || r.named || r.from != r.to {
			r.leaveOut(e, errCephCSIsKey)
		}
		return nil
	}
	return r.rewrap(ctx, e, locked)
}

func (r *rotator) rewrap(ctx context.Context, e entry, locked volumekeys.Locked) error {
	wrapped, differs, err := r.wrapper.Rewrap(ctx, locked, r.to, r.secret)
	switch {
	case errors.Is(err, volume.ErrRefused) && !r.named:
		r.leaveOut(e, err)
	case err != nil:
		return err
	case !differs:
		r.current++
	default:
		description := fmt.Sprintf("wrap the key of volume %s and its snapshots anew, with %s",
			e.title(), volume.DescribeKMS(r.to))
		r.plan.add(Step{Action: "rewrap", Volume: e.ID, Description: description}, func(s *ceph.Session) error {
			v, err := e.open(s)
			if err == nil {
				err = v.ReplaceWrappedKey(locked.Key, wrapped)
			}
			if errors.Is(err, volume.ErrConflict) {
				return volume.ErrBusy.Errorf("the key of volume %s changed after the plan was made", e.title())
			}
			return err
		})
	}
	return nil
}

func (r *rotator) finish() (*Plan, error) {
	if problem := cmp.Or(r.plan.incomplete, r.passedOver); problem != nil && r.current+len(r.plan.Steps) == 0 {
		return nil, problem
	}
	if len(r.plan.Steps) > 0 {
		r.plan.Notes = []string{"A copy that was being made meanwhile may have the old wrapping. " +
			"Run this again until there is nothing to do, and only then retire the old passphrase or key."}
	}
	return r.plan, nil
}
