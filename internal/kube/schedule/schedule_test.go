package schedule

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/palisade-csi/palisade/internal/kube"
)

// world is a cluster with one claim, its API server and a snapshotter, and some controllers.
type world struct {
	t         *testing.T
	now       time.Time
	namespace corev1.Namespace
	claim     corev1.PersistentVolumeClaim
	pv        corev1.PersistentVolume
	others    []*corev1.PersistentVolumeClaim

	snapshots []kube.Snapshot
	// snapshotter acts on each snapshot that has not been taken.
	snapshotter func(*kube.Snapshot)
	apiError    error
	made, calls int

	controllers []*Controller
	events      []kube.Event
}

func take(s *kube.Snapshot)   { s.Status.Ready, s.Status.Taken = true, &metav1.Time{} }
func refuse(s *kube.Snapshot) { s.Status.Error.Message = "the pool is full" }

// newWorld starts at half past ten, with a claim that is a day old.
func newWorld(t *testing.T, line, keep string) *world {
	w := &world{t: t, now: time.Date(2027, 1, 1, 10, 30, 0, 0, time.UTC), snapshotter: take}
	w.namespace.Name, w.pv.Name = "shop", "pv"
	w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "ours"}
	w.claim.ObjectMeta = metav1.ObjectMeta{
		Namespace: "shop", Name: "db", UID: "abcdef-1", CreationTimestamp: metav1.NewTime(w.now.AddDate(0, 0, -1)),
		Annotations: map[string]string{ScheduleAnnotation: line, KeepAnnotation: keep},
	}
	w.claim.Spec.VolumeName, w.claim.Status.Phase = "pv", corev1.ClaimBound
	w.restart()
	return w
}

func (w *world) restart() {
	w.controllers = nil
	for range 2 {
		w.controllers = append(w.controllers, &Controller{
			Driver: "ours", Snapshots: w, Log: slog.New(slog.DiscardHandler),
			Record: func(event kube.Event) { w.events = append(w.events, event) },
			Objects: func() (Objects, bool) {
				return Objects{
					Namespaces: []*corev1.Namespace{&w.namespace}, Volumes: []*corev1.PersistentVolume{&w.pv},
					Claims: append(slices.Clone(w.others), &w.claim),
				}, true
			},
		})
	}
}

func (w *world) ListSnapshots(context.Context, string, string) ([]kube.Snapshot, error) {
	w.calls++
	return slices.Clone(w.snapshots), w.apiError
}

func (w *world) CreateSnapshot(_ context.Context, snapshot kube.Snapshot) error {
	if slices.ContainsFunc(w.snapshots, func(s kube.Snapshot) bool { return s.Name == snapshot.Name }) {
		return apierrors.NewAlreadyExists(schema.GroupResource{}, snapshot.Name)
	}
	snapshot.CreationTimestamp.Time = w.now
	w.snapshots = append(w.snapshots, snapshot)
	w.made++
	return nil
}

func (w *world) DeleteSnapshot(_ context.Context, snapshot kube.Snapshot) error {
	w.snapshots = slices.DeleteFunc(w.snapshots, func(s kube.Snapshot) bool { return s.Name == snapshot.Name })
	return nil
}

func (w *world) pass(duration time.Duration) {
	for end := w.now.Add(duration); w.now.Before(end); w.now = w.now.Add(roundInterval) {
		for _, c := range w.controllers {
			c.round(w.t.Context(), func() time.Time { return w.now })
		}
		for i := range w.snapshots {
			if w.snapshots[i].Status.Taken == nil {
				w.snapshotter(&w.snapshots[i])
			}
		}
	}
}

// want takes the hours of the day's turns, and the whole names of other snapshots.
func (w *world) want(want ...string) {
	w.t.Helper()
	var got []string
	for _, s := range w.snapshots {
		got = append(got, strings.TrimSuffix(strings.TrimPrefix(s.Name, "db-20270101-"), "0000-abcde"))
	}
	if !slices.Equal(got, want) {
		w.t.Fatalf("at %s the snapshots are %q, want %q", w.now.Format(time.TimeOnly), got, want)
	}
}

func (w *world) wantFailure(reason, phrase string) {
	w.t.Helper()
	says := func(e kube.Event) bool { return e.Warning && e.Reason == reason && strings.Contains(e.Message, phrase) }
	if _, failing := w.controllers[0].Count(); failing != 1 || !slices.ContainsFunc(w.events, says) {
		w.t.Fatalf("%d schedules fail, and no Event %s has %q: %v", failing, reason, phrase, w.events)
	}
}

func (w *world) wantWorking() {
	w.t.Helper()
	if working, failing := w.controllers[0].Count(); working != 1 || failing != 0 {
		w.t.Fatalf("%d schedules work and %d fail: %v", working, failing, w.events)
	}
}

func TestMakesOnePerTurnAndKeepsItsNumber(t *testing.T) {
	w := newWorld(t, "@hourly", "2")
	w.pass(20 * time.Minute)
	w.want()
	for range 4 {
		w.pass(time.Hour)
		w.restart()
	}
	w.pass(time.Minute)
	w.want("13", "14")
	w.wantWorking()
	before := w.calls
	if w.pass(5 * time.Minute); w.made != 4 || w.calls != before {
		t.Errorf("%d snapshots were made, and %d calls between two turns", w.made, w.calls-before)
	}
	w.claim.Annotations[KeepAnnotation] = "1"
	w.pass(time.Minute)
	w.want("14")
}

func TestMakesUpForTheLastMissedTurnOnly(t *testing.T) {
	w := newWorld(t, "@hourly", "9")
	w.pass(time.Hour)
	w.now = w.now.Add(5 * time.Hour)
	w.restart()
	w.pass(time.Minute)
	w.want("11", "16")
}

func TestPrunesOnlyItsOwn(t *testing.T) {
	w := newWorld(t, "@hourly", "1")
	w.pass(time.Hour)
	copied, ofEarlierClaim, ofAnother := w.snapshots[0], w.snapshots[0], w.snapshots[0]
	copied.Name = "mine"
	ofEarlierClaim.Name, ofEarlierClaim.Labels = "db-20270101-090000-abcde", map[string]string{ClaimLabel: "abcdef-0"}
	ofAnother.Name, ofAnother.Spec.Source.Claim = "db-20270101-080000-abcde", "other"
	w.snapshots[0].Labels = nil // the user keeps this one
	w.snapshots = append(w.snapshots, copied, ofEarlierClaim, ofAnother)
	w.pass(2 * time.Hour)
	w.want("11", "mine", "09", "08", "13")
}

func TestAFailingScheduleKeepsItsGoodSnapshots(t *testing.T) {
	w := newWorld(t, "@hourly", "2")
	w.pass(2 * time.Hour)
	w.snapshotter = refuse
	w.pass(3 * time.Hour)
	w.want("11", "12", "15")
	w.wantFailure("SnapshotScheduleFailed", "the pool is full")

	w.snapshotter = take
	w.pass(time.Minute)
	w.want("12", "15")
	w.wantWorking()
}

func TestASnapshotThatBecameUnreadyIsNoFailedOne(t *testing.T) {
	w := newWorld(t, "@hourly", "2")
	w.pass(time.Hour)
	w.snapshots[0].Status.Ready = false
	refuse(&w.snapshots[0])
	w.pass(time.Hour)
	w.want("11", "12")
	w.pass(time.Hour)
	w.want("12", "13")
}

func TestWaitsForASlowSnapshot(t *testing.T) {
	w := newWorld(t, "@hourly", "5")
	w.snapshotter = func(*kube.Snapshot) {}
	w.pass(3 * time.Hour)
	w.want("11")
	w.wantFailure("SnapshotScheduleFailed", "snapshot controller")
	w.snapshotter = take
	w.pass(2 * time.Minute)
	w.want("11", "13")
	w.wantWorking()
}

func TestKeepsTheSourceOfARestore(t *testing.T) {
	w := newWorld(t, "@hourly", "1")
	w.pass(time.Hour)
	restored := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop"}}
	restored.Spec.DataSourceRef = &corev1.TypedObjectReference{Kind: "VolumeSnapshot", Name: w.snapshots[0].Name}
	w.others = append(w.others, restored)
	w.pass(time.Hour)
	w.want("11", "12")
	restored.Status.Phase = corev1.ClaimBound
	w.pass(time.Minute)
	w.want("12")
}

func TestAnAPIFailureDelaysATurn(t *testing.T) {
	w := newWorld(t, "@hourly", "1")
	w.apiError = apierrors.NewNotFound(schema.GroupResource{}, "")
	w.pass(time.Hour)
	w.wantFailure("SnapshotScheduleFailed", "no snapshot CRDs")
	if most := 2 * int(time.Hour/retryInterval+1); w.calls > most {
		t.Errorf("it made %d calls, want at most %d", w.calls, most)
	}
	w.apiError = nil
	w.pass(time.Minute)
	w.want("11")
	w.wantWorking()
}

func TestTheClaimOverridesItsNamespace(t *testing.T) {
	w := newWorld(t, "", "")
	w.namespace.Annotations = map[string]string{ScheduleAnnotation: "@hourly", KeepAnnotation: "1", ClassAnnotation: "gold"}
	w.claim.Annotations = map[string]string{KeepAnnotation: " 2\n"}
	w.pass(3 * time.Hour)
	w.want("12", "13")
	if class := w.snapshots[0].Spec.Class; class != "gold" {
		t.Errorf("the class is %q", class)
	}
	w.claim.Annotations = map[string]string{ScheduleAnnotation: "Off"}
	w.pass(time.Hour)
	w.want("12", "13")
}

func TestLeavesOtherClaimsAlone(t *testing.T) {
	for _, change := range []func(*world){
		func(w *world) { w.pv.Spec.CSI.Driver = "another" },
		func(w *world) { w.pv.Spec.CSI = nil },
		func(w *world) { w.claim.Status.Phase = corev1.ClaimPending },
		func(w *world) { w.claim.DeletionTimestamp = &metav1.Time{} },
	} {
		w := newWorld(t, "@hourly", "1")
		change(w)
		w.pass(time.Hour)
		w.want()
	}
}

func TestABadAnnotationChangesNothing(t *testing.T) {
	for _, c := range []struct{ key, value, phrase string }{
		{ScheduleAnnotation, "daily", "expected exactly 5 fields"},
		{ScheduleAnnotation, "0 0 3 * * *", "expected exactly 5 fields"},
		{ScheduleAnnotation, "61 * * * *", "above maximum"},
		{ScheduleAnnotation, ", * * * *", "a field is empty"},
		{ScheduleAnnotation, "0 0 31 2 *", "never comes"},
		{ScheduleAnnotation, "TZ=Europe/Oslo", "allowed are cron lines"},
		{ScheduleAnnotation, "TZ=Mars 0 3 * * *", "Mars"},
		{ScheduleAnnotation, "@every 1s", "under 10s"},
		{KeepAnnotation, "", "is missing"},
		{KeepAnnotation, "0", "from 1 to 400"},
		{KeepAnnotation, "7d", `of the claim is "7d"`},
		{ClassAnnotation, "a b", "VolumeSnapshotClass"},
	} {
		w := newWorld(t, "@hourly", "2")
		w.pass(2 * time.Hour)
		w.claim.Annotations[KeepAnnotation], w.claim.Annotations[c.key] = "1", c.value
		w.pass(time.Hour)
		w.want("11", "12")
		w.wantFailure("BadAnnotation", c.phrase)
	}
}

func TestLocalTimesAcrossAChangeOfTheClocks(t *testing.T) {
	turns, err := parseTurns("CRON_TZ=Europe/Oslo 30 2 * * *")
	if err != nil {
		t.Fatal(err)
	}
	for after, want := range map[string]string{
		"2027-03-27 01:30:00": "2027-03-29 00:30:00",
		"2027-10-31 00:30:00": "2027-10-31 01:30:00",
	} {
		turn, _ := time.Parse(time.DateTime, after)
		if got := turns.Next(turn).UTC().Format(time.DateTime); got != want {
			t.Errorf("the turn after %s is %s, want %s", after, got, want)
		}
	}
}

func TestLinesAsPeopleWriteThem(t *testing.T) {
	now := time.Date(2027, 1, 1, 10, 30, 0, 0, time.UTC) // a Friday
	for line, want := range map[string]string{
		"30 2 * * *":                    "2027-01-01 02:30:00",
		"30\t02  *  * *":                "2027-01-01 02:30:00",
		`"*/20 * * * *"`:                "2027-01-01 10:20:00",
		"* * * * *":                     "2027-01-01 10:30:00",
		"@Daily":                        "2027-01-01 00:00:00",
		"@every 4h":                     "2027-01-01 08:00:00",
		"0 3 * * SUN":                   "2026-12-27 03:00:00",
		"0 3 * * 7":                     "2026-12-27 03:00:00",
		"0 3 * * 6-7":                   "2026-12-27 03:00:00",
		"0 3 * * 7,2":                   "2026-12-29 03:00:00",
		"0 0 29 2 *":                    "2024-02-29 00:00:00",
		"CRON_TZ=Europe/Oslo 0 3 * * *": "2027-01-01 02:00:00",
	} {
		turns, err := parseTurns(line)
		if err != nil {
			t.Errorf("%s: %v", line, err)
		} else if got := turns.latest(now.AddDate(-3, 0, 0), now).Format(time.DateTime); got != want {
			t.Errorf("the last turn of %s was %s, want %s", line, got, want)
		}
	}
}

func TestGoesOnAfterAClockThatWasAhead(t *testing.T) {
	for _, restart := range []bool{false, true} {
		w := newWorld(t, "@hourly", "1")
		right := w.now
		w.now = right.Add(10 * time.Hour)
		w.pass(time.Hour)
		if w.now = right; restart {
			w.restart()
		}
		w.pass(2 * time.Hour)
		w.want("21", "12")
	}
}

func TestAFailedSnapshotDoesNotHoldUpItsClaimsDeletion(t *testing.T) {
	w := newWorld(t, "@hourly", "2")
	w.pass(time.Hour)
	w.snapshotter = refuse
	w.pass(30*time.Minute + roundInterval)
	w.claim.DeletionTimestamp = &metav1.Time{}
	w.pass(errorAfter)
	w.want("11", "12") // its error may yet pass
	w.pass(2 * time.Hour)
	w.want("11")
}
