package cephcsi

import (
	"maps"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func mustAdoptPV(t *testing.T, old *pv) *pv {
	t.Helper()
	adopted, err := adoptedPV(old, palisade)
	if err != nil {
		t.Fatal(err)
	}
	return adopted
}

func TestAnAdoptedPVNamesPalisadeAndNoSecret(t *testing.T) {
	old := rookPV()
	old.Spec.CSI.VolumeAttributes["mounter"] = "rbd-nbd"
	got := mustAdoptPV(t, old)

	want := rookPV()
	want.Spec.CSI.Driver, want.Spec.CSI.NodeStageSecretRef, want.Spec.CSI.ControllerExpandSecretRef = palisade, nil, nil
	want.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Key = "topology.palisade.rbd.csi/zone"
	maps.Copy(want.Annotations, map[string]string{
		provisionedBy: palisade, deletionSecretName: "", deletionSecretNamespace: "",
		originAnnotation: got.Annotations[originAnnotation],
	})
	wantSamePV(t, got, want)
}

func TestUndoRestoresThePVApartFromItsGrowth(t *testing.T) {
	for name, vary := range map[string]func(*pv){
		"dynamic":  func(*pv) {},
		"nbd":      func(p *pv) { p.Spec.CSI.VolumeAttributes["mounter"] = "rbd-nbd" },
		"static":   func(p *pv) { p.Annotations = nil },
		"unpinned": func(p *pv) { p.Spec.NodeAffinity = nil },
		"older":    func(p *pv) { p.Annotations = map[string]string{provisionedBy: rook} },
	} {
		t.Run(name, func(t *testing.T) {
			old := rookPV()
			vary(old)
			want := old.DeepCopy()
			adopted := mustAdoptPV(t, old)
			wantSamePV(t, old, want)

			adopted.Spec.Capacity, want.Spec.Capacity = size("5Gi"), size("5Gi")
			got, err := originalPV(adopted)
			wantError(t, err, "", "")
			wantSamePV(t, got, want)
		})
	}
}

// With that annotation, the provisioner would delete the volume of a PV that somebody made by hand.
func TestAStaticPVDoesNotBecomeProvisioned(t *testing.T) {
	old := rookPV()
	old.Annotations = nil
	if got := mustAdoptPV(t, old).Annotations; len(got) != 1 || got[originAnnotation] == "" {
		t.Errorf("the annotations are %v", got)
	}
}

func TestTheStoredOriginKeepsItsFormat(t *testing.T) {
	adopted := &pv{}
	adopted.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: palisade, VolumeHandle: "h"}
	adopted.Annotations = map[string]string{
		"palisade.rbd.csi/adopted-from": `{"csi":{"driver":"d","volumeHandle":"h"},"nodeAffinity":{},"annotations":{"k":"v"}}`,
	}
	got, err := originalPV(adopted)
	if err != nil || got.Spec.CSI.Driver != "d" || got.Spec.NodeAffinity == nil || got.Annotations["k"] != "v" {
		t.Errorf("got %v and %v", got, err)
	}
}
