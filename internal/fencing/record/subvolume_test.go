package record_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func subvolumeRecord() *record.Record {
	return record.NewSubvolume(volume.Spec{Name: "pvc", Subvolume: volume.Subvolume{Group: "csi"}}, "0", nil)
}

func TestASubvolumeIsMadeOrGivenUpButNeverBoth(t *testing.T) {
	made := volume.Subvolume{Group: "csi", Path: "/a"}
	ready, abandoned := subvolumeRecord(), subvolumeRecord()
	if _, err := ready.Grant(record.Request{Node: "a"}, time.Now()); !errors.Is(err, volume.ErrNotFound) {
		t.Errorf("a grant while it is being created gave %v", err)
	}
	err := ready.FinishCreating(made)
	if ready.AbandonCreating(time.Now()); err != nil || ready.Phase != record.Ready || ready.Spec.Subvolume != made {
		t.Errorf("got %v and %+v", err, ready)
	}
	abandoned.AbandonCreating(time.Now())
	if err := abandoned.FinishCreating(made); err == nil || abandoned.CheckRestorable() == nil {
		t.Errorf("a volume that was given up came back: %+v", abandoned)
	}
	if stored, err := ready.Encode(); err != nil || !strings.HasPrefix(stored, `{"format":4,`) {
		t.Errorf("an older driver would not refuse %s (%v)", stored, err)
	}
}

func TestADeletedSnapshotTakesAViewOnlyWhileItHasOne(t *testing.T) {
	rec := subvolumeRecord()
	rec.AddSnapshot(volume.Snapshot{Token: "a", State: volume.SnapshotReady})
	first, second := record.View{Volume: volume.ID{Image: "1"}, Token: "a"}, record.View{Volume: volume.ID{Image: "2"}, Token: "a"}
	firstErr := rec.AddView(first)
	rec.DeleteSnapshot("a")
	if err := errors.Join(firstErr, rec.AddView(second), rec.AddView(second)); err != nil || len(rec.Views) != 2 {
		t.Fatalf("got %v and %v", err, rec.Views)
	}
	rec.DropView(first)
	rec.DropView(second)
	if err := rec.AddView(first); !errors.Is(err, volume.ErrNotFound) || rec.Viewed("a") {
		t.Errorf("got %v and %v", err, rec.Views)
	}
}

func TestASubvolumeThatNobodyAsksForIsGivenUpAfterADay(t *testing.T) {
	now := time.Now()
	waiting, ready := subvolumeRecord(), subvolumeRecord()
	waiting.NoteTried(now)
	ready.NoteTried(now)
	err := ready.FinishCreating(ready.Spec.Subvolume)
	if waiting.AbandonIfUnwanted(now.Add(23 * time.Hour)); waiting.Phase != record.Creating {
		t.Error("it was given up early")
	}
	waiting.AbandonIfUnwanted(now.Add(25 * time.Hour))
	ready.AbandonIfUnwanted(now.Add(25 * time.Hour))
	if err != nil || waiting.Phase != record.Purging || ready.Phase != record.Ready {
		t.Errorf("got %v, and the phases %s and %s", err, waiting.Phase, ready.Phase)
	}
}
