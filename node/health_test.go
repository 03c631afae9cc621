package node

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/volume"
)

func reasonOf(health volume.Health) (reason volume.Reason) {
	for _, condition := range health {
		reason += condition.Reason
	}
	return reason
}

func TestHealthWithoutCeph(t *testing.T) {
	for want, attachments := range map[volume.Reason][]*attachment{
		volume.MappingGone: {stagedAt("/staging"), {Handle: testHandle, Phase: phaseLost}},
		volume.MappingFenced: {
			{Handle: testHandle, Phase: phaseLost, Fenced: true}, {Handle: testHandle, Phase: phaseUnstaging, Fenced: true},
		},
	} {
		for _, a := range attachments {
			request := &csi.NodeGetVolumeHealthRequest{VolumeId: testHandle}
			response, err := newTestService(t, a).NodeGetVolumeHealth(t.Context(), request)
			must(t, err)
			if got := response.VolumeHealth.HealthStatuses; len(got) == 0 || got[0].Reason != string(want) {
				t.Errorf("%s: got %v, want %s", a.Phase, got, want)
			}
		}
	}
}

func TestDeadTargetsAreReportedWhenSeenTwice(t *testing.T) {
	a := stagedAt("/staging", target{Path: "/ready", Ready: true}, target{Path: "/unfinished"})
	reporter := &healthReporter{Service: newTestService(t, a)}
	unwell, dead := reporter.examineAll(t.Context())
	if reasonOf(unwell[testHandle]) != volume.MappingGone || len(dead) > 0 {
		t.Errorf("first round: %v, %v", unwell, dead)
	}
	_, dead = reporter.examineAll(t.Context())
	got := dead[testHandle]
	if got.Cause != "its mapper process has died" || !slices.Equal(got.Paths, []string{"/ready"}) {
		t.Errorf("second round: %v", dead)
	}
}

func TestWhichTargetsAreDead(t *testing.T) {
	a := stagedAt("/staging", target{Path: "/old", Ready: true, Stale: true}, target{Path: "/new", Ready: true})
	for reason, want := range map[volume.Reason]string{
		volume.IOStalled: "/old", volume.FilesystemErrors: "/old",
		volume.FilesystemReadOnly: "/old /new", volume.MappingFenced: "/old /new",
	} {
		if got := strings.Join(a.deadTargets(volume.Health{{Reason: reason}}).Paths, " "); got != want {
			t.Errorf("%s: got %q, want %q", reason, got, want)
		}
	}
}

func TestAStallNeedsWaitingRequestsAndNoProgress(t *testing.T) {
	var monitor stallMonitor
	start, a := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC), stagedAt("/staging")
	for _, round := range []struct {
		second int
		writes blockdev.Activity
		since  string
	}{
		{0, blockdev.Activity{Ended: 5}, ""},
		{60, blockdev.Activity{Ended: 5}, ""},
		{70, blockdev.Activity{Waiting: 1, Ended: 5}, ""},
		{90, blockdev.Activity{Waiting: 9, Ended: 5}, "00:01:10Z"},
		{100, blockdev.Activity{Waiting: 9, Ended: 6}, ""},
	} {
		now := start.Add(time.Duration(round.second) * time.Second)
		monitor.observe([]*attachment{a}, func(blockdev.Device) (_, _ blockdev.Activity, _ error) {
			return blockdev.Activity{Waiting: 1, Ended: uint64(round.second)}, round.writes, nil
		}, now)
		got := monitor.health(a.Mapping, now)
		want := "writes have waited for Ceph since 2026-01-01T" + round.since
		if (len(got) == 0) != (round.since == "") || len(got) > 0 && !strings.HasPrefix(got[0].Message, want) {
			t.Errorf("at %d s: got %v", round.second, got)
		}
	}
	if got := monitor.health(a.Mapping, start.Add(time.Hour)); reasonOf(got) != volume.IOStalled {
		t.Errorf("long after the last observation: got %v", got)
	}
}

func TestKeyHealth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mapped := ceph.Login{User: "old"}
		current, answer := mapped, error(nil)
		keys := newKeyCache(ceph.NewClient(ceph.Config{}))
		keys.login = func(volume.Backing, string, ceph.Secrets) (ceph.Login, error) { return current, nil }
		keys.try = func(ceph.Login) error { return answer }
		keys.keepLogin(testHandle, mapped)
		a := &attachment{Handle: testHandle, Key: fingerprintOf(mapped, true)}
		expectAfter := func(wait time.Duration, want volume.Reason) {
			t.Helper()
			time.Sleep(wait)
			if got := reasonOf(keys.health(t.Context(), a, time.Minute)); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		expectAfter(0, "")
		current.User = "new"
		answer = volume.ErrUnauthenticated
		expectAfter(time.Second, volume.KeyReplaced) // too soon for another try
		expectAfter(time.Minute, volume.KeyGone)
		answer = volume.ErrUnavailable
		expectAfter(2*time.Minute, volume.KeyGone) // an outage says nothing about the key
		answer = nil
		expectAfter(2*time.Minute, volume.KeyReplaced)
	})
}
