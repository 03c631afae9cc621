package record_test

import (
	"errors"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAPurgeWaitsForTheTrashTheRetentionAndTheSnapshots(t *testing.T) {
	rec := record.New(volume.Spec{Name: "pvc", RetainFor: time.Hour}, volume.Used, "0")
	snapshot, err := rec.PlanSnapshot(volume.Snapshot{Name: "snapshot"}, "1")
	must(t, err)
	wantPhase := func(why string, at time.Time, want record.Phase) {
		t.Helper()
		if rec.BeginPurge(at); rec.Phase != want {
			t.Fatalf("%s: the phase is %s, want %s", why, rec.Phase, want)
		}
	}
	later := noon.Add(time.Hour)
	rec.NoteTrashed()
	wantPhase("not deleted", later, record.Ready)
	must(t, rec.Delete(noon))
	rec.ForgetSnapshot(snapshot)
	wantPhase("not in the trash", later, record.Deleting)
	rec.NoteTrashed()
	wantPhase("retained", later.Add(-time.Second), record.Deleting)
	rec.AddSnapshot(snapshot)
	wantPhase("with a snapshot", later, record.Deleting)
	rec.ForgetSnapshot(snapshot)
	wantPhase("with nothing left", later, record.Purging)
	if err := rec.Undelete("image"); !errors.Is(err, volume.ErrRefused) || rec.Phase != record.Purging {
		t.Errorf("undeleting a volume that is being purged gave %v, and the phase %s", err, rec.Phase)
	}
}

func TestAnUndeletedVolumeIsNotPurgedByALateCall(t *testing.T) {
	rec := record.New(volume.Spec{Name: "pvc", Image: "old"}, volume.Used, "0")
	must(t, rec.Delete(noon.Add(time.Hour)))
	rec.NoteTrashed()
	if !rec.Purgeable(noon) {
		t.Error("with no retention, a clock that ran ahead holds up the purge")
	}
	must(t, rec.Undelete("new"))
	rec.NoteTrashed()
	if rec.BeginPurge(noon); rec.Phase != record.Ready || rec.Trashed || rec.Spec.Image != "new" {
		t.Errorf("got %+v", rec)
	}
}

func TestASnapshotIsReadyOnlyIfTheContentStayed(t *testing.T) {
	for name, test := range map[string]struct {
		group   string
		between func(*record.Record)
		want    volume.SnapshotState
	}{
		"untouched":             {"", func(*record.Record) {}, volume.SnapshotReady},
		"first used":            {"", func(r *record.Record) { r.NoteOutsideUse(1, true) }, volume.SnapshotDeleted},
		"first used in a group": {"g", func(r *record.Record) { r.NoteOutsideUse(1, true) }, volume.SnapshotReady},
		"deleted":               {"", func(r *record.Record) { r.DeleteSnapshot("1") }, ""},
	} {
		rec := record.New(volume.Spec{}, volume.Blank, "0")
		planned, err := rec.PlanSnapshot(volume.Snapshot{RBDName: "snap", Group: test.group}, "1")
		must(t, err)
		test.between(rec)
		got, err := rec.FinishSnapshot("1", 4096, noon)
		if got.State != test.want || errors.Is(err, volume.ErrNotFound) != (test.want == "") || planned.RBDName != "snap.1" {
			t.Errorf("%s: got %+v and %v, want it %q", name, got, err, test.want)
		}
	}
}

func TestUndoingAChangeLeavesALaterOne(t *testing.T) {
	rec := record.New(volume.Spec{}, volume.Used, "0")
	modify := func(iops string) volume.Spec {
		must(t, rec.Modify(map[string]string{"maxReadIops": iops}))
		return rec.Spec
	}
	first, second := modify("100"), modify("200")
	if rec.UndoModify(first, second); rec.Spec.Tuning != first.Tuning {
		t.Errorf("the undo left %+v", rec.Spec.Tuning)
	}
	third := modify("300")
	if rec.UndoModify(first, second); rec.Spec.Tuning != third.Tuning {
		t.Errorf("a late undo left %+v", rec.Spec.Tuning)
	}
	if rec.UndoModify(third, third); rec.Spec.Tuning.Limits != (volume.Limits{}) {
		t.Errorf("the undo of a retry left %+v", rec.Spec.Tuning)
	}
}

func TestLateCallsNeverShrinkBlankOrShareAVolume(t *testing.T) {
	inherited, own := record.New(volume.Spec{Size: 2}, volume.Used, "0"), record.New(volume.Spec{Name: "pvc"}, volume.Used, "0")
	_, err := inherited.Grant(record.Request{Node: "a", Access: volume.Access{Mode: volume.SingleNodeWriter}}, noon)
	must(t, err)
	inherited.NoteOutsideUse(2, false)
	inherited.Grow(1)
	inherited.Share()
	own.Share()
	if inherited.Spec.Size != 2 || inherited.Content != volume.Used || inherited.Spec.Shared || own.Spec.Shared {
		t.Errorf("got %+v and %+v", inherited, own)
	}
}

func TestOnlyAFinishedFlattenPartsAClone(t *testing.T) {
	parent := volume.SnapshotID{Token: "1"}
	rec := record.NewClone(volume.Spec{}, volume.Used, "0", parent, false)
	if rec.AskToFlatten(volume.SnapshotID{Token: "2"}); rec.Flatten {
		t.Error("another snapshot had it flattened")
	}
	for _, done := range []bool{false, true} {
		rec.AskToFlatten(parent)
		asked := rec.Flatten
		if rec.EndFlatten(done); !asked || rec.Flatten || (rec.Parent == nil) != done {
			t.Errorf("done = %t: got %+v", done, rec)
		}
	}
}
