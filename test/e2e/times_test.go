//go:build e2e

package e2e

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

var rounds = flag.Int("rounds", 10, "how often TestFailoverTimes makes each fault")

const (
	// kubeletCycle is the time between a kubelet's renewals of its Lease, and between its status reports.
	kubeletCycle = 10 * time.Second
	// blip is short of the 3 s off the network that can count as a failure.
	blip      = 2 * time.Second
	watchPoll = 20 * time.Millisecond
)

// TestFailoverTimes is "make bench-failover". How long a failover takes depends on where the two kubelets are in
// their cycles, and a suite that does the same each time would always meet them at one point.
func TestFailoverTimes(t *testing.T) {
	s := newSuite(t)
	s.install(t)
	for _, f := range []fault{
		{name: "killed", cause: (*cluster.Host).Kill, cure: (*cluster.Host).Boot},
		{name: "cut off", cause: (*cluster.Host).Cut, cure: (*cluster.Host).Heal},
		{
			name: "kubelet stopped", fromNotReady: true,
			cause: func(h *cluster.Host) error { return h.Stop("kubelet") }, cure: func(h *cluster.Host) error { return h.Start("kubelet") },
		},
		{name: "killed with the leader", hitsLeader: true, cause: (*cluster.Host).Kill, cure: (*cluster.Host).Boot},
	} {
		if !t.Run(f.name, func(t *testing.T) { s.timeFailovers(t, f) }) {
			s.describeFailure(t)
			return
		}
	}
	t.Run("blips", s.blips)
}

type fault struct {
	name                     string
	cause, cure              func(*cluster.Host) error
	hitsLeader, fromNotReady bool
}

func (s *suite) timeFailovers(t *testing.T, f fault) {
	parts := []string{"in all", "until the pods are replaced", "until the new kubelet reports the volumes", "until the first write"}
	times := make([][]time.Duration, len(parts))
	for range *rounds {
		heir, victim := s.controllerNodes(t)
		if f.hitsLeader {
			heir, victim = victim, heir
		}
		s.gatherOn(t, victim)
		s.prefer(t, heir)
		eventually(t, func() error { return s.reportsVolumes(t, heir, 0) })
		time.Sleep(rand.N(kubeletCycle))

		seen := s.watchFailover(t, victim, heir)
		start := time.Now()
		must(t, f.cause(victim))
		end := s.awaitFailover(t, victim, start)
		if f.fromNotReady {
			s.awaitNotReady(t, victim)
		}
		steps := seen()
		if f.fromNotReady {
			start = steps.notReady
		}
		round := []time.Duration{end.Sub(start), steps.replaced.Sub(start), steps.reported.Sub(steps.replaced), end.Sub(steps.reported)}
		t.Log(round)
		for i, took := range round {
			times[i] = append(times[i], took)
		}
		must(t, f.cure(victim))
		s.awaitReturn(t, victim)
	}
	for i, part := range parts {
		slices.Sort(times[i])
		s.figures = append(s.figures, fmt.Sprintf("%6.1f s least, %5.1f s median, %5.1f s most  %s: %s",
			times[i][0].Seconds(), times[i][*rounds/2].Seconds(), times[i][*rounds-1].Seconds(), f.name, part))
	}
}

func (s *suite) reportsVolumes(t *testing.T, host *cluster.Host, want int) error {
	node, err := s.api.Nodes.Get(t.Context(), host.Name)
	if err == nil && len(node.Status.VolumesInUse) != want {
		return fmt.Errorf("%s reports %d volumes in use", host.Name, len(node.Status.VolumesInUse))
	}
	return err
}

// failoverSteps are when each step was first seen.
type failoverSteps struct{ notReady, replaced, reported time.Time }

// watchFailover watches until seen is called.
func (s *suite) watchFailover(t *testing.T, victim, heir *cluster.Host) (seen func() failoverSteps) {
	ctx, stop := context.WithCancel(t.Context())
	nodes, pods := s.api.Nodes.Mirror(ctx, nil), s.api.Pods.In("default").Mirror(ctx, nil)
	for !nodes.Filled() || !pods.Filled() {
		time.Sleep(watchPoll)
	}
	elsewhere := func(w writer) bool {
		pod := pods.Get("default", w.pod())
		return pod == nil || pod.Spec.NodeName != heir.Name
	}
	note := func(step *time.Time, reached bool) {
		if reached && step.IsZero() {
			*step = time.Now()
		}
	}
	done := make(chan failoverSteps, 1)
	go func() {
		var steps failoverSteps
		for ; ctx.Err() == nil; time.Sleep(watchPoll) {
			note(&steps.notReady, unknown(nodes.Get("", victim.Name)))
			note(&steps.replaced, !slices.ContainsFunc(s.writers, elsewhere))
			note(&steps.reported, len(nodes.Get("", heir.Name).Status.VolumesInUse) == len(s.writers))
		}
		done <- steps
	}()
	return func() failoverSteps {
		time.Sleep(time.Second) // a watch can be behind a call
		stop()
		return <-done
	}
}

func (s *suite) blips(t *testing.T) {
	holder, _ := s.gatherAwayFromCeph(t)
	calm := s.expectCalm(t)
	for range *rounds {
		must(t, holder.Cut())
		time.Sleep(blip)
		must(t, holder.Heal())
		time.Sleep(kubeletCycle/2 + rand.N(kubeletCycle/2))
	}
	calm(t)
}
