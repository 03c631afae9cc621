//go:build e2e

package e2e

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

var rounds = flag.Int("rounds", 10, "how often TestFailoverTimes makes each fault")

// kubeletCycle is the time between a kubelet's renewals of its Lease, and between its status reports.
const kubeletCycle = 10 * time.Second

type fault struct {
	name        string
	cause, cure func(*cluster.Host) error
	// after is the pods' failover-after annotation.
	after                                  string
	hitsLeader, fromNotReady, killsMappers bool
}

// TestFailoverTimes is "make bench-failover". How long a failover takes depends on where the two kubelets are in
// their cycles, and a suite that does the same each time would always meet them at one point.
func TestFailoverTimes(t *testing.T) {
	s := newSuite(t)
	s.helm(t, withLab)
	s.awaitHealthy(t)
	kill, boot := (*cluster.Host).Kill, (*cluster.Host).Boot
	kubectl := func(arguments ...string) func(*cluster.Host) error {
		return func(h *cluster.Host) error { _, err := s.Kubectl("", append(arguments, h.Name)...); return err }
	}
	drain, uncordon := kubectl("drain", "--ignore-daemonsets", "--delete-emptydir-data"), kubectl("uncordon")
	for _, f := range []fault{
		{name: "Killed", cause: kill, cure: boot},
		{name: "CutOff", cause: (*cluster.Host).Cut, cure: (*cluster.Host).Heal},
		{name: "LeaderKilled", cause: kill, cure: boot, hitsLeader: true},
		{name: "KilledAfter4s", cause: kill, cure: boot, after: "4s"},
		{name: "LeaderKilledAfter4s", cause: kill, cure: boot, after: "4s", hitsLeader: true},
		{name: "MapperKilled", killsMappers: true, cure: func(*cluster.Host) error { return nil }},
		{name: "Drained", cause: drain, cure: uncordon},
		{name: "LeaderDrained", cause: drain, cure: uncordon, hitsLeader: true},
		{name: "LeaderLostCeph", cause: s.cutFromCeph, cure: reconnectToCeph, hitsLeader: true},
		{
			name: "KubeletStopped", fromNotReady: true,
			cause: func(h *cluster.Host) error { return h.Stop("kubelet") }, cure: func(h *cluster.Host) error { return h.Start("kubelet") },
		},
	} {
		if !t.Run(f.name, func(t *testing.T) { s.timeFailovers(t, f) }) {
			s.describeFailure(t)
			return
		}
	}
}

func (s *suite) timeFailovers(t *testing.T, f fault) {
	kinds := []string{"", "Deployment", "Job"}
	times := make([][]time.Duration, len(kinds))
	for range *rounds {
		// New workloads each time, since a Job's backoff and an eviction's grow with each fault.
		var writers []writer
		for _, kind := range kinds {
			writers = append(writers, writer{Name: fmt.Sprintf("w%x", rand.Uint32()), Kind: kind, After: f.after})
		}
		round := s.timeFailover(t, f, writers)
		t.Log(round)
		for i, took := range round {
			times[i] = append(times[i], took)
		}
	}
	for i, kind := range kinds {
		slices.Sort(times[i])
		s.figures = append(s.figures, fmt.Sprintf("%6.1f s least, %5.1f s median, %5.1f s most  %s: %s",
			times[i][0].Seconds(), times[i][*rounds/2].Seconds(), times[i][*rounds-1].Seconds(), f.name, cmp.Or(kind, "StatefulSet")))
	}
}

// timeFailover returns how long each writer took to write again.
func (s *suite) timeFailover(t *testing.T, f fault, writers []writer) (times []time.Duration) {
	heir, victim := s.controllerNodes(t)
	if f.hitsLeader {
		heir, victim = victim, heir
	}
	writers = s.startOn(t, victim, writers...)
	s.prefer(t, heir)
	var stagings []staging
	for _, w := range writers {
		stagings = append(stagings, s.stagingOf(t, victim, w))
	}
	time.Sleep(rand.N(kubeletCycle))

	start := time.Now()
	if f.killsMappers {
		for _, staged := range stagings {
			must(t, killMapper(victim, staged))
		}
	} else {
		must(t, f.cause(victim))
	}
	if f.fromNotReady {
		start = s.awaitNotReady(t, victim)
	}
	for _, w := range writers {
		times = append(times, w.awaitRestart(t, start).Sub(start).Round(100*time.Millisecond))
	}
	must(t, f.cure(victim))
	s.removeWriters(t, writers...)
	s.awaitReturn(t, victim)
	return times
}
