package chaos

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

var fences = flag.Int64("fences", 0, "how many forced fences TestSharedChaos makes; 0 is one short round")

// lockTarget is how soon after a confirmed fence a survivor should have the lock. It is reported, and fails no run.
const lockTarget = 10 * time.Second

// sharedRun is a history of CephFS volumes, each mounted on every node. It goes in rounds, as one fault of a node then
// gives a fence on each volume.
type sharedRun struct {
	*run
	random *rand.Rand
	shares []*share
	bouts  []*bout
}

func TestSharedChaos(t *testing.T) {
	env := harness.Start(t, func(o *lab.Options) { o.Controllers, o.OSDs, o.MDS = 2, 3, 2 })
	// A failover waits this long for a node that is down. Ceph's default is 45 s.
	env.Run(t, "ceph", "config", "set", "mds", "mds_reconnect_timeout", "20")
	t.Log(env.Run(t, "ceph", "version"))
	chosen := cmp.Or(*seed, rand.Uint64N(1e9)+1)
	if t.Run("faults", func(t *testing.T) { fenceAmidFaults(t, env, chosen) }) {
		t.Run("without blocklist", func(t *testing.T) { fenceInNameOnly(t, env, chosen) })
	}
}

func newSharedRun(t *testing.T, env *harness.Env, volumes int, seed uint64) *sharedRun {
	r := &sharedRun{run: newRun(t, env), random: rand.New(rand.NewPCG(seed, 0))}
	metadata, err := r.admin.conn.OpenIOContext(lab.Filesystem + "-metadata")
	harness.Must(t, err)
	metadata.SetNamespace("csi")
	r.records = &admin{conn: r.admin.conn, io: metadata}
	for range volumes {
		r.addShare(t, seed)
	}
	return r
}

func fenceAmidFaults(t *testing.T, env *harness.Env, seed uint64) {
	count := *volumes
	if *fences == 0 {
		count = 2
	}
	r := newSharedRun(t, env, count, seed)
	title := fmt.Sprintf("make chaos SEED=%d MOUNTER=%s TESTFLAGS='-run TestSharedChaos -volumes=%d -fences=%d'",
		seed, r.Lab.Options.Mounter, count, *fences)
	t.Log(title)
	started := time.Now()
	outOfTime := func() bool { return *duration > 0 && time.Since(started) > *duration }
	for plan := range r.plans() {
		began := time.Now()
		r.play(plan)
		t.Logf("%s: %s, and %d forced fences so far", plan, time.Since(began).Round(time.Second), r.handovers.Load())
		if r.ctx.Err() != nil || r.handovers.Load() >= *fences || outOfTime() {
			break
		}
	}
	took := time.Since(started).Round(time.Second)
	r.audit(t)

	t.Logf("in %s: %d forced fences, %d acknowledged writes, %d faults",
		took, r.handovers.Load(), r.acks.Load(), len(r.faults))
	t.Log("faults:", r.faultsByKind())
	r.report(t)
	path := filepath.Join(*timelines, fmt.Sprintf("chaos-shared-%s-%d.html", r.Lab.Options.Mounter, seed))
	harness.Must(t, r.timeline.write(path, title, r.verdict()))
	t.Log("the timeline is", path)
	if err := r.verdict(); err != nil {
		t.Fatalf("%v\nto try the same faults again: %s", err, title)
	}
	if r.handovers.Load() < *fences {
		t.Errorf("fewer than %d forced fences", *fences)
	}
}

// fenceInNameOnly shows that the checks can fail: with no blocklist entry, a fenced client writes on.
func fenceInNameOnly(t *testing.T, env *harness.Env, seed uint64) {
	r := newSharedRun(t, env, 1, seed)
	harness.Must(t, leaveOut(env, true, "blocklist", "mds"))
	r.play(plan{node: unharmed(node1), ways: []way{byUnpublish}, curesEarly: true, withoutTeardown: true})
	s := r.shares[0]
	for what, err := range map[string]error{"data": s.checkFences(), "metadata": s.checkFiles()} {
		if !errors.Is(err, errAfterFence) {
			t.Fatalf("the check of %s should find that %v, and found: %v", what, errAfterFence, err)
		}
		t.Logf("found in the %s, as it should be: %v", what, err)
	}
	if err := r.verdict(); !errors.Is(err, errUnfenced) {
		t.Fatalf("the check of the blocklist should find that %v, and found: %v", errUnfenced, err)
	}
}

// report says how the bouts ended, and how long the survivors waited.
func (r *sharedRun) report(t *testing.T) {
	ways, waits := map[way]int{}, map[string][]time.Duration{}
	for _, b := range r.bouts {
		ways[b.way]++
		if b.evictedByCeph.Load() {
			ways["spared, and evicted by Ceph"]++
		}
		if b.synchronous && b.way.isForced() {
			ways["fenced, with the flag sync"]++
		}
		if b.lostAfterFsync {
			ways["fenced, and its fsync succeeded for lost data"]++
		}
		if !b.way.isForced() || b.confirmedAt.IsZero() || b.syncedAt.IsZero() {
			continue
		}
		note := func(what string, from, until time.Time) {
			if b.plan.failsOver() {
				what += ", beside an MDS failover"
			}
			waits[what] = append(waits[what], max(0, until.Sub(from)).Round(time.Millisecond))
		}
		note("from the confirmed fence to a survivor's lock", b.confirmedAt, b.lockedAt)
		note("from the confirmed fence to a survivor's fsync", b.confirmedAt, b.syncedAt)
		note("from the first call to the confirmed fence", b.calledAt, b.confirmedAt)
		note("from the first call to a survivor's lock", b.calledAt, b.lockedAt)
		if wait := b.lockedAt.Sub(b.confirmedAt); wait > lockTarget {
			t.Logf("slow: the lock of %s came %s after its fence at %s, in the round %q",
				b.name, wait.Round(time.Second), b.confirmedAt.Format(time.TimeOnly), b.plan)
		}
	}
	t.Log("the lock holders' ends:", ways)
	for _, what := range slices.Sorted(maps.Keys(waits)) {
		all := slices.Sorted(slices.Values(waits[what]))
		t.Logf("%s: median %s and worst %s of %d", what, all[len(all)/2], all[len(all)-1], len(all))
	}
}
