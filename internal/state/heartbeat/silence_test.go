package heartbeat

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/palisade-csi/palisade/internal/state"
)

func TestSilenceCountsOnlyWhileCephTakesWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		monitor := NewMonitor(nil)
		// The node's clock is a year behind.
		rows := []state.Row[state.Node]{{Key: "node", Value: state.Node{Time: time.Now().AddDate(-1, 0, 0)}}}
		for _, step := range []struct {
			what    string
			polls   int
			beating bool
			err     error
			want    time.Duration
		}{
			{what: "first sight", polls: 1},
			{what: "beating", polls: 5, beating: true},
			{what: "silent", polls: 7, want: 7 * time.Second},
			{what: "a short outage", polls: 4, err: errors.New("no answer")},
			{what: "silent after it", polls: 3, want: 9 * time.Second},
			{what: "a long outage", polls: 60, err: errors.New("no answer")},
			{what: "silent after that", polls: 3, want: 2 * time.Second},
			{what: "back", polls: 1, beating: true},
		} {
			for range step.polls {
				time.Sleep(pollInterval)
				if step.beating {
					rows[0].Value.Beat++
				}
				monitor.observe(rows, step.err, time.Now())
			}
			if got := monitor.Heartbeat("node").Silence; got != step.want {
				t.Errorf("%s: the silence is %s, want %s", step.what, got, step.want)
			}
		}
	})
}
