//go:build failpoints

package model

import (
	"errors"
	"flag"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

var (
	moreCalls  = flag.Uint("more-calls", 0, "allow this many more calls in each search")
	moreFaults = flag.Uint("more-faults", 0, "allow this many more faults in each search")
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	os.Exit(m.Run())
}

var (
	granted      = []call{{kind: publish, node: 1}}
	writing      = []call{{kind: publish, node: 1}, {kind: stage, node: 1}}
	mountedTwice = append(slices.Clone(writing), call{kind: publish, node: 2}, call{kind: stage, node: 2})
	released     = []call{{kind: publish, node: 1}, {kind: stage, node: 1}, {kind: release, node: 1}}
)

func partitioned(w *world) { w.watching = 0 }

// lockBroken is what a snapshot does to a partitioned holder: Ceph blocklists it for an hour.
func lockBroken(w *world) { w.watching, w.locker, w.listed, w.brief = 0, 0, only(1), only(1) }

func rebooted(w *world) { w.reboot(1) }
func killed(w *world)   { w.abandon(1) }
func evicted(w *world)  { w.evict(1) }

func openedBy(kind clientKind) func(*world) {
	return func(w *world) { w.open(w.connect(kind, 0, 0), true) }
}

func TestPromisesHoldInEveryInterleaving(t *testing.T) {
	total := 0
	for _, s := range []setting{
		{name: "new volume", blank: true, calls: 3, faults: 1},
		{name: "blank and granted", blank: true, before: granted, calls: 3, faults: 1},
		{name: "holder writing", before: writing, calls: 3, faults: 1},
		{name: "holder partitioned", before: writing, then: partitioned, calls: 4},
		{name: "holder released", before: released, calls: 3, faults: 1},
		{name: "short blocklist entry", before: writing, then: lockBroken, calls: 2, faults: 1},
		{name: "short blocklist entry, handover", before: writing, then: lockBroken, calls: 3},
		{name: "many writers", shared: true, before: writing, calls: 3, faults: 1},
		{name: "dead controller has the lock", then: openedBy(deadController), calls: 3, faults: 1},
		{name: "foreign client has the lock", before: granted, then: openedBy(foreignClient), calls: 3, faults: 1},
	} {
		for _, path := range []string{"fuse", "krbd"} {
			s.kernel = path == "krbd"
			t.Run(s.name+"/"+path, func(t *testing.T) { total += expectKept(t, s) })
		}
	}
	t.Logf("%d states in all", total)
}

func TestPromisesHoldOnCephFS(t *testing.T) {
	total := 0
	for _, s := range []setting{
		{name: "two mounts", shared: true, before: mountedTwice, calls: 2, faults: 1},
		{name: "two mounts, two faults", shared: true, before: mountedTwice, calls: 1, faults: 2, evictions: true},
		{name: "one rebooted", shared: true, before: mountedTwice, then: rebooted, calls: 2},
		{name: "one killed", shared: true, before: mountedTwice, then: killed, calls: 2},
		{name: "one killed, two faults", shared: true, before: mountedTwice, then: killed, calls: 1, faults: 2},
		{name: "one evicted", shared: true, before: mountedTwice, then: evicted, calls: 2},
		{name: "single writer", before: writing, calls: 2, faults: 1},
		{name: "single writer partitioned", before: writing, then: partitioned, calls: 3},
	} {
		s.cephFS = true
		t.Run(s.name, func(t *testing.T) { total += expectKept(t, s) })
	}
	t.Logf("%d states in all", total)
}

func expectKept(t *testing.T, s setting) (states int) {
	t.Helper()
	s.calls, s.faults = s.calls+uint8(*moreCalls), s.faults+uint8(*moreFaults)
	states, broken := explore(s)
	t.Logf("%d calls, %d faults: %d states", s.calls, s.faults, states)
	if broken != nil {
		t.Fatal(broken)
	}
	return states
}

func TestEachSafeguardIsNeeded(t *testing.T) {
	for _, mutant := range []struct {
		setting
		want error
	}{
		{setting{name: "blocklist", before: writing, then: partitioned, calls: 3, writesOnly: true}, errTwoWriters},
		{setting{name: "registration", before: granted, calls: 3, writesOnly: true}, errTwoWriters},
		{setting{name: "epoch", before: writing, calls: 3}, errBystander},
		{setting{name: "mds", cephFS: true, shared: true, before: mountedTwice, calls: 1}, errSession},
	} {
		t.Run(mutant.name, func(t *testing.T) {
			if _, broken := explore(mutant.setting); broken != nil {
				t.Fatalf("with the safeguard: %v", broken)
			}
			dir := t.TempDir()
			t.Setenv("PALISADE_FAILPOINT_DIR", dir)
			if err := os.WriteFile(filepath.Join(dir, "without."+mutant.name), nil, 0o600); err != nil {
				t.Fatal(err)
			}
			expectBroken(t, mutant.setting, mutant.want)
		})
	}
}

func TestEachHalfOfTheMDSsPartIsNeeded(t *testing.T) {
	whole := setting{cephFS: true, shared: true, before: mountedTwice, calls: 1, faults: 1}
	t.Run("map", func(t *testing.T) {
		s := whole
		s.noMapWait = true
		expectBroken(t, s, errSession)
	})
	t.Run("session", func(t *testing.T) {
		s := whole
		s.noSessionList = true
		expectBroken(t, s, errSession)
	})
}

// An MDS raises its barrier only as it drops a session. This shows that the assumption about that is a real one.
func TestASessionThatEndedBeforeItsFenceRaisesNoBarrier(t *testing.T) {
	s := setting{cephFS: true, shared: true, before: mountedTwice, calls: 1, judgesEarlyEnds: true}
	for name, then := range map[string]func(*world){"evicted": evicted, "timed out": func(w *world) { w.timeOut(1) }} {
		s.then = then
		t.Run(name, func(t *testing.T) { expectBroken(t, s, errOlderMount) })
	}
}

// Monitors take commands from a blocklisted client, so a stalled repairer cannot be fenced. This shows that the
// assumption about its timeout is a real one.
func TestRemovalAfterTheTimeoutLiftsAFence(t *testing.T) {
	s := setting{before: writing, then: lockBroken, calls: 2, faults: 1, lateRemovals: true}
	expectBroken(t, s, errOpen)
}

func expectBroken(t *testing.T, s setting, want error) {
	t.Helper()
	_, broken := explore(s)
	if !errors.Is(broken, want) {
		t.Fatalf("the search should find that %v, and found: %v", want, broken)
	}
	t.Logf("found, as it should be: %v", broken)
}
