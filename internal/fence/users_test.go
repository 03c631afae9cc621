package fence_test

import (
	"slices"
	"testing"

	"github.com/palisade-csi/palisade/internal/fence"
)

func TestJudge(t *testing.T) {
	watcher := fence.User{Address: addressPrefix + "7", Watching: true}
	locker := fence.User{Address: addressPrefix + "7", Locking: true}
	kernel := fence.User{Address: addressPrefix + "7", Locking: true, Kernel: true}
	remote := fence.User{Address: "10.0.0.2:0/7", Locking: true, Kernel: true}
	mapping := []string{"grant a", "ticket a", "intend"}
	revoked := append(slices.Clone(mapping), "revoke 1")
	for name, c := range map[string]struct {
		steps    []string
		stranger fence.Stranger
		staging  uint64
		want     fence.Verdict
	}{
		"a hand-made map":                     {nil, fence.Stranger{User: kernel}, 0, fence.Foreign},
		"any other watcher":                   {nil, fence.Stranger{User: watcher}, 0, fence.Foreign},
		"a blocklisted watcher":               {nil, fence.Stranger{User: watcher, Blocklisted: true}, 0, fence.Harmless},
		"a blocklisted locker":                {nil, fence.Stranger{User: locker, Blocklisted: true}, 0, fence.Leftover},
		"a mirror daemon that watches":        {nil, fence.Stranger{User: watcher, Mirror: true}, 0, fence.Harmless},
		"a mirror daemon with the lock":       {nil, fence.Stranger{User: locker, Mirror: true}, 0, fence.Foreign},
		"a controller at work":                {nil, fence.Stranger{User: locker, Controller: true, Answers: true}, 0, fence.Harmless},
		"a silent controller":                 {nil, fence.Stranger{User: locker, Controller: true}, 0, fence.DeadController},
		"a map under way":                     {mapping, fence.Stranger{User: kernel}, 0, fence.Harmless},
		"what this staging's last try left":   {mapping, fence.Stranger{User: kernel}, 1, fence.Leftover},
		"a map whose grant has ended":         {revoked, fence.Stranger{User: kernel}, 0, fence.Leftover},
		"a map on another host than intended": {revoked, fence.Stranger{User: remote}, 0, fence.Foreign},
		"librbd on the intended host":         {revoked, fence.Stranger{User: locker}, 0, fence.Foreign},
	} {
		if got := newStory(t, c.steps...).load().Judge(c.stranger, c.staging); got != c.want {
			t.Errorf("%s: got verdict %d, want %d", name, got, c.want)
		}
	}
}

func TestIntentAccountsForOneClient(t *testing.T) {
	record := newStory(t, "grant a", "ticket a", "intend", "revoke 1").load()
	record.CondemnLeftover(fence.Stranger{User: fence.User{Address: addressPrefix + "7", Kernel: true}}, 0)
	if got := record.Judge(fence.Stranger{User: fence.User{Address: addressPrefix + "8", Kernel: true}}, 0); got != fence.Foreign {
		t.Fatalf("a second kernel client on the host has verdict %d", got)
	}
}

// Without its intent, a map under way would pass for a hand-made one, and hold the volume for good if its node died.
func TestLeftoverSparesTheIntentOfAMapUnderWay(t *testing.T) {
	record := newStory(t, "grant a", "ticket a", "intend").load()
	record.CondemnLeftover(fence.Stranger{User: fence.User{Address: addressPrefix + "7", Locking: true, Kernel: true}, Blocklisted: true}, 0)
	if got, want := summary(record), "a:1 granted, stray 7, intent a:1"; got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}
