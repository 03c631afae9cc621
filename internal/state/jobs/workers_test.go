package jobs

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/lease"
)

func jobIn(pool, image int, token string) job {
	return job{Key: fmt.Sprintf("v1:lab:%d::%012x", pool, image), Value: state.Job{Token: token}}
}

// run is one call of the job, on the fake clock.
type run struct {
	at      time.Duration
	token   string
	polling bool
}

// startWorkers returns workers whose every job ends as outcome says, and a way to see the runs so far.
func startWorkers(t *testing.T, outcome func(job) (time.Duration, error)) (*workers, func() []run) {
	var mu sync.Mutex
	var runs []run
	began := time.Now()
	w := newWorkers(t.Context(), func() {}, func(job job, polling bool) (time.Duration, error) {
		mu.Lock()
		runs = append(runs, run{time.Since(began), job.Value.Token, polling})
		mu.Unlock()
		return outcome(job)
	})
	return w, func() []run {
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(runs)
	}
}

func TestAJobRunsWhenItIsNewOrDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, runs := startWorkers(t, func(job) (time.Duration, error) { return 40 * time.Second, nil })
		for range 45 {
			w.update([]job{jobIn(1, 1, "first")})
			time.Sleep(pollInterval)
		}
		w.update([]job{jobIn(1, 1, "second")})
		synctest.Wait()
		w.update(nil)
		time.Sleep(time.Hour)
		want := []run{
			{0, "first", false}, {40 * time.Second, "first", true}, {80 * time.Second, "first", false},
			{90 * time.Second, "second", false},
		}
		if got := runs(); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestAFailingJobBacksOffToAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, runs := startWorkers(t, func(job) (time.Duration, error) { return 0, errors.New("the pool is down") })
		w.update([]job{jobIn(1, 1, "token")})
		time.Sleep(10 * time.Minute)
		all := runs()
		if len(all) < 12 {
			t.Fatalf("it ran only %d times", len(all))
		}
		for i, longest := 1, time.Second; i < len(all); i, longest = i+1, min(2*longest, time.Minute) {
			if wait := all[i].at - all[i-1].at; wait < longest/2 || wait > longest || all[i].polling {
				t.Errorf("run %d came after %s, as %+v: want a full pass within %s", i, wait, all[i], longest)
			}
		}
	})
}

func TestAnotherControllersWorkIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, runs := startWorkers(t, func(job) (time.Duration, error) { return 0, errors.Join(lease.ErrOtherWorker) })
		w.update([]job{jobIn(1, 1, "token")})
		time.Sleep(10 * lease.BriefWork)
		if all := runs(); len(all) != 11 || all[10].polling {
			t.Errorf("got %v, want a full pass every %s", all, lease.BriefWork)
		}
	})
}

func TestAPoolThatIsDownHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back := make(chan struct{})
		w, runs := startWorkers(t, func(job job) (time.Duration, error) {
			if job.Value.Token == "stuck" {
				<-back
			}
			return 0, nil
		})
		var table []job
		for image := range 100 {
			table = append(table, jobIn(1, image, "stuck"))
		}
		w.update(append(table, jobIn(2, 1, "quick")))
		if all := runs(); len(all) != workersPerPool+1 || !slices.Contains(all, run{token: "quick"}) || !w.backlogged() {
			t.Errorf("got %v, want the quick job beside %d stuck ones, and a backlog", all, workersPerPool)
		}
		close(back)
		if all := runs(); len(all) != 101 || w.backlogged() {
			t.Errorf("%d jobs ran once the pool was back, want each once", len(all))
		}
	})
}

func TestANewTokenWaitsForTheRunningJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, runs := startWorkers(t, func(job) (time.Duration, error) {
			time.Sleep(time.Minute)
			return 0, nil
		})
		w.update([]job{jobIn(1, 1, "first")})
		time.Sleep(time.Second)
		w.update([]job{jobIn(1, 1, "second")})
		time.Sleep(time.Hour)
		if got, want := runs(), []run{{0, "first", false}, {time.Minute, "second", false}}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
