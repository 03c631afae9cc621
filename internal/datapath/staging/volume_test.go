package staging

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func (n *fakeNode) expectNothingLeft() {
	n.t.Helper()
	rec := n.record()
	if n.mapped || n.mounted || n.limited || n.remembered || rec.Registered(address) || len(rec.Intents) > 0 {
		n.t.Errorf("after %q something is left: %+v", n.steps, n)
	}
}

func TestWhatIsFormatted(t *testing.T) {
	for name, c := range map[string]struct {
		access                      volume.Access
		before, after               volume.Content
		hasData, formatted, refused bool
	}{
		"blank":            {access: writer, before: volume.Blank, after: volume.Used, formatted: true},
		"filled by hand":   {access: writer, before: volume.Blank, after: volume.Used, hasData: true},
		"used, and zeroed": {access: writer, before: volume.Used, after: volume.Used},
		"blank, read-only": {access: reader, before: volume.Blank, after: volume.Blank, refused: true},
		"block":            {access: blockWriter, before: volume.Blank, after: volume.Used},
		"block, read-only": {access: blockReader, before: volume.Blank, after: volume.Blank},
		"an unfinished mkfs": {
			access: writer, before: volume.Formatting, after: volume.Used, hasData: true, formatted: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, c.access, c.before)
			n.hasData = c.hasData
			err := n.volume().Stage()
			if errors.Is(err, volume.ErrRefused) != c.refused || n.staged == c.refused {
				t.Fatalf("staged = %t, with the error %v", n.staged, err)
			}
			if content := n.record().Content; content != c.after || n.did("format") != c.formatted {
				t.Errorf("the volume is %s after %q", content, n.steps)
			}
			n.must(n.volume().Unstage(false))
			n.expectNothingLeft()
		})
	}
}

func TestAFailureAtAnyStepOfStagingIsUndone(t *testing.T) {
	for _, access := range []volume.Access{writer, blockWriter} {
		whole := newNode(t, access, volume.Blank)
		whole.must(whole.volume().Stage())
		for i, step := range whole.steps {
			n := newNode(t, access, volume.Blank)
			n.failAt = i + 1
			if err := n.volume().Stage(); !errors.Is(err, errInjected) {
				t.Fatalf("%s, step %d (%s): got %v", access, i+1, step, err)
			}
			n.expectNothingLeft()
			n.must(n.volume().Stage())
		}
	}
}

func TestAFailedUnstageCanBeRepeated(t *testing.T) {
	for _, step := range []string{"unmount", "unmap", "forget"} {
		n := newNode(t, writer, volume.Used)
		n.must(n.volume().Stage())
		n.failing = step
		if err := n.volume().Unstage(false); !errors.Is(err, errInjected) || !n.remembered {
			t.Errorf("%s: remembered = %t, with the error %v", step, n.remembered, err)
		}
		if n.mounted && !n.mapped || n.mapped && !n.record().Registered(address) {
			t.Errorf("%s: a lower layer went before an upper one: %q", step, n.steps)
		}
		n.failing = ""
		n.must(n.volume().Unstage(false))
		n.expectNothingLeft()
	}
}

func TestAFailedUndoIsReportedToo(t *testing.T) {
	n := newNode(t, reader, volume.Blank)
	n.failing = "unmap"
	err := n.volume().Stage()
	if !errors.Is(err, volume.ErrRefused) || !errors.Is(err, errInjected) || !n.remembered {
		t.Errorf("remembered = %t, with the error %v", n.remembered, err)
	}
	if !strings.HasPrefix(err.Error(), "explained: volume rbd/image: it has no filesystem yet") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyACleanCloseTakesTheClientOutOfTheRecord(t *testing.T) {
	for name, spoil := range map[string]func(*fakeNode) (force bool){
		"forced":       func(*fakeNode) bool { return true },
		"no flush":     func(n *fakeNode) bool { n.closesUncleanly = true; return false },
		"already gone": func(n *fakeNode) bool { n.mapped = false; return false },
		"Ceph is away": func(n *fakeNode) bool { n.failing = "ceph"; return false },
	} {
		n := newNode(t, writer, volume.Used)
		n.must(n.volume().Stage())
		force := spoil(n)
		n.must(n.volume().Unstage(force))
		if n.mapped || n.remembered || !n.record().Registered(address) {
			t.Errorf("%s: %+v", name, n)
		}
	}

	n := newNode(t, writer, volume.Used)
	n.failing, n.closesUncleanly = "mount", true
	if err := n.volume().Stage(); err == nil || !n.record().Registered(address) {
		t.Errorf("after a failed staging (%v): %s", err, n.ceph.stored)
	}
}

func TestOrderOfUnstaging(t *testing.T) {
	for _, c := range []struct {
		access volume.Access
		force  bool
		want   string
	}{
		{writer, false, "lift unmount unmap ceph forget"},
		{writer, true, "lift unmap unmount forget"},
		{blockWriter, false, "lift unbind unmap ceph forget"},
		{blockWriter, true, "lift unbind unmap forget"},
	} {
		n := newNode(t, c.access, volume.Used)
		n.must(n.volume().Stage())
		n.steps = nil
		n.must(n.volume().Unstage(c.force))
		if got := strings.Join(n.steps, " "); got != c.want {
			t.Errorf("%s, force = %t: got %q, want %q", c.access, c.force, got, c.want)
		}
	}
}

func TestANodeThatLosesItsGrantStopsStaging(t *testing.T) {
	for lostAt, never := range map[string]string{
		"plan": "connect", "connect": "serve", "find mkfs": "format", "format": "mount",
	} {
		n := newNode(t, writer, volume.Blank)
		n.before = func(step string) {
			if step == lostAt {
				n.change(func(rec *record.Record) { rec.Revoke(rec.Epochs(node, handle), "test") })
			}
		}
		if err := n.volume().Stage(); !errors.Is(err, volume.ErrRefused) || n.did(never) || n.mapped {
			t.Errorf("lost at %s: got %v after %q", lostAt, err, n.steps)
		}
	}
}

func TestAReplayLeavesNoMapping(t *testing.T) {
	for _, unclean := range []bool{false, true} {
		n := newNode(t, reader, volume.Used)
		n.must(n.volume().Stage())
		n.change(func(rec *record.Record) { n.must(rec.BeginReplay(address)) })
		n.must(n.volume().Unstage(false))

		n.steps, n.closesUncleanly = nil, unclean
		replay := n.volume()
		replay.Replay = true
		n.must(replay.Stage())
		n.expectNothingLeft()
		rec := n.record()
		if !n.did("mount") || n.did("limit") || rec.Holder(node, handle).Replaying || rec.Settled() == unclean {
			t.Errorf("unclean = %t: %s after %q", unclean, n.ceph.stored, n.steps)
		}
	}
}

func TestHealthStopsAtAnInaccessibleLayer(t *testing.T) {
	stalled := volume.Health{{Severity: volume.Degraded, Reason: volume.IOStalled}}
	gone := volume.Health{{Severity: volume.Inaccessible, Reason: volume.MappingGone}}
	damaged := volume.Health{{Severity: volume.Degraded, Reason: volume.FilesystemErrors}}
	for _, c := range []struct {
		access        volume.Access
		mapping, want volume.Health
	}{
		{writer, nil, damaged},
		{writer, stalled, slices.Concat(stalled, damaged)},
		{writer, gone, gone},
		{blockWriter, stalled, stalled},
	} {
		n := newNode(t, c.access, volume.Used)
		n.mappingHealth, n.filesystemHealth = c.mapping, damaged
		if got := n.volume().Health(); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", c.access, got, c.want)
		}
	}
}

// When a plugin is killed during a map, the kernel may drop the mapping and fail to give back the image's lock.
func TestLockOfAnInterruptedMapStaysOurs(t *testing.T) {
	for name, c := range map[string]struct {
		user entity.User
		want record.Verdict
	}{
		"its lock":            {entity.User{Address: address, Kernel: true, Locking: true}, record.Leftover},
		"another host's lock": {entity.User{Address: "10.0.0.2:0/1", Kernel: true, Locking: true}, record.ThirdParty},
		"a lock of librbd":    {entity.User{Address: address, Locking: true}, record.ThirdParty},
		"a watch":             {entity.User{Address: address, Kernel: true, Watching: true}, record.ThirdParty},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, blockWriter, volume.Used)
			ticket := n.record().Holder(node, handle).Ticket()
			n.change(func(rec *record.Record) { rec.Intend(ticket, address.Host()) })
			n.saved, n.remembered, n.closesUncleanly = Client{Ticket: ticket}, true, true
			n.ceph.users = []entity.User{c.user}

			n.must(n.volume().Unstage(false))
			if got := n.record().Judge(record.ForeignClient{User: c.user}, ticket.Epoch); got != c.want {
				t.Errorf("the verdict is %d, want %d, with the record %s", got, c.want, n.ceph.stored)
			}
			if c.want == record.ThirdParty {
				n.expectNothingLeft()
			}
		})
	}
}
