//go:build failpoints

package model

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

var (
	errStaleStep = errors.New("a step under an earlier lease changed the image after a step under a later one")
	errLeaseKept = errors.New("a new controller cannot get the lease")
)

func TestALeaseHoldsInEveryInterleaving(t *testing.T) {
	const calls = 3 // whatever -more-calls says: a fourth needs many gigabytes
	faults := 1 + uint8(*moreFaults)
	states, broken := exploreLeases(calls, faults)
	t.Logf("%d calls, %d faults: %d states", calls, faults, states)
	if broken != nil {
		t.Fatal(broken)
	}
}

func TestEachSafeguardOfALeaseIsNeeded(t *testing.T) {
	for _, safeguard := range []string{"blocklist", "latest-map"} {
		t.Run(safeguard, func(t *testing.T) {
			dir := t.TempDir()
			t.Setenv("PALISADE_FAILPOINT_DIR", dir)
			if err := os.WriteFile(filepath.Join(dir, "without."+safeguard), nil, 0o600); err != nil {
				t.Fatal(err)
			}
			_, broken := exploreLeases(3, 0)
			if !errors.Is(broken, errStaleStep) {
				t.Fatalf("the search should find that %v, and found: %v", errStaleStep, broken)
			}
			t.Logf("found, as it should be: %v", broken)
		})
	}
}

const leaseControllers = 3

// leaseWorld is one lease, the blocklist, and the OSD of the image that the lease guards.
type leaseWorld struct {
	row    heldLease
	listed set
	// maps holds, by connection, the blocklist in its OSD map. The OSD learns of an entry only from those.
	maps    [8]set
	shutOut set
	// turns holds, by call, how many leases had been taken when it took its own. Latest is the highest whose step has landed.
	turns         [8]uint8
	taken, latest uint8
}

func (w *leaseWorld) apply(call leaseCall, op leaseOp) (answer leaseAnswer, broken error) {
	switch op.kind {
	case readLease:
		answer.lease = w.row
	case swapLease:
		if w.row != op.old {
			return leaseAnswer{err: volume.ErrConflict}, nil
		}
		if w.row = op.next; op.next != (heldLease{}) {
			w.taken++
			w.turns[call.number] = w.taken
		}
	case readOwner:
		answer.listed = w.listed.has(op.owner)
	case blockOwner:
		w.listed |= only(op.owner)
	case awaitMap:
		w.maps[call.connection] = w.listed
	case changeImage:
		if w.shutOut |= w.maps[call.connection]; w.shutOut.has(call.connection) {
			return leaseAnswer{err: volume.ErrUnavailable}, nil
		}
		if w.turns[call.number] < w.latest {
			return answer, errStaleStep
		}
		w.latest = w.turns[call.number]
	case leaseCallEnds:
	}
	return answer, nil
}

// leasePoint is a call between two steps. Each is made once, so states can be compared by pointer.
type leasePoint struct {
	call    leaseCall
	op      leaseOp
	history []leaseAnswer
	next    map[leaseAnswer]*leasePoint
}

func newLeasePoint(call leaseCall, history []leaseAnswer) *leasePoint {
	return &leasePoint{call: call, op: call.nextStep(history), history: history, next: map[leaseAnswer]*leasePoint{}}
}

// after returns nil once the call has ended.
func (p *leasePoint) after(answer leaseAnswer) *leasePoint {
	if p.next[answer] == nil {
		p.next[answer] = newLeasePoint(p.call, append(slices.Clip(p.history), answer))
	}
	if next := p.next[answer]; next.op.kind != leaseCallEnds {
		return next
	}
	return nil
}

type leaseState struct {
	leaseWorld
	// A controller runs one call for a lease at a time. Its process and connection are zero until its first.
	running               [leaseControllers]*leasePoint
	processes, connection [leaseControllers]uint8
	// late is a step that has timed out, or whose controller has died, and that may still land.
	late          *leasePoint
	calls, faults uint8
}

// leaseMove is how the search first came to a state.
type leaseMove struct {
	from  *leaseState
	point *leasePoint
	how   string
}

type leaseSearch struct {
	maxCalls, maxFaults uint8
	starts              map[leaseCall]*leasePoint
	seen                map[leaseState]leaseMove
	queue               []leaseState
	broken              error
}

// exploreLeases visits every state breadth first, so the trace of a broken promise is a shortest one.
func exploreLeases(calls, faults uint8) (states int, broken error) {
	x := &leaseSearch{
		maxCalls: calls, maxFaults: faults, starts: map[leaseCall]*leasePoint{},
		seen: map[leaseState]leaseMove{{}: {}}, queue: []leaseState{{}},
	}
	for ; len(x.queue) > 0 && x.broken == nil; x.queue = x.queue[1:] {
		s := x.queue[0]
		for slot, point := range s.running {
			if point != nil {
				x.advance(&s, s, slot)
			} else if s.calls < x.maxCalls && (slot == 0 || s.processes[slot-1] != 0 || s.processes[slot] != 0) {
				x.start(&s, slot, false)
				x.start(&s, slot, true)
			}
		}
		if next := s; s.late != nil {
			_, broken := next.apply(s.late.call, s.late.op)
			next.late = nil
			x.add(next, leaseMove{&s, s.late, ", late"}, broken)
		}
	}
	return len(x.seen), x.broken
}

func (x *leaseSearch) start(from *leaseState, slot int, sweeps bool) {
	s := *from
	s.calls++
	if s.processes[slot] == 0 {
		s.processes[slot] = s.calls
	}
	if s.connection[slot] == 0 || s.shutOut.has(s.connection[slot]) {
		s.connection[slot] = s.calls
	}
	s.running[slot] = x.begin(leaseCall{number: s.calls, process: s.processes[slot], connection: s.connection[slot], sweeps: sweeps})
	x.advance(from, s, slot)
}

func (x *leaseSearch) begin(call leaseCall) *leasePoint {
	if x.starts[call] == nil {
		x.starts[call] = newLeasePoint(call, nil)
	}
	return x.starts[call]
}

// advance takes the next step of one call, in each way that it can go.
func (x *leaseSearch) advance(from *leaseState, s leaseState, slot int) {
	point, next := s.running[slot], s
	answer, broken := next.apply(point.call, point.op)
	next.running[slot] = point.after(answer)
	x.add(next, leaseMove{from, point, ""}, broken)
	if s.faults == x.maxFaults || s.late != nil {
		return
	}
	s.faults++
	s.late = point
	next = s
	next.running[slot], next.processes[slot], next.connection[slot] = nil, 0, 0
	x.add(next, leaseMove{from, point, ", and dies before the answer"}, nil)
	if point.op.kind != changeImage { // that connection has no timeout
		s.running[slot] = point.after(leaseAnswer{err: volume.ErrUnavailable})
		x.add(s, leaseMove{from, point, ", which times out"}, nil)
	}
}

func (x *leaseSearch) add(s leaseState, move leaseMove, broken error) {
	if _, known := x.seen[s]; !known {
		x.seen[s], x.queue = move, append(x.queue, s)
		if broken == nil && !x.newcomerGetsIt(s.leaseWorld) {
			broken = errLeaseKept
		}
	}
	if broken == nil || x.broken != nil {
		return
	}
	var trace []string
	for ; move.from != nil; move = x.seen[*move.from] {
		trace = append(trace, fmt.Sprintf("%+v: %s%s", move.point.call, move.point.op.kind, move.how))
	}
	slices.Reverse(trace)
	x.broken = fmt.Errorf("%w:\n%s", broken, strings.Join(trace, "\n"))
}

// newcomerGetsIt stops every controller where it stands, and has a new one work alone.
func (x *leaseSearch) newcomerGetsIt(w leaseWorld) bool {
	const newcomer = 7
	for point := x.begin(leaseCall{number: newcomer, process: newcomer, connection: newcomer}); point != nil; {
		answer, _ := w.apply(point.call, point.op)
		point = point.after(answer)
	}
	return w.turns[newcomer] != 0 && w.latest == w.turns[newcomer] && w.row == heldLease{}
}
