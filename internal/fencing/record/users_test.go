package record_test

import (
	"slices"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

func TestJudge(t *testing.T) {
	watcher := entity.User{Address: addressPrefix + "7", Watching: true}
	locker := entity.User{Address: addressPrefix + "7", Locking: true}
	kernel := entity.User{Address: addressPrefix + "7", Locking: true, Kernel: true}
	remote := entity.User{Address: "10.0.0.2:0/7", Locking: true, Kernel: true}
	mapping := []string{"grant a", "ticket a", "intend"}
	revoked := append(slices.Clone(mapping), "revoke 1")
	for name, c := range map[string]struct {
		steps    []string
		stranger record.ForeignClient
		staging  uint64
		want     record.Verdict
	}{
		"a hand-made map":                     {nil, record.ForeignClient{User: kernel}, 0, record.ThirdParty},
		"any other watcher":                   {nil, record.ForeignClient{User: watcher}, 0, record.ThirdParty},
		"a blocklisted watcher":               {nil, record.ForeignClient{User: watcher, Blocklisted: true}, 0, record.Harmless},
		"a blocklisted locker":                {nil, record.ForeignClient{User: locker, Blocklisted: true}, 0, record.Leftover},
		"a mirror daemon that watches":        {nil, record.ForeignClient{User: watcher, Mirror: true}, 0, record.Harmless},
		"a mirror daemon with the lock":       {nil, record.ForeignClient{User: locker, Mirror: true}, 0, record.ThirdParty},
		"a controller at work":                {nil, record.ForeignClient{User: locker, Controller: true, Answers: true}, 0, record.Harmless},
		"a silent controller":                 {nil, record.ForeignClient{User: locker, Controller: true}, 0, record.DeadController},
		"a map under way":                     {mapping, record.ForeignClient{User: kernel}, 0, record.Harmless},
		"what this staging's last try left":   {mapping, record.ForeignClient{User: kernel}, 1, record.Leftover},
		"a map whose grant has ended":         {revoked, record.ForeignClient{User: kernel}, 0, record.Leftover},
		"a map on another host than intended": {revoked, record.ForeignClient{User: remote}, 0, record.ThirdParty},
		"librbd on the intended host":         {revoked, record.ForeignClient{User: locker}, 0, record.ThirdParty},
	} {
		if got := newStory(t, c.steps...).load().Judge(c.stranger, c.staging); got != c.want {
			t.Errorf("%s: got verdict %d, want %d", name, got, c.want)
		}
	}
}

func TestIntentAccountsForOneClient(t *testing.T) {
	rec := newStory(t, "grant a", "ticket a", "intend", "revoke 1").load()
	rec.CondemnLeftover(record.ForeignClient{User: entity.User{Address: addressPrefix + "7", Kernel: true}}, 0)
	if got := rec.Judge(record.ForeignClient{User: entity.User{Address: addressPrefix + "8", Kernel: true}}, 0); got != record.ThirdParty {
		t.Fatalf("a second kernel client on the host has verdict %d", got)
	}
}

// Without its intent, a map under way would pass for a hand-made one, and hold the volume for good if its node died.
func TestLeftoverSparesTheIntentOfAMapUnderWay(t *testing.T) {
	rec := newStory(t, "grant a", "ticket a", "intend").load()
	rec.CondemnLeftover(record.ForeignClient{User: entity.User{Address: addressPrefix + "7", Locking: true, Kernel: true}, Blocklisted: true}, 0)
	if got, want := summary(rec), "a:1 granted, stray 7, intent a:1"; got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}
