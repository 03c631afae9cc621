package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/palisade-csi/palisade/internal/state"
)

// way is what becomes of the mount that holds a volume's lock.
type way string

const (
	byUnpublish way = "Unpublish"
	byRelease   way = "release"
	// byStagingAgain is for a dead mount, which its node has a controller fence.
	byStagingAgain way = "staged again"
	// spared is no fence: the mount is a bystander to the fences of its node's other mounts.
	spared way = "spared"
)

func (w way) isForced() bool { return w == byUnpublish || w == byRelease }

const (
	scribblePause = 250 * time.Millisecond
	// sessionTimeout is a little less than Ceph's, after which it may evict a silent client that holds up others.
	sessionTimeout = 40 * time.Second
)

var errTwoLockers = errors.New("a survivor has the lock while its holder is neither fenced nor done")

// bout is one volume's part of a round. One mount holds the lock and writes, and the others wait for the lock.
type bout struct {
	*share
	plan   plan
	way    way
	holder *mount
	turn   *pod

	// fenced fires once the fence is confirmed, cured when the holder's node is back, and yielding before it unlocks.
	fenced, cured, yielding *signal
	holderDone, othersDone  *signal
	evictedByCeph           atomic.Bool

	calledTick            int64
	calledAt, confirmedAt time.Time
	// lostAfterFsync is set if the holder's fsync succeeded for data that the fence had cost it.
	lostAfterFsync bool
	// lockedAt and syncedAt are those of the first survivor.
	first              sync.Once
	lockedAt, syncedAt time.Time
}

func newBout(s *share, p plan, w way) *bout {
	return &bout{
		share: s, plan: p, way: w,
		fenced: newSignal(), cured: newSignal(), yielding: newSignal(),
		holderDone: newSignal(), othersDone: newSignal(),
	}
}

// begin returns once the holder has the lock, fsynced data, dirty data and a new file.
func (b *bout) begin() {
	var survivors []*mount
	for _, node := range b.NodeNames() {
		switch m := b.mountOn(node); {
		case m == nil:
			return
		case node == b.plan.node.target:
			b.holder = m
		default:
			survivors = append(survivors, m)
		}
	}
	var err error
	if b.turn, err = b.takeTurn(b.holder); err == nil {
		err = b.turn.readAll(true)
	}
	for n := 0; n < kindsOfWrite && err == nil; n++ {
		err = b.scribble(b.turn, n)
	}
	if err != nil {
		b.blame(b.holder, err)
		return
	}
	if b.way != spared {
		b.holder.doomed.fire()
	}
	go b.hold()
	go func() {
		sideBySide(survivors, func(m *mount) { b.blame(m, b.survive(m)) })
		b.othersDone.fire()
	}()
}

// hold writes on, whatever errors it gets, until it has tried each kind of write since its node came back.
func (b *bout) hold() {
	defer b.holderDone.fire()
	end := b.timeline.begin(b.holder.lane(), "pod", fmt.Sprintf("pod %d, client %s", b.turn.number, b.holder.address))
	var failure error
	for n, left := kindsOfWrite, kindsOfWrite; left > 0 && b.ctx.Err() == nil; n++ {
		if b.await(b.cured.done, scribblePause) {
			left--
		}
		if failure = cmp.Or(failure, b.scribble(b.turn, n)); failure != nil {
			b.await(b.cured.done, stuckAfter)
		}
	}
	b.yielding.fire()
	failure = cmp.Or(failure, b.turn.syncDirty(), b.turn.closeAll(), b.holder.lock.Flock(b.ctx, syscall.LOCK_UN))
	if end(failure); b.way == spared {
		b.blame(b.holder, failure)
	}
}

// survive takes the lock after the holder, reads what that left, and writes over it.
func (b *bout) survive(m *mount) error {
	p, err := b.takeTurn(m)
	if err != nil {
		return err
	}
	locked := time.Now()
	if !b.holder.doomed.isFired() && !b.yielding.isFired() {
		b.blame(b.holder, errTwoLockers)
	}
	end := b.timeline.begin(m.lane(), "pod", fmt.Sprintf("pod %d, client %s", p.number, m.address))
	err = p.readAll(false)
	for slot := 0; slot < slots && err == nil; slot++ {
		err = p.write(slot)
	}
	b.first.Do(func() {
		b.lockedAt, b.syncedAt = locked, time.Now()
		if err == nil && b.way.isForced() && b.await(b.fenced.done, stuckAfter) {
			err = b.lookForLastFile(m, b.turn)
		}
	})
	err = cmp.Or(err, p.closeAll(), m.lock.Flock(b.ctx, syscall.LOCK_UN))
	end(err)
	return err
}

// fence takes the volume from the holder, which is not told.
func (b *bout) fence() {
	if b.calledTick = b.tick(); !b.way.isForced() {
		return
	}
	node := b.holder.node.Name
	if b.calledAt = time.Now(); b.way == byUnpublish {
		b.unpublish(node)
	} else {
		b.insist(b.name, "release from "+node, func(ctx context.Context) error {
			_, err := b.Output(ctx, "palisade", "release", b.id, "--node", node, "--yes")
			return err
		})
	}
	if b.ctx.Err() != nil {
		return
	}
	b.confirmedAt = time.Now()
	b.turnsMu.Lock()
	b.fencedAt[b.turn] = b.tick()
	b.turnsMu.Unlock()
	b.fenced.fire()
	b.handovers.Add(1)
	if !b.plan.curesEarly {
		b.require(b.othersDone, "the survivors do not get the lock")
	}
}

// end is for when every fault has been cured.
func (b *bout) end() {
	b.cured.fire()
	if !b.require(b.holderDone, "the holder's I/O hangs") {
		return
	}
	if b.way == byStagingAgain {
		b.drop(b.holder)
		b.mountOn(b.holder.node.Name)
	}
	if !b.require(b.othersDone, "the survivors do not get the lock") {
		return
	}
	if b.holder.lost = b.way.isForced() || b.evictedByCeph.Load(); b.holder.lost {
		b.doubtLateFsyncs()
	}
}

// doubtLateFsyncs takes back what the holder's cache acknowledged once the fence had begun, and notes what was lost.
// Ceph's clients drop dirty data when they learn of their entry, and the next fsync of either may then succeed.
// O_DIRECT writes have no such excuse, nor has a synchronous mount, except for a new file that an MDS took with it.
func (b *bout) doubtLateFsyncs() {
	if b.ctx.Err() != nil {
		return // no survivor may have had a turn
	}
	next := b.pods[b.turn.number] // it began by reading each slot
	for i, a := range b.turn.accesses {
		if a.acked && !b.synchronous && a.slot != directSlot && a.ended > b.calledTick {
			b.turn.accesses[i].acked = false
			found := next.accesses[a.slot].value
			b.lostAfterFsync = b.lostAfterFsync || found.pod != a.value.pod || found.serial < a.value.serial
		}
	}
	if b.synchronous && !b.plan.failsOver() {
		return
	}
	for _, file := range b.made {
		file.acked = file.acked && (file.by != b.turn || file.ended < b.calledTick)
	}
}

func (b *bout) require(event *signal, otherwise string) bool {
	if !b.await(event.done, stuckAfter) && b.ctx.Err() == nil {
		b.fail(b.name, fmt.Errorf("%w: %s, in the round %q", errStuck, otherwise, b.plan))
	}
	return event.isFired()
}

// blame fails the run for an error of a mount that was not to be fenced, unless Ceph itself had cause to evict it.
// Ceph's entry is short, and is not in the ledger.
func (b *bout) blame(m *mount, failure error) {
	if failure == nil || b.ctx.Err() != nil {
		return
	}
	ledger, ledgerErr := b.admin.table("palisade.fences")
	blocklist, err := b.admin.blocklist()
	expiry, row := blocklist[m.address], ledger[state.ClientKey("lab", m.address)]
	silent := m == b.holder && (b.plan.node.kind == freeze || b.plan.node.kind == cut)
	hadCause := silent && (b.plan.failsOver() || time.Since(b.turn.began) > sessionTimeout)
	if err = errors.Join(err, ledgerErr); err == nil && hadCause && expiry != "" && !lasts(expiry) && row == nil {
		b.evictedByCeph.Store(true)
		m.doomed.fire()
		return
	}
	b.fail(m.lane(), fmt.Errorf("%w: client %s, with blocklist entry %q and ledger entry %q, in the round %q: %w",
		errBystander, m.address, expiry, row, b.plan, errors.Join(failure, err)))
}
