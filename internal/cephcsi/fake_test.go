package cephcsi

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	palisade = "palisade.rbd.csi"
	rook     = "rook-ceph.rbd.csi.ceph.com"
	uuid     = "b0285c97-a0ce-11eb-8c66-0242ac110002"
	handle   = "0001-0009-rook-ceph-0000000000000002-" + uuid
)

type (
	pv  = corev1.PersistentVolume
	pvc = corev1.PersistentVolumeClaim
)

func size(text string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(text)}
}

// rookPV is a PV as Rook's driver makes it, pinned to a zone.
func rookPV() *pv {
	secret := &corev1.SecretReference{Namespace: "rook-ceph", Name: "rook-csi-rbd-node"}
	return &pv{
		ObjectMeta: metav1.ObjectMeta{
			Name: "pv-1", UID: "first", Labels: map[string]string{"team": "db"},
			Finalizers: []string{"kubernetes.io/pv-protection"},
			Annotations: map[string]string{
				provisionedBy: rook, deletionSecretName: "provisioner", deletionSecretNamespace: "rook-ceph", "note": "kept",
			},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:    size("1Gi"),
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			ClaimRef:    &corev1.ObjectReference{Namespace: "default", Name: "data", UID: "pvc-uid"},

			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: rook, VolumeHandle: handle, FSType: "ext4",
				NodeStageSecretRef: secret, ControllerExpandSecretRef: secret,
				VolumeAttributes: map[string]string{"clusterID": "rook-ceph", "imageName": "csi-vol-" + uuid},
			}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{
					{Key: "topology." + rook + "/zone", Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}},
					{Key: "kubernetes.io/arch", Operator: corev1.NodeSelectorOpExists},
				}}},
			}},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
	}
}

var errCrash = errors.New("the command crashed")

// cluster is a Kubernetes with one PVC, and the Ceph that has its image.
type cluster struct {
	key     lockedKey
	secrets map[string]map[string]string

	pvc         *pvc
	pv          *pv
	pods        []*corev1.Pod
	attachments []*storagev1.VolumeAttachment
	nodes       []*corev1.Node
	events      []string
	// bindAt is when Kubernetes will have bound the newest PV.
	bindAt time.Time

	saved  *pv
	listed bool
	// imageProblem is what the checks of the image say. imageLost is set if the provisioner could have deleted it.
	imageProblem error
	imageLost    bool

	calls, writes []string
	// The call with the number crashAt, counted from 1, and all later ones fail. With lostReply it takes effect first.
	crashAt   int
	lostReply bool
	// before runs ahead of each call.
	before   func(call string)
	warnings []string
}

func newCluster() *cluster {
	labels := map[string]string{"topology." + palisade + "/ceph": "true", "topology." + palisade + "/zone": "a"}
	return &cluster{
		pv: rookPV(),
		pvc: &pvc{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "data", UID: "pvc-uid"},
			Spec: corev1.PersistentVolumeClaimSpec{
				VolumeName: "pv-1", Resources: corev1.VolumeResourceRequirements{Requests: size("1Gi")},
			},
			Status: corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound},
		},
		nodes:  []*corev1.Node{{ObjectMeta: metav1.ObjectMeta{Labels: labels}}},
		before: func(string) {},
	}
}

func (c *cluster) adopt(ctx context.Context, request AdoptRequest) (Adoption, error) {
	c.calls, c.writes = nil, nil
	warn := func(message string) { c.warnings = append(c.warnings, message) }
	adopter := Adopter{Kubernetes: c, Driver: palisade, Timeout: time.Minute, Warn: warn}
	return (&move{Adopter: adopter, AdoptRequest: request, storage: c}).run(ctx)
}

func (c *cluster) call(name string, effect func() error) error {
	c.before(name)
	c.calls = append(c.calls, name)
	if c.pv != nil && c.pv.Status.Phase == corev1.VolumePending && time.Now().After(c.bindAt) {
		c.pv.Status.Phase, c.pvc.Status.Phase = corev1.VolumeBound, corev1.ClaimBound
	}
	if c.crashAt == 0 || len(c.calls) < c.crashAt {
		return effect()
	}
	if c.lostReply && len(c.calls) == c.crashAt {
		_ = effect()
	}
	return errCrash
}

func (c *cluster) read(name string) error { return c.call(name, func() error { return nil }) }

func (c *cluster) write(name string, change func() error) error {
	c.writes = append(c.writes, name)
	return c.call(name, change)
}

// changePV changes the PV with that UID, and then does what Kubernetes does to a deleted PV.
func (c *cluster) changePV(name string, target *pv, change func()) error {
	return c.write(name, func() error {
		if c.pv == nil {
			return notFound()
		}
		if c.pv.UID != target.UID {
			return errors.New("the PV has another UID")
		}
		change()
		if c.pv.DeletionTimestamp == nil {
			return nil
		}
		if c.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
			c.imageLost = true
		}
		if len(c.pv.Finalizers) == 0 {
			c.pv, c.pvc.Status.Phase = nil, corev1.ClaimLost
		}
		return nil
	})
}

func notFound() error { return apierrors.NewNotFound(corev1.Resource("object"), "name") }

func (c *cluster) PVC(_ context.Context, namespace, name string) (*pvc, error) {
	err := c.read("get PVC")
	if err == nil && (namespace != c.pvc.Namespace || name != c.pvc.Name) {
		return nil, notFound()
	}
	return c.pvc.DeepCopy(), err
}

func (c *cluster) PV(context.Context, string) (*pv, error) {
	err := c.read("get PV")
	if err == nil && c.pv == nil {
		return nil, notFound()
	}
	return c.pv.DeepCopy(), err
}

func (c *cluster) PodsUsing(context.Context, string, string) ([]*corev1.Pod, error) {
	err := c.read("list pods")
	return c.pods, err
}

func (c *cluster) Attachments(context.Context) ([]*storagev1.VolumeAttachment, error) {
	err := c.read("list attachments")
	return c.attachments, err
}

func (c *cluster) Nodes(context.Context) ([]*corev1.Node, error) {
	err := c.read("list nodes")
	return c.nodes, err
}

func (c *cluster) SetReclaimPolicy(_ context.Context, target *pv, policy corev1.PersistentVolumeReclaimPolicy) error {
	return c.changePV("set "+string(policy), target, func() { c.pv.Spec.PersistentVolumeReclaimPolicy = policy })
}

func (c *cluster) DeletePV(_ context.Context, target *pv) error {
	return c.changePV("delete PV", target, func() { c.pv.DeletionTimestamp = new(metav1.Now()) })
}

func (c *cluster) DropFinalizers(_ context.Context, target *pv) error {
	return c.changePV("drop finalizers", target, func() { c.pv.Finalizers = nil })
}

func (c *cluster) CreatePV(_ context.Context, created *pv) error {
	return c.write("create PV", func() error {
		if c.pv != nil || created.UID != "" || created.DeletionTimestamp != nil {
			return errors.New("the PV exists, or is not a new object")
		}
		c.bindAt = time.Now().Add(bindPoll / 2)
		c.pv = created.DeepCopy()
		c.pv.UID = types.UID(fmt.Sprintf("%p", c.pv))
		c.pv.Finalizers, c.pv.Status.Phase = rookPV().Finalizers, corev1.VolumePending
		return nil
	})
}

func (c *cluster) RecordEvent(_ context.Context, _ *pvc, reason, message string) error {
	return c.write("record Event", func() error {
		c.events = append(c.events, reason+": "+message)
		return nil
	})
}

func (c *cluster) loadPV(context.Context, types.UID) (*pv, error) {
	err := c.read("load copy")
	return c.saved.DeepCopy(), err
}

func (c *cluster) savePV(_ context.Context, source *pv) error {
	return c.write("save copy", func() error {
		c.saved = source.DeepCopy()
		return nil
	})
}

func (c *cluster) ReadSecret(_ context.Context, name types.NamespacedName) (map[string]string, error) {
	return c.secrets[name.Name], c.read("read secret")
}

func (c *cluster) checkAdoptable(context.Context, *pv) (lockedKey, error) {
	return c.key, c.call("check adoptable", func() error { return c.imageProblem })
}

func (c *cluster) checkReturnable(context.Context, *pv) error {
	return c.call("check returnable", func() error { return c.imageProblem })
}

func (c *cluster) finish(_ context.Context, _ *pv, undo bool) error {
	return c.write("finish", func() error {
		c.listed, c.saved = !undo, nil
		return nil
	})
}
