package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/state/lease"
	"github.com/palisade-csi/palisade/internal/volume"
)

// UndeleteOptions hold what a deleted volume's record does not say about its new PV. Each field may be empty.
type UndeleteOptions struct {
	// Image is another name for the image.
	Image        string
	StorageClass string
	AccessMode   corev1.PersistentVolumeAccessMode
	Block        bool
	// Secret is [NAMESPACE/]NAME of the Secret with an encrypted volume's passphrase or token.
	Secret string
}

var accessModes = []corev1.PersistentVolumeAccessMode{
	corev1.ReadWriteOnce, corev1.ReadWriteOncePod, corev1.ReadOnlyMany, corev1.ReadWriteMany,
}

// Check refuses settings that Ceph or Kubernetes would.
func (o UndeleteOptions) Check() error {
	switch {
	case o.AccessMode != "" && !slices.Contains(accessModes, o.AccessMode):
		return volume.ErrInvalid.Errorf("--access-mode is %.32q: allowed are %v", o.AccessMode, accessModes)
	case o.StorageClass != "" && len(validation.IsDNS1123Subdomain(o.StorageClass)) > 0:
		return volume.ErrInvalid.Errorf("--storage-class is %.64q, which cannot be the name of a StorageClass",
			o.StorageClass)
	case o.Image != "":
		return volume.CheckWord("--image", o.Image)
	}
	return nil
}

// Undelete plans to bring back a deleted volume, and describes it as a PV.
func (a *Admin) Undelete(ctx context.Context, name string, options UndeleteOptions) (*Plan, error) {
	e, err := a.findReadable(ctx, name, true)
	if err != nil {
		return nil, err
	}
	if e.at.OnCephFS() {
		return a.undeleteSubvolume(ctx, e, options)
	}
	if options.AccessMode == corev1.ReadWriteMany && !e.rec.Spec.Shared {
		return nil, volume.ErrInvalid.Errorf("--access-mode is ReadWriteMany, which volume %s was not created as",
			e.title())
	}
	secret, err := a.secretRef(options.Secret)
	if err != nil {
		return nil, err
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		v, err := e.open(s)
		if err != nil {
			return nil, err
		}
		image, inPlace, err := rbdbackend.NameToRestore(v, e.rec, options.Image)
		if err != nil {
			return nil, err
		}
		plan := a.planPV(e, image, options)
		if plan.PersistentVolume != nil && e.rec.Spec.Encrypted() {
			nameSecret(plan, secret)
		}
		if inPlace && !e.deleted() {
			plan.Warnings = append(plan.Warnings, fmt.Sprintf("volume %s is not deleted", e.title()))
			return plan, nil
		}
		description := fmt.Sprintf("bring back volume %s from the trash as image %s/%s", e.title(), e.Pool, image)
		if inPlace {
			description = fmt.Sprintf("bring back volume %s, whose image is already out of the trash as %s/%s",
				e, e.Pool, image)
		}
		undelete := func(f *fencing.Fencer, v *state.Volume) error {
			leases := &lease.Keeper{Client: a.Ceph, Fencer: f}
			backend := rbdbackend.New(rbdbackend.Config{Fencer: f, Leases: leases, Jobs: jobs.NewQueue(a.Ceph)})
			return backend.Undelete(v, image)
		}
		plan.add(Step{Action: "undelete", Volume: e.ID, Description: description}, withFencer(e, undelete))
		return plan, nil
	})
}

// planPV returns a plan with no steps yet, and the volume's PV unless Kubernetes has it.
func (a *Admin) planPV(e entry, image string, options UndeleteOptions) *Plan {
	plan := newPlan()
	if e.hasPV && !e.deleted() {
		plan.Notes = []string{fmt.Sprintf("The volume's PV, %s, still exists.", e.PV)}
		return plan
	}
	plan.PersistentVolume = undeletedPV(e, image, a.DriverName, options)
	plan.Notes = []string{"Unless the volume has a PV, apply this one and create its claim again. " +
		"Its policy is Retain, so deleting that claim keeps the data."}
	return plan
}

// nameSecret has an encrypted volume's PV bring its Secret to the node. The record does not know which that was.
func nameSecret(plan *Plan, secret *corev1.SecretReference) {
	source := plan.PersistentVolume.Spec.CSI
	source.NodeStageSecretRef, source.NodePublishSecretRef = secret, secret
	if secret == nil {
		plan.Warnings = append(plan.Warnings, "the volume is encrypted: unless nodes log in to its Vault by themselves, "+
			"name the Secret with its passphrase or token with --secret, as a PV cannot be changed")
	}
}

func undeletedPV(e entry, image, driver string, options UndeleteOptions) *corev1.PersistentVolume {
	spec := e.rec.Spec
	name, access, mode := e.PV, usualAccess(spec), corev1.PersistentVolumeFilesystem
	if image != spec.Image { // a new volume that took the image's name has the PV's name too
		name = image
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		name = "palisade-" + e.at.Image
	}
	attributes := map[string]string{"pool": e.Pool, "imageName": image}
	if spec.OnCephFS() {
		attributes = subvolumeAttributes(e)
		spec.Size = cmp.Or(spec.Size, volume.DefaultSize) // a folder may have no quota, and a PV needs a size
	} else if spec.Shared || options.Block {
		mode = corev1.PersistentVolumeBlock
	}
	pv := &corev1.PersistentVolume{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolume"},
		ObjectMeta: metav1.ObjectMeta{
			Name: name,
			// Without this, a later change of the reclaim policy to Delete would delete nothing.
			Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": driver},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *quantity(spec.Size)},
			AccessModes:                   []corev1.PersistentVolumeAccessMode{cmp.Or(options.AccessMode, access)},
			VolumeMode:                    &mode,
			StorageClassName:              options.StorageClass,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: driver, VolumeHandle: e.ID, VolumeAttributes: attributes,
			}},
			NodeAffinity: affinity(spec.Topology.Labels(driver)),
		},
	}
	if namespace, pvc, named := strings.Cut(e.Claim, "/"); named {
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: namespace, Name: pvc}
	}
	return pv
}

func affinity(labels map[string]string) *corev1.VolumeNodeAffinity {
	if len(labels) == 0 {
		return nil
	}
	var term corev1.NodeSelectorTerm
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		term.MatchExpressions = append(term.MatchExpressions, corev1.NodeSelectorRequirement{
			Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{labels[key]},
		})
	}
	selector := &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}}
	return &corev1.VolumeNodeAffinity{Required: selector}
}
