package admin_test

import (
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/internal/volume"
	"github.com/palisade-csi/palisade/test/harness"
)

func retained(name string) harness.Claim {
	claim := claimed(name)
	claim.Parameters["retainFor"] = "1h"
	return claim
}

// deleted returns a deleted volume, and the data in its first slot.
func deleted(t *testing.T, claim harness.Claim) (*harness.Volume, []byte) {
	t.Helper()
	v := env.Create(t, claim)
	pod := v.Attach(node1)
	data := pod.Fill(0)
	pod.Detach()
	harness.Must(t, v.Delete())
	return v, data
}

func imageID(t *testing.T, v *harness.Volume) string {
	t.Helper()
	id, err := volume.ParseID(v.ID())
	harness.Must(t, err)
	return id.Image
}

func TestUndelete(t *testing.T) {
	t.Parallel()
	claim := retained("ledger")
	v, data := deleted(t, claim)
	palisade(t, "status").want(0, "DELETED VOLUME", "shop/ledger")
	palisade(t, "who", "shop/ledger").want(0, "palisade undelete")
	palisade(t, "undelete", "shop/ledger", "--dry-run").want(0, "from the trash")
	harness.WantCode(t, v.Publish(node1), codes.NotFound)

	var pv corev1.PersistentVolume
	harness.Must(t, yaml.UnmarshalStrict([]byte(palisade(t, "undelete", "shop/ledger", "--yes", "--block").want(0).stdout), &pv))
	spec := pv.Spec
	if pv.Name != claim.Name || spec.CSI.VolumeHandle != v.ID() || spec.ClaimRef.Name != "ledger" || spec.Capacity.Storage().Value() != v.GetCapacityBytes() ||
		*spec.VolumeMode != corev1.PersistentVolumeBlock || spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Key != "topology.palisade.rbd.csi/ceph" {
		t.Fatalf("the PV is %+v", pv)
	}
	v.Attach(node2).Want(0, data)
	palisade(t, "undelete", "shop/ledger").want(0, "is not deleted", "kind: PersistentVolume")
}

func TestUndeleteUnderAnotherName(t *testing.T) {
	t.Parallel()
	claim := retained("reused")
	v, data := deleted(t, claim)
	successor := env.Create(t, claim)
	palisade(t, "undelete", "shop/reused", "--yes").want(refused, "--image")

	pv := report[admin.Plan](t, "undelete", "shop/reused", "--yes", "--image=reused-before").PersistentVolume
	if pv.Name != "reused-before" || pv.Spec.CSI.VolumeHandle != v.ID() {
		t.Fatalf("the PV is %+v", pv)
	}
	v.Attach(node1).Want(0, data)
	successor.Attach(node1).Want(0, make([]byte, len(data)))
}

func TestUndeleteAfterARestoreByHand(t *testing.T) {
	t.Parallel()
	v := env.Create(t, retained("by-hand"))
	harness.Must(t, v.Delete())
	env.Run(t, "rbd", "trash", "restore", "--pool=rbd", "--image=rescued", imageID(t, v))
	env.Run(t, "rbd", "bench", "--io-type=write", "--io-total=4K", "rbd/rescued")
	palisade(t, "undelete", v.ID(), "--yes", "--image=other").want(badUsage, "keeps that name")

	palisade(t, "undelete", v.ID(), "--yes").want(0, "already out of the trash", "imageName: rescued")
	if rec := v.Record(); rec.Phase != record.Ready || rec.Content != volume.Used || rec.Spec.Image != "rescued" {
		t.Fatalf("the record is %+v, want it ready, and never to be formatted", rec)
	}
}

func TestUndeleteFinishesAfterACrash(t *testing.T) {
	t.Parallel()
	v, data := deleted(t, retained("crash"))
	failpoints := t.TempDir()
	writeFile(t, failpoints, "undelete.revived", "kill")
	call{env: []string{"PALISADE_FAILPOINT_DIR=" + failpoints}}.run(t, "undelete", "shop/crash", "--yes").want(-1)
	palisade(t, "undelete", "shop/crash", "--yes").want(0, "Done.")
	env.Run(t, "rbd", "info", v.Image())
	v.Attach(node1).Want(0, data)
}

func TestUndeleteTooLate(t *testing.T) {
	v := env.Create(t, harness.Claim{})
	_, resume := env.PauseAt(t, lab.Controller, "purge.marked")
	defer resume()
	harness.Must(t, v.Delete())
	harness.Eventually(t, "the purge to start", func() error {
		if phase := v.Record().Phase; phase != record.Purging {
			return fmt.Errorf("the volume is %s", phase)
		}
		return nil
	})
	palisade(t, "undelete", v.ID(), "--yes").want(refused, "being removed").wantNo("PersistentVolume")
}
