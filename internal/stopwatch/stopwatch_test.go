package stopwatch_test

import (
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/stopwatch"
)

func second(n int) time.Time { return time.Unix(1000+int64(n), 0) }

func TestSilenceCountsOnlyWhileTheObserverLooks(t *testing.T) {
	watch := stopwatch.Stopwatch[int]{Gaps: stopwatch.Gaps{Counted: 3 * time.Second, Restart: 10 * time.Second}}
	for _, step := range []struct {
		why             string
		at, value, want int
	}{
		{"the first look, at a zero value", 0, 0, 0},
		{"a short pause counts", 3, 0, 3},
		{"a longer one does not", 13, 0, 3},
		{"and the count goes on after it", 14, 0, 4},
		{"an outage restarts the count", 25, 0, 0},
		{"which goes on again", 27, 0, 2},
		{"a new value restarts it too", 28, 1, 0},
	} {
		want := time.Duration(step.want) * time.Second
		if got := watch.Observe(step.value, second(step.at)); got != want || watch.Elapsed() != want {
			t.Fatalf("%s: got %s, want %s", step.why, got, want)
		}
	}
}

func TestAConditionIsForgottenAfterARoundWithoutIt(t *testing.T) {
	var rounds stopwatch.Rounds[string]
	rounds.Begin(second(0))
	rounds.Observe("steady")
	rounds.Observe("flapping")
	rounds.Begin(second(60))
	rounds.Observe("steady")
	rounds.Begin(second(61))
	if !rounds.HeldBefore("steady") || rounds.HeldBefore("flapping") {
		t.Error("only the steady condition held in the round before")
	}
	for condition, want := range map[string]time.Duration{"steady": 61 * time.Second, "flapping": 0} {
		if got, again := rounds.Observe(condition), rounds.Observe(condition); got != want || again != want {
			t.Errorf("%s has held for %s and then %s, want %s", condition, got, again, want)
		}
	}
	rounds.Begin(second(62))
	rounds.Restart()
	if got := rounds.Observe("steady"); got != 0 {
		t.Errorf("after a restart it has held for %s", got)
	}
}
