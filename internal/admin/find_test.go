package admin

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestAVolumeIsFoundByAnyOfItsNames(t *testing.T) {
	live, deleted := testVolume("db"), deletedVolume("db")
	entries := []entry{deleted, live, testVolume("web"), unreadableVolume("x", volume.ErrRefused)}
	for _, name := range []string{"db", "rbd/db", "pv-db", "default/db"} {
		for wantDeleted, want := range map[bool]string{false: live.ID, true: deleted.ID} {
			if got := volumesNamed(entries, name, meaning{}, wantDeleted); len(got) != 1 || got[0].ID != want {
				t.Errorf("%s gives %v, want %s", name, got, want)
			}
		}
	}
	if len(volumesNamed(entries, deleted.ID, meaning{}, false)) != 1 || len(volumesNamed(entries, "", meaning{}, false)) != 0 {
		t.Error("an id must find even a deleted volume, and an empty name none")
	}
}

func TestANameMustFitOneImage(t *testing.T) {
	alias := testVolume("db")
	alias.ID = "another handle"
	if _, err := onlyVolume("db", []entry{testVolume("db"), alias}); err != nil {
		t.Error(err)
	}
	_, err := onlyVolume("db", []entry{testVolume("db"), testVolume("other")})
	wantError(t, err, volume.ErrInvalid, "fits 2 volumes")
}

func TestAVolumeThatCannotBeReadIsNotCalledMissing(t *testing.T) {
	down := unreadableVolume("x", volume.ErrUnavailable.Errorf("the pool is down"))
	wantError(t, noSuchVolume("db", []entry{down}), volume.ErrUnavailable, "the pool is down")
	elsewhere := unreadableVolume("x", ceph.ErrUnknownCluster)
	wantError(t, noSuchVolume("db", []entry{elsewhere}), volume.ErrNotFound, "no volume is called")
}

func testPV(name, handle string, phase corev1.PersistentVolumePhase) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{}
	pv.Name, pv.Status.Phase = name, phase
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{VolumeHandle: handle}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "now", Name: name}
	return pv
}

func TestKubernetesHasTheLastWordOnNames(t *testing.T) {
	entries := []entry{testVolume("a"), testVolume("b"), testVolume("c")}
	nameAfterPVs(entries, []*corev1.PersistentVolume{
		{},
		testPV("before", entries[0].ID, corev1.VolumeReleased),
		testPV("bound", entries[0].ID, corev1.VolumeBound),
		testPV("after", entries[0].ID, corev1.VolumeAvailable),
		testPV("released", entries[1].ID, corev1.VolumeReleased),
	})
	for i, want := range []string{"bound now/bound", "released ", "pv-c default/c"} {
		if got := entries[i].PV + " " + entries[i].Claim; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestPodsUsing(t *testing.T) {
	pod := func(name string, phase corev1.PodPhase, source corev1.VolumeSource) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.PodStatus{Phase: phase},
			Spec: corev1.PodSpec{Volumes: []corev1.Volume{{Name: "data", VolumeSource: source}}},
		}
	}
	named := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "db-data"}}
	ephemeral := corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}
	got := podsUsing([]*corev1.Pod{
		pod("waiting", corev1.PodPending, named), pod("db", corev1.PodRunning, ephemeral),
		pod("done", corev1.PodSucceeded, named), pod("failed", corev1.PodFailed, named),
		pod("web", corev1.PodRunning, ephemeral), pod("none", corev1.PodRunning, corev1.VolumeSource{}),
	}, "db-data")
	if len(got) != 2 || got[0].Name != "waiting" || got[1].Name != "db" {
		t.Errorf("got %v", got)
	}
}

func TestAdoptNeedsKubernetes(t *testing.T) {
	_, err := offlineAdmin().Adopt(t.Context(), cephcsi.AdoptRequest{PVC: "default/db"}, "")
	wantError(t, err, volume.ErrInvalid, "no kubeconfig")
}

func TestANameInTheCurrentNamespace(t *testing.T) {
	for text, want := range map[string]objectName{
		"db":      {"shop", "db", true, true},
		"bank/db": {"bank", "db", true, true},
		"pvc/db":  {"shop", "db", true, false},
		"pod/db":  {"shop", "db", false, true},
		"":        {}, "/db": {}, "a/b/c": {}, "../db": {}, "v1:ceph:1::abc": {},
	} {
		if got := readObjectName(text, "shop"); got != want {
			t.Errorf("%q gives %+v, want %+v", text, got, want)
		}
	}
	if got := readObjectName("db", ""); got != (objectName{}) {
		t.Errorf("with no namespace, got %+v", got)
	}
}

// A release must never guess.
func TestANameThatFitsAnImageAndAnotherClaimIsRefused(t *testing.T) {
	claimed := testVolume("other")
	claimed.Claim = "shop/db"
	_, err := onlyVolume("db", volumesNamed([]entry{testVolume("db"), claimed}, "db", meaning{pvc: "shop/db"}, false))
	wantError(t, err, volume.ErrInvalid, "(shop/db)")
}

func TestAPodMeansOnlyAVolumeThatHasAPVHere(t *testing.T) {
	e, meant := testVolume("db"), meaning{podsPVCs: []string{"default/db"}}
	elsewhere := meant.fits(e)
	e.hasPV = true
	if elsewhere || !meant.fits(e) {
		t.Errorf("fits: %t without a PV, and %t with one", elsewhere, meant.fits(e))
	}
}
