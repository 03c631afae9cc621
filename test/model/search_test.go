//go:build failpoints

package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// setting is one search: a start, and how many calls and faults may follow it.
type setting struct {
	name                          string
	kernel, shared, blank, cephFS bool
	// before are the calls that lead to the start, and then changes the world that they leave.
	before        []call
	then          func(*world)
	calls, faults uint8
	// lateRemovals drops the assumption that a blocklist removal lands within the timeout of its repair, or never.
	lateRemovals bool
	// writesOnly overlooks an unconfirmed fence, to let the search go on to the harm that it does.
	writesOnly bool
	// evictions lets Ceph evict a CephFS client as a fault. The repair of its short entry has many states.
	evictions bool
	// judgesEarlyEnds drops the assumption that a session ends for its fence, and so raises the barrier.
	judgesEarlyEnds bool
	// noMapWait and noSessionList each take out one of the two things that a fence asks of the MDS.
	noMapWait, noSessionList bool
}

// state is the world, and where each process stands.
type state struct {
	world
	// running holds the controllers' calls, then those of the nodes.
	running [controllers + nodes]pointID
	// late is a step that has timed out, and may still land.
	late pointID
	// overdue holds the repairers whose timeout has run out.
	overdue [controllers + nodes]bool
	// named is the highest node that a call has named. The nodes above it are all alike.
	named uint8
}

type budget struct{ calls, faults uint8 }

// visit is a state, with what may still happen and how the search came to it.
type visit struct {
	state
	budget
	from  int32
	move  move
	actor pointID
}

type move uint8

const (
	steps move = iota
	timesOut
	crashes
	landsLate
	entryExpires
	watchLapses
	mapperDies
	nodeReboots
	sessionDropped
	sessionTimesOut
	sessionReopened
	cephEvicts
	mdsFails
	standbyTakesOver
)

type search struct {
	*program
	visits    []visit
	seen      map[state]budget
	recovered map[world]bool
	current   int32
	broken    error
}

// explore visits every state breadth first, so the trace of a broken promise is a shortest one.
func explore(s setting) (states int, broken error) {
	x := &search{program: newProgram(s), seen: map[state]budget{}, recovered: map[world]bool{}}
	first, err := x.firstState()
	if err != nil {
		return 0, err
	}
	x.visits = []visit{{state: first, budget: budget{s.calls, s.faults}, from: -1}}
	for ; int(x.current) < len(x.visits) && x.broken == nil; x.current++ {
		x.expand(x.visits[x.current])
	}
	return len(x.seen), x.broken
}

func (x *search) firstState() (first state, err error) {
	content := volume.Used
	if x.setting.blank {
		content = volume.Blank
	}
	spec := volume.Spec{Pool: "rbd", Image: handle, Shared: x.setting.shared}
	if x.setting.cephFS {
		spec.Subvolume = volume.Subvolume{Group: "csi", Path: "/volumes/csi/" + handle}
	}
	encoded, err := record.New(spec, content, "0").Encode()
	if err != nil {
		return first, err
	}
	first.rec = x.records.intern(encoded)
	for _, c := range x.setting.before {
		first.named = max(first.named, c.node)
	}
	err = x.runAlone(&first.world, x.setting.before...)
	if x.setting.then != nil {
		x.setting.then(&first.world)
	}
	return first, err
}

func (x *search) expand(v visit) {
	for slot, id := range v.running {
		if id != 0 {
			x.advance(v, slot)
		}
	}
	if v.calls > 0 {
		x.startCalls(v)
	}
	if x.setting.cephFS {
		x.startJob(v)
		x.moveMDS(v)
	}
	if v.late != 0 {
		next := v
		_, broken := x.apply(&next.world, x.points[v.late])
		next.late = 0
		x.add(next, landsLate, v.late, broken)
	}
	for id := clientID(1); id <= v.count; id++ {
		if next := v; v.brief.has(id) {
			next.unlist(id)
			x.add(next, entryExpires, pointID(id), nil)
		}
	}
	if v.faults > 0 {
		v.faults--
		x.breakMachines(v)
	}
}

// startCalls starts any call at any time, so each also comes late, twice and out of order.
func (x *search) startCalls(v visit) {
	v.calls--
	start := func(slot int, c call) {
		next := v
		next.running[slot], next.named = x.start(c), max(v.named, c.node)
		x.advance(next, slot)
	}
	free := slices.Index(v.running[:controllers], 0)
	if free >= 0 {
		start(free, call{kind: remove})
		for _, holder := range x.rec(&v.world).Holders {
			if holder.State == record.Released {
				start(free, call{kind: regrant, epoch: uint8(holder.Epoch)})
			}
		}
	}
	for node := uint8(1); node <= min(nodes, v.named+1); node++ {
		for _, kind := range []callKind{publish, unpublish, release} {
			if free >= 0 {
				start(free, call{kind: kind, node: node})
			}
		}
		switch slot, mapped := slotOf(node), v.mapping[node]; {
		case v.running[slot] != 0: // a node runs one call for a volume at a time
		case mapped == 0:
			start(slot, call{kind: stage, node: node, boot: v.boots[node]})
		default:
			start(slot, call{kind: unstage, node: node, client: mapped, epoch: v.clients[mapped].epoch})
		}
	}
}

func slotOf(node uint8) int { return controllers + int(node) - 1 }

// advance takes the next step of one call, in each way that it can go.
func (x *search) advance(v visit, slot int) {
	id := v.running[slot]
	at, next := x.points[id], v
	if x.isHeldUp(&v.world, at.op) {
		return // to give up here is to stop before the next change
	}
	if at.op.kind != opWait {
		a, broken := x.apply(&next.world, at)
		a.overdue, next.overdue[slot] = v.overdue[slot], false
		x.answer(next, slot, a, steps, broken)
	} else if a, ends := x.wait(&next, at); ends {
		x.answer(next, slot, a, steps, nil)
	}
	if v.faults == 0 {
		return
	}
	v.faults--
	// To stop before a read is to stop before the next change.
	changes := slices.Contains([]opKind{opSave, opBlock, opUnblock, opBreakLock}, at.op.kind)
	reads := slices.Contains([]opKind{
		opLoad, opUsers, opIdentify, opListing, opWait, opSessions, opAwaitMDS, opAwaitFence,
	}, at.op.kind)
	next = v
	if !reads {
		next.running[slot], next.overdue[slot] = 0, false
		x.add(next, crashes, id, nil)
	}
	next = v
	if changes && v.late == 0 {
		next.late = id // it lands at once, later or never
		x.answer(next, slot, answer{failed: true}, timesOut, nil)
	} else if reads && (at.claim != "" || at.memory.client != 0) { // any other call just ends
		x.answer(next, slot, answer{failed: true}, timesOut, nil)
	}
}

// wait ends when the repair has, or when its timeout runs out. That can be at
// any time, but for the assumption: no removal that was decided on is still on its way.
// To outwait a repairer that is alive counts as a fault, or two could do that to each other for ever.
func (x *search) wait(s *visit, at *point) (a answer, ends bool) {
	claim := x.records.decoded[at.op.old].Repair
	if x.rec(&s.world).Repair != claim {
		return a, true
	}
	removes := func(id pointID) bool { return id != 0 && x.points[id].op.kind == opUnblock && !x.setting.lateRemovals }
	if slices.ContainsFunc(s.running[:], removes) {
		return a, false
	}
	if removes(s.late) {
		s.late = 0
	}
	for slot, id := range s.running {
		if id != 0 && x.points[id].claim == claim {
			if s.faults == 0 {
				return a, false
			}
			s.overdue[slot] = true
			s.faults--
		}
	}
	return answer{overdue: true}, true
}

func (x *search) answer(v visit, slot int, a answer, m move, broken error) {
	id := v.running[slot]
	v.running[slot] = x.after(id, a)
	if end := x.points[v.running[slot]]; end.op.kind == opReturn {
		v.running[slot], v.overdue[slot] = 0, false
		if broken == nil {
			broken = x.checkReply(&v.world, end)
		}
	}
	x.add(v, m, id, broken)
}

func (x *search) breakMachines(v visit) {
	for id := clientID(1); id <= v.count; id++ {
		if next := v; v.watching.has(id) {
			next.watching &^= only(id)
			x.add(next, watchLapses, pointID(id), nil)
		}
	}
	for node := uint8(1); node <= v.named; node++ {
		mapped, slot := v.mapping[node], slotOf(node)
		if mapped == 0 {
			continue
		}
		next := v
		next.running[slot], next.overdue[slot] = 0, false
		// A kernel client is forced out only after a fence, so only once it was registered.
		if killed := next; !x.setting.kernel || v.writers.has(mapped) {
			killed.abandon(mapped)
			x.add(killed, mapperDies, pointID(mapped), nil)
		}
		next.reboot(node)
		x.add(next, nodeReboots, pointID(node), nil)
	}
}

func (x *search) add(v visit, m move, actor pointID, broken error) {
	if v.running[0] < v.running[1] { // the controllers are alike
		v.running[0], v.running[1], v.overdue[0], v.overdue[1] = v.running[1], v.running[0], v.overdue[1], v.overdue[0]
	}
	v.from, v.move, v.actor = x.current, m, actor
	had, seen := x.seen[v.state]
	if broken == nil && !seen && !x.recovered[v.world] {
		x.recovered[v.world] = true
		broken = x.checkWriters(&v.world)
		if broken == nil && !x.setting.writesOnly {
			broken = cmp.Or(x.checkClosed(&v.world), x.checkRecovery(v.world))
		}
	}
	if broken != nil && x.broken == nil {
		x.broken = fmt.Errorf("%w\n%s", broken, x.trace(v))
	}
	if !seen || had.calls < v.calls || had.faults < v.faults {
		x.seen[v.state] = v.budget
		x.visits = append(x.visits, v)
	}
}

func (x *search) trace(v visit) string {
	var lines []string
	for ; v.from >= 0; v = x.visits[v.from] {
		line := x.describe(v)
		if v.rec != x.visits[v.from].rec {
			line += ": " + summary(x.rec(&v.world))
		}
		lines = append(lines, line)
	}
	slices.Reverse(lines)
	return strings.Join(lines, "\n")
}

func (x *search) describe(v visit) string {
	if v.move >= mdsFails {
		return map[move]string{
			mdsFails:         "the MDS fails",
			standbyTakesOver: "a standby MDS becomes active",
		}[v.move]
	}
	if v.move >= entryExpires {
		return fmt.Sprintf(map[move]string{
			entryExpires:    "the short blocklist entry of client %d expires",
			watchLapses:     "the watch of client %d lapses",
			mapperDies:      "client %d is killed with writes in flight",
			nodeReboots:     "node-%d reboots",
			sessionDropped:  "the MDS drops the session of blocklisted client %d",
			sessionTimesOut: "the MDS ends the session of client %d, with no blocklist entry",
			sessionReopened: "client %d opens a new session",
			cephEvicts:      "Ceph evicts client %d",
		}[v.move], v.actor)
	}
	at := x.points[v.actor]
	line := fmt.Sprintf("%s: %s", at.call, at.op.kind)
	if at.op.client != 0 {
		line += fmt.Sprintf(", client %d", at.op.client)
	}
	outcomes := map[move]string{timesOut: " (times out)", crashes: " (crashes first)", landsLate: " (lands late)"}
	return line + outcomes[v.move]
}

func summary(rec *record.Record) string {
	text := fmt.Sprintf("%s, %s, repair %q, pending fences %d, intents %v",
		rec.Phase, rec.Content, rec.Repair, len(rec.PendingFences), rec.Intents)
	for _, holder := range rec.Holders {
		text += fmt.Sprintf("; %s %s at epoch %d", holder.Node, holder.State, holder.Epoch)
		if holder.Client != nil {
			text += fmt.Sprintf(" with client %d", clientAt(holder.Client.Address))
		}
	}
	return text
}
