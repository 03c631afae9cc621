package cephcsi

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func request(undo bool) AdoptRequest { return AdoptRequest{PVC: "default/data", Undo: undo} }

func mustMove(t *testing.T, c *cluster, undo bool) Adoption {
	t.Helper()
	adoption, err := c.adopt(t.Context(), request(undo))
	if err != nil {
		t.Fatalf("after %q: %v", c.calls, err)
	}
	return adoption
}

// clusterFor returns a cluster in which a move in that direction has work to do.
func clusterFor(t *testing.T, undo bool) *cluster {
	t.Helper()
	c := newCluster()
	if undo {
		mustMove(t, c, false)
	}
	return c
}

// wantError wants no error if phrase is empty.
func wantError(t *testing.T, err error, kind volume.Kind, phrase string) {
	t.Helper()
	if (err == nil) != (phrase == "") || volume.KindOf(err) != kind || !strings.Contains(fmt.Sprint(err), phrase) {
		t.Errorf("got %v, want the kind %q and the words %q", err, kind, phrase)
	}
}

func wantSamePV(t *testing.T, got, want *pv) {
	t.Helper()
	same := equality.Semantic.DeepEqual
	if got == nil || !same(got.Spec, want.Spec) || !same(got.Annotations, want.Annotations) || !same(got.Labels, want.Labels) {
		t.Fatalf("the PV is\n%v\nand not\n%v", got, want)
	}
}

// wantSettled checks that the PVC is usable with one driver, and that nothing of a move is left.
func wantSettled(t *testing.T, c *cluster, withCephCSI bool) {
	t.Helper()
	want := rookPV()
	if !withCephCSI {
		want = mustAdoptPV(t, want)
	}
	wantSamePV(t, c.pv, want)
	if c.imageLost || c.saved != nil || c.pv.DeletionTimestamp != nil || c.pvc.Status.Phase != corev1.ClaimBound {
		t.Fatalf("image lost: %t, copy left: %t, PV deleted: %v, PVC: %s",
			c.imageLost, c.saved != nil, c.pv.DeletionTimestamp, c.pvc.Status.Phase)
	}
	if c.listed == withCephCSI {
		t.Fatalf("Palisade lists the volume: %t", c.listed)
	}
}

func TestAdoptAndUndo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster()
		adoption := mustMove(t, c, false)
		wantSettled(t, c, false)
		encoded, _ := json.Marshal(adoption)
		want := `{"claim":"default/data","pv":"pv-1","handle":"` + handle + `","from":"` + rook +
			`","to":"palisade.rbd.csi","resumed":false,"dryRun":false}`
		if string(encoded) != want {
			t.Errorf("got %s, want %s", encoded, want)
		}
		if len(c.events) != 1 || !strings.HasPrefix(c.events[0], "VolumeMoved") {
			t.Errorf("the Events are %q", c.events)
		}
		mustMove(t, c, true)
		wantSettled(t, c, true)
	})
}

func TestADryRunOrARepeatWritesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, undo := range []bool{false, true} {
			c := clusterFor(t, undo)
			adoption, err := c.adopt(t.Context(), AdoptRequest{PVC: "default/data", Undo: undo, DryRun: true})
			if err != nil || len(c.writes) > 0 || !strings.Contains(adoption.String(), "would move") {
				t.Errorf("a dry run wrote %q, and gave %v and %v", c.writes, adoption, err)
			}
			mustMove(t, c, undo)
			adoption = mustMove(t, c, undo)
			if len(c.writes) > 0 || !strings.Contains(adoption.String(), "is already with") {
				t.Errorf("a repeat wrote %q, and gave %v", c.writes, adoption)
			}
		}
	})
}

// crash is a run that is cut off at one of its calls.
type crash struct {
	undo      bool
	at        int
	lostReply bool
}

// eachCrash visits every way to cut off a run, in either direction.
func eachCrash(visit func(crash)) {
	const mostCalls = 19
	for _, undo := range []bool{false, true} {
		for at := 1; at <= mostCalls; at++ {
			visit(crash{undo: undo, at: at})
			visit(crash{undo: undo, at: at, lostReply: true})
		}
	}
}

// runUntil runs a move that crashes, and reports whether that left it unfinished.
func (c *cluster) runUntil(t *testing.T, crash crash) bool {
	t.Helper()
	c.crashAt, c.lostReply = crash.at, crash.lostReply
	_, err := c.adopt(t.Context(), request(crash.undo))
	c.crashAt = 0
	if err != nil && !errors.Is(err, errCrash) {
		t.Fatalf("%+v: %v", crash, err)
	}
	if err != nil && len(c.writes) > 0 && !strings.Contains(err.Error(), "the data is safe: run") {
		t.Errorf("%+v: %q does not say how to go on", crash, err)
	}
	if c.imageLost || c.pv == nil && c.saved == nil {
		t.Fatalf("%+v lost the image or the PV, after %q", crash, c.calls)
	}
	return c.saved != nil
}

func TestARerunInEitherDirectionRecoversFromACrash(t *testing.T) {
	eachCrash(func(first crash) {
		for _, undo := range []bool{false, true} {
			t.Run(fmt.Sprintf("%+v then undo:%t", first, undo), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					c := clusterFor(t, first.undo)
					unfinished := c.runUntil(t, first)
					if adoption := mustMove(t, c, undo); adoption.Resumed != unfinished {
						t.Errorf("Resumed is %t", adoption.Resumed)
					}
					wantSettled(t, c, undo)
				})
			})
		}
	})
}

func TestTheRerunMayCrashToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// Only a write changes what the next run finds, so one crash after each write covers them all.
		var crashes []crash
		for _, undo := range []bool{false, true} {
			c := clusterFor(t, undo)
			mustMove(t, c, undo)
			for _, write := range c.writes {
				crashes = append(crashes, crash{undo: undo, at: slices.Index(c.calls, write) + 1, lostReply: true})
			}
		}
		for _, first := range crashes {
			eachCrash(func(second crash) {
				if !second.lostReply {
					return
				}
				c := clusterFor(t, first.undo)
				c.runUntil(t, first)
				c.runUntil(t, second)
				mustMove(t, c, !second.undo)
				wantSettled(t, c, !second.undo)
			})
		}
	})
}

func TestTheCrashesReachTheLastCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		warned := false
		eachCrash(func(crash crash) {
			c := newCluster()
			c.runUntil(t, crash)
			warned = warned || len(c.warnings) > 0 // the Event is last, and its failure is only a warning
		})
		if !warned {
			t.Error("no crash hit the Event: raise mostCalls")
		}
	})
}

func attach(c *cluster) {
	c.attachments = []*storagev1.VolumeAttachment{{Spec: storagev1.VolumeAttachmentSpec{
		NodeName: "node-1", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new("pv-1")},
	}}}
}

func startPod(c *cluster) { c.pods = []*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Name: "db-0"}}} }

func TestRefusalsWriteNothing(t *testing.T) {
	adopt, undo, both := []bool{false}, []bool{true}, []bool{false, true}
	now := new(metav1.Now())
	for _, test := range []struct {
		phrase     string
		kind       volume.Kind
		directions []bool
		spoil      func(*cluster)
	}{
		{"claim default/data does not exist", volume.ErrNotFound, both, func(c *cluster) { c.pvc.Name = "other" }},
		{"has no volume yet", volume.ErrRefused, both, func(c *cluster) { c.pvc.Spec.VolumeName = "" }},
		{"has lost PV pv-1", volume.ErrNotFound, both, func(c *cluster) { c.pv = nil }},
		{"PV pv-1 is being deleted", volume.ErrRefused, both, func(c *cluster) { c.pv.DeletionTimestamp = now }},
		{"is not bound to claim", volume.ErrRefused, both, func(c *cluster) { c.pv.Spec.ClaimRef = nil }},
		{"is not bound to claim", volume.ErrRefused, both, func(c *cluster) { c.pvc.UID = "made again" }},
		{"used by pod db-0", volume.ErrRefused, both, startPod},
		{`attached to node "node-1"`, volume.ErrRefused, both, attach},
		{"it is being deleted", volume.ErrRefused, both, func(c *cluster) { c.pvc.DeletionTimestamp = now }},
		{"being grown", volume.ErrRefused, both, func(c *cluster) { c.pvc.Spec.Resources.Requests = size("2Gi") }},
		{"in use", volume.ErrRefused, both, func(c *cluster) { c.imageProblem = volume.ErrRefused.Errorf("in use") }},
		{"in-tree", volume.ErrRefused, both, func(c *cluster) {
			c.pv.Spec.CSI, c.pv.Spec.RBD = nil, &corev1.RBDPersistentVolumeSource{}
		}},
		{"on CephFS", volume.ErrRefused, adopt, func(c *cluster) { c.pv.Spec.CSI.Driver = "cephfs.csi.ceph.com" }},
		{"not one of ceph-csi's", volume.ErrRefused, adopt, func(c *cluster) {
			c.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "ebs.csi.aws.com", VolumeHandle: "vol-1"}
		}},
		{"no node runs", volume.ErrRefused, adopt, func(c *cluster) { c.nodes = nil }},
		{"pinned by zone", volume.ErrRefused, adopt, func(c *cluster) {
			delete(c.nodes[0].Labels, "topology."+palisade+"/zone")
		}},
		{"adopted by the driver other", volume.ErrRefused, undo, func(c *cluster) { c.pv.Spec.CSI.Driver = "other" }},
		{"was not adopted", volume.ErrRefused, undo, func(c *cluster) { delete(c.pv.Annotations, originAnnotation) }},
		{"is damaged", volume.ErrRefused, undo, func(c *cluster) { c.pv.Annotations[originAnnotation] = "{" }},
		{"is damaged", volume.ErrRefused, undo, func(c *cluster) { c.pv.Annotations[originAnnotation] = "{}" }},
		{"another volume's", volume.ErrRefused, undo, func(c *cluster) { c.pv.Spec.CSI.VolumeHandle = "other" }},
	} {
		for _, undo := range test.directions {
			t.Run(fmt.Sprintf("%s undo:%t", test.phrase, undo), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					c := clusterFor(t, undo)
					test.spoil(c)
					_, err := c.adopt(t.Context(), request(undo))
					wantError(t, err, test.kind, test.phrase)
					if len(c.writes) > 0 {
						t.Errorf("it wrote %q", c.writes)
					}
				})
			})
		}
	}
}

func TestABadPVCNameIsInvalid(t *testing.T) {
	for _, name := range []string{"", "data", "/data", "default/", "a/b/c", "Default/data", "default/../x"} {
		_, err := newCluster().adopt(t.Context(), AdoptRequest{PVC: name})
		wantError(t, err, volume.ErrInvalid, "NAMESPACE/CLAIM")
	}
}

func TestAVolumeAttachedDuringTheMoveKeepsItsPV(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster()
		c.before = func(call string) {
			if call == "delete PV" {
				attach(c)
			}
		}
		_, err := c.adopt(t.Context(), request(false))
		wantError(t, err, volume.ErrRefused, "still attached")
		if c.pv == nil || c.pv.Spec.CSI.Driver != rook {
			t.Fatalf("the PV is %v", c.pv)
		}
		c.before, c.attachments = func(string) {}, nil
		mustMove(t, c, false)
		wantSettled(t, c, false)
	})
}

func TestAPodThatWaitsForTheLostPVDoesNotBlockTheRerun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, undo := range []bool{false, true} {
			c := newCluster()
			for at := 1; c.pv != nil; at++ {
				c = newCluster()
				c.runUntil(t, crash{at: at})
			}
			startPod(c)
			mustMove(t, c, undo)
			wantSettled(t, c, undo)
		}
	})
}

func TestAPVWithoutFinalizersMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster()
		c.pv.Finalizers = nil
		mustMove(t, c, false)
		wantSettled(t, c, false)
	})
}

func TestTheCopyStaysUntilThePVCIsBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster()
		c.before = func(string) { c.bindAt = time.Now().Add(time.Hour) }
		_, err := c.adopt(t.Context(), request(false))
		wantError(t, err, "", "to be bound again")
		if c.saved == nil {
			t.Error("the copy is gone")
		}
	})
}

func TestAResumedMoveSaysSo(t *testing.T) {
	const start = "An earlier move of this claim was interrupted.\nClaim n/c (PV p, handle h) "
	for dryRun, want := range map[bool]string{
		false: start + "is now with a.\n",
		true:  start + "would be left with a.\nThis is a dry run: nothing was changed.\n",
	} {
		got := Adoption{PVC: "n/c", PV: "p", Handle: "h", From: "a", To: "a", Resumed: true, DryRun: dryRun}.String()
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestUndoRefusesARecordThatCephCSIWouldNotHonour(t *testing.T) {
	for phrase, rec := range map[string]record.Record{
		`published to node "a"`:    {Holders: []record.Holder{{Node: "a", State: record.Released}}},
		"not confirmed yet":        {PendingFences: []record.Target{{}}},
		"Palisade's snapshot mine": {Snapshots: []volume.Snapshot{{Name: "mine", State: volume.SnapshotReady}}},
	} {
		wantError(t, checkRecordReturnable(&rec), volume.ErrRefused, phrase)
	}
	idle := &record.Record{Snapshots: []volume.Snapshot{{State: volume.SnapshotDeleted}}}
	wantError(t, checkRecordReturnable(idle), "", "")
}
