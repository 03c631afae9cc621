//go:build failpoints

package model

import (
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

// What a fence on CephFS promises besides.
var (
	errSession    = errors.New("a client that was let go keeps its session, and so its locks")
	errOlderMount = errors.New("a write of a client that was let go can land after an older mount's")
)

// mds is the metadata server. It is zero for a block volume. A session that is not stale is in world.watching.
type mds struct {
	sessions set
	// knows holds the blocklist entries in its own OSD map, which lags.
	knows set
	// early holds the clients whose session it ended by itself, before their fence.
	early set
	// barrier holds the blocklist entries in the OSD map that a client must have before it is given a file.
	barrier set
	// down is set from its failure until the standby is active.
	down bool
}

func (w *world) endSession(id clientID) {
	w.mds.sessions &^= only(id)
	w.watching &^= only(id)
}

// takeOver makes the standby active. It starts with the newest OSD map, and sets its barrier to that.
func (w *world) takeOver() { w.mds.knows, w.mds.barrier, w.mds.down = w.listed, w.listed, false }

// dropBlocklisted is what the MDS does once its own OSD map has the client's entry.
func (w *world) dropBlocklisted(id clientID) {
	w.endSession(id)
	w.mds.knows |= only(id)
	w.mds.barrier |= only(id)
}

// evict is Ceph's own way with a silent client. Its entry is short, and a longer one stays as it is.
func (w *world) evict(id clientID) {
	w.brief |= only(id) &^ w.listed
	w.listed |= only(id)
	w.mds.early |= only(id) & w.brief
	w.dropBlocklisted(id)
}

// timeOut is its way where mds_session_blocklist_on_timeout is off.
func (w *world) timeOut(id clientID) {
	w.mds.early |= only(id)
	w.endSession(id)
}

// applyOnCephFS takes the steps that only a CephFS volume has, or that differ there.
func (w *world) applyOnCephFS(at *point) (a answer, applied bool) {
	switch o := at.op; o.kind {
	case opMDSMap:
		if a.failed = w.mds.down; !a.failed {
			w.mds.knows = w.listed
		}
	case opSessions:
		if a.failed = w.mds.down; !a.failed {
			a.inSession = w.mds.sessions.has(o.client)
		}
	case opUsers:
		a.failed = true
		return a, w.mds.down
	case opConnect:
		a.client = w.connect(fuseClient, at.call.node, o.epoch)
		w.mapping[at.call.node] = a.client
		w.mds.sessions |= only(a.client)
		w.watching |= only(a.client)
	case opServe:
		w.writers |= only(o.client)
	case opClose:
		if w.close(o.client); !w.listed.has(o.client) {
			w.endSession(o.client)
		}
	case opBreakLock, opIdentify:
		panic(fmt.Sprintf("%s: a subvolume has no way to %s", at.call, o.kind))
	default:
		return a, false
	}
	return a, true
}

// isHeldUp reports whether a call waits for something that has yet to happen. To poll meanwhile changes nothing.
func (g *program) isHeldUp(w *world, o op) bool {
	return o.kind == opAwaitMDS && w.mds.sessions.has(o.client) || o.kind == opAwaitFence && !g.rec(w).Settled()
}

// oblige has the MDS or a controller do what a call waits for.
func (g *program) oblige(w *world, o op) error {
	if o.kind == opAwaitFence {
		return g.runAlone(w, call{kind: settle})
	}
	if w.listed.has(o.client) {
		w.dropBlocklisted(o.client)
	}
	return nil
}

// moveMDS lets the MDS do, at any time or never, what it does by itself.
func (x *search) moveMDS(v visit) {
	try := func(m move, id clientID, faults uint8, change func(*world)) {
		if next := v; v.faults >= faults {
			next.faults -= faults
			change(&next.world)
			x.add(next, m, pointID(id), nil)
		}
	}
	if v.mds.down {
		try(standbyTakesOver, 0, 0, (*world).takeOver)
	} else {
		try(mdsFails, 0, 1, func(w *world) { w.mds.down = true })
	}
	for id := clientID(1); id <= v.count; id++ {
		if !v.mds.sessions.has(id) {
			if (v.mds.early &^ v.mds.knows &^ v.abandoned).has(id) && !v.mds.down {
				try(sessionReopened, id, 0, func(w *world) { w.mds.sessions |= only(id) })
			}
			continue
		}
		if v.listed.has(id) && !v.mds.down {
			try(sessionDropped, id, 0, func(w *world) { w.dropBlocklisted(id) })
		}
		if x.setting.evictions {
			try(cephEvicts, id, 1, func(w *world) { w.evict(id) })
		}
		try(sessionTimesOut, id, 1, func(w *world) { w.timeOut(id) })
	}
}

// startJob has a controller finish the fences that a node waits for. It does so again after a crash, at no cost.
func (x *search) startJob(v visit) {
	waits := func(id pointID) bool { return id != 0 && x.points[id].op.kind == opAwaitFence }
	settles := func(id pointID) bool { return id != 0 && x.points[id].call.kind == settle }
	free := slices.Index(v.running[:controllers], 0)
	if free >= 0 && slices.ContainsFunc(v.running[:], waits) && !slices.ContainsFunc(v.running[:], settles) &&
		!x.rec(&v.world).Settled() {
		v.running[free] = x.start(call{kind: settle})
		x.advance(v, free)
	}
}

// checkLetGo judges every client that has had the volume, and that the record no longer names.
func (g *program) checkLetGo(w *world) error {
	gone, rec := w.writers, g.rec(w)
	for _, holder := range rec.Holders {
		if holder.Client != nil {
			gone &^= only(clientAt(holder.Client.Address))
		}
	}
	for _, target := range rec.Targets() {
		gone &^= only(clientAt(target.Address))
	}
	for id := clientID(1); id <= w.count && g.setting.cephFS; id++ {
		if !gone.has(id) {
			continue
		}
		if err := g.checkCutOff(w, id); err != nil {
			return err
		}
	}
	return nil
}

// checkCutOff requires that the other mounts can have a client's locks, and get its files only with its entry.
// It asks nothing of a block volume, whose clients have no session.
func (g *program) checkCutOff(w *world, id clientID) error {
	if w.mds.sessions.has(id) {
		return fmt.Errorf("%w: client %d", errSession, id)
	}
	if w.quiet.has(id) || w.mds.early.has(id) && !g.setting.judgesEarlyEnds {
		return nil
	}
	for other := clientID(1); other <= w.count; other++ {
		survives := (w.writers & w.mds.sessions &^ w.abandoned &^ w.listed).has(other)
		if survives && !(w.clients[other].ahead | w.mds.barrier).has(id) {
			return fmt.Errorf("%w: clients %d and %d", errOlderMount, id, other)
		}
	}
	return nil
}

func (p *port) Barrier() (sessions []entity.Address, _ error) {
	if !p.setting.noMapWait {
		if err := p.do(op{kind: opMDSMap}).err(); err != nil {
			return nil, err
		}
	}
	if p.setting.noSessionList {
		return nil, nil
	}
	// A fence looks for its own target, so the other sessions would only multiply the states.
	a := p.do(op{kind: opSessions, client: clientAt(p.target)})
	if a.inSession {
		sessions = append(sessions, p.target)
	}
	return sessions, a.err()
}

var errControllersFence = errors.New("a controller must fence it")

// withoutFencing is a CephFS volume as package node has it: a fence stops at its first step.
type withoutFencing struct{ *port }

func (withoutFencing) Note(record.Target, string) error { return errControllersFence }

// leavingFences does a node's work, and waits for a controller whenever that needs a fence.
func (p *port) leavingFences(work func(fencing.Volume) error) error {
	for {
		if err := work(withoutFencing{p}); !errors.Is(err, errControllersFence) {
			return err
		}
		if err := p.do(op{kind: opAwaitFence}).err(); err != nil {
			return err
		}
	}
}
