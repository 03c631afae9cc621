package admin

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// offlineAdmin has a client with no cluster, which serves steps that never ask for one.
func offlineAdmin() *Admin { return &Admin{Ceph: ceph.NewClient(ceph.Config{}), Timeout: time.Minute} }

func succeed(*ceph.Session) error { return nil }

func TestAFailedStepStopsOnlyTheLaterActions(t *testing.T) {
	plan := newPlan()
	plan.Notes = []string{"all is done"}
	plan.add(Step{Action: "release", Description: "first"}, func(*ceph.Session) error { return volume.ErrBusy.Errorf("no") })
	plan.add(Step{Action: "release", Description: "second"}, succeed)
	plan.add(Step{Action: "unpublish", Description: "third"}, succeed)

	wantError(t, offlineAdmin().Apply(t.Context(), plan), volume.ErrBusy, "no")
	want := "Not done, or not confirmed; run the command again to finish:\n  - first\n  - third\n"
	if got := plan.Outcome(); got != want || plan.Steps[0].Error != "no" {
		t.Errorf("got %q and the error %q", got, plan.Steps[0].Error)
	}
}

func TestStepsOfOneActionRunTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plan := newPlan()
		var started sync.WaitGroup
		for range 3 {
			started.Add(1)
			plan.add(Step{Action: "release"}, func(*ceph.Session) error {
				started.Done()
				started.Wait()
				return nil
			})
		}
		plan.Notes = []string{"a note"}
		if err := offlineAdmin().Apply(t.Context(), plan); err != nil || plan.Outcome() != "Done.\na note\n" {
			t.Errorf("got %v and %q", err, plan.Outcome())
		}
	})
}

func TestAnIncompletePlanTakesItsStepsAndFails(t *testing.T) {
	plan, unread := newPlan(), errors.New("the blocklist cannot be read")
	plan.add(Step{Action: "lift"}, succeed)
	plan.noteUnread(ceph.ErrUnknownCluster)
	plan.noteUnread(unread)
	plan.noteUnread(nil)
	if err := offlineAdmin().Apply(t.Context(), plan); !errors.Is(err, unread) || !plan.Steps[0].Done {
		t.Errorf("got %v, and the step is %+v", err, plan.Steps[0])
	}
}

func TestPreview(t *testing.T) {
	plan := newPlan()
	wantText(t, plan.Preview(), "There is nothing to do.")
	plan.add(Step{Description: "break lock \x1b[2J\nx"}, succeed)
	plan.Warnings = []string{"careful"}
	if got, want := plan.Preview(), "Plan:\n  - break lock  [2J x\n\nWarnings:\n  - careful\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
