//go:build failpoints

package model

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A call in progress is known by the answers that it has had. To learn its next step, the production code is run
// from the start on those answers, until it asks for something new. Each such run is made once and remembered.

type opKind string

const (
	opLoad       opKind = "read the record"
	opSave       opKind = "swap the record"
	opUsers      opKind = "list the users"
	opIdentify   opKind = "identify the users"
	opListing    opKind = "read the blocklist"
	opBlock      opKind = "blocklist"
	opUnblock    opKind = "unblocklist"
	opBreakLock  opKind = "break the lock"
	opWait       opKind = "wait for a repair"
	opConnect    opKind = "make a client"
	opServe      opKind = "start I/O"
	opFormat     opKind = "format"
	opMount      opKind = "mount"
	opClose      opKind = "flush and close"
	opMDSMap     opKind = "wait until the MDS has the OSD map"
	opSessions   opKind = "list the sessions"
	opAwaitMDS   opKind = "wait for the MDS"
	opAwaitFence opKind = "wait for a controller's fence"
	opReturn     opKind = "return"
)

// op is one atomic step.
type op struct {
	kind      opKind
	client    clientID
	epoch     uint8
	old, next recordID
}

// answer is what a step gives back.
type answer struct {
	failed, conflict bool
	// overdue says that the timeout of a repair ran out before this step.
	overdue   bool
	rec       recordID
	listing   record.BlocklistStatus
	client    clientID
	users     imageUsers
	inSession bool
}

func (a answer) err() error {
	switch {
	case a.failed:
		return volume.ErrUnavailable
	case a.conflict:
		return volume.ErrConflict
	}
	return nil
}

// memory is all that a call keeps from one round of fencing.Update to the next.
type memory struct {
	// epochs are the holds that an Unpublish or a Release first saw.
	epochs set
	loaded bool
	// outwaited is the repair whose timeout this call has seen run out.
	outwaited string
	ticket    record.Ticket
	client    clientID
	failed    bool
}

// point is a call between two steps.
type point struct {
	call    call
	op      op
	memory  memory
	err     error
	claim   string
	history []answer
	// twin is another history that is held to lead here. Following both checks that memory leaves nothing out.
	twin []answer
	next map[answer]pointID
}

// pointID 0 is no call.
type pointID uint32

// round identifies the start of a round of fencing.Update, where histories merge.
type round struct {
	call   call
	memory memory
	stack  string
}

// program holds every point that has been reached.
type program struct {
	setting setting
	records records
	points  []*point
	starts  map[call]pointID
	rounds  map[round]pointID
}

func newProgram(s setting) *program {
	return &program{
		setting: s, records: records{ids: map[string]recordID{}},
		points: []*point{nil}, starts: map[call]pointID{}, rounds: map[round]pointID{},
	}
}

func (g *program) start(c call) pointID {
	if g.starts[c] == 0 {
		g.starts[c] = g.reach(c, nil, nil)
	}
	return g.starts[c]
}

func (g *program) after(id pointID, a answer) pointID {
	from := g.points[id]
	next, known := from.next[a]
	if !known {
		var twin []answer
		if from.twin != nil {
			twin = append(slices.Clip(from.twin), a)
		}
		next = g.reach(from.call, append(slices.Clip(from.history), a), twin)
		from.next[a] = next
	}
	return next
}

func (g *program) reach(c call, history, twin []answer) pointID {
	p := g.replay(c, history)
	if twin != nil {
		if other := g.replay(c, twin); other.op != p.op {
			panic(fmt.Sprintf("%s keeps something between rounds that the type memory lacks: %+v or %+v",
				c, p.op, other.op))
		}
	}
	id := pointID(len(g.points))
	if p.stack != "" {
		key := round{c, p.memory, p.stack}
		if known := g.rounds[key]; known != 0 {
			if g.points[known].twin == nil {
				g.points[known].twin = history
			}
			return known
		}
		g.rounds[key] = id
	}
	g.points = append(g.points, &point{
		call: c, op: p.op, memory: p.memory, err: p.err, claim: p.claim,
		history: history, twin: twin, next: map[answer]pointID{},
	})
	return id
}

// suspended is the panic that stops a call at its next step.
type suspended struct{}

func (g *program) replay(c call, history []answer) (p *port) {
	p = &port{program: g, call: c, answers: history, now: time.Unix(1e9, 0), op: op{kind: opReturn}}
	defer func() {
		if cause := recover(); cause != nil && cause != (suspended{}) {
			panic(cause)
		}
	}()
	p.err = c.run(p)
	return p
}

// port is the fencing.Volume that a replayed call runs on.
type port struct {
	*program
	call    call
	answers []answer
	now     time.Time
	memory  memory
	noted   set
	// target is the client that was last noted.
	target entity.Address
	// seen is the record as it was last read, and claim the repair that this call has claimed.
	seen  *record.Record
	claim string

	op    op
	stack string
	err   error
}

func (p *port) do(o op) answer {
	if len(p.answers) == 0 {
		p.op = o
		panic(suspended{})
	}
	a := p.answers[0]
	p.answers = p.answers[1:]
	if a.overdue {
		p.now = p.now.Add(fencing.RepairTimeout)
	}
	return a
}

func (p *port) Load() (*record.Record, error) {
	if len(p.answers) == 0 {
		p.stack = roundStack()
	}
	a := p.do(op{kind: opLoad})
	if a.failed {
		return nil, a.err()
	}
	p.seen, p.claim = p.records.decoded[a.rec], ""
	if p.seen.Repair != p.memory.outwaited {
		p.memory.outwaited = ""
	}
	if !p.memory.loaded && (p.call.kind == unpublish || p.call.kind == release) {
		p.memory.loaded, p.memory.epochs = true, epochsOf(p.seen, p.call.node)
	}
	return record.Decode(p.seen.Stored())
}

func epochsOf(rec *record.Record, node uint8) (epochs set) {
	for _, holder := range rec.Holders {
		if node == 0 || holder.Node == nodeName(node) {
			epochs |= only(uint8(holder.Epoch))
		}
	}
	return epochs
}

// roundStack returns the callers of Load if it starts a round of the outermost fencing.Update, or else "".
func roundStack() string {
	var callers [32]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers[:])])
	var stack strings.Builder
	for first := true; ; first = false {
		frame, _ := frames.Next()
		if strings.HasSuffix(frame.Function, "fencing.Update") != first {
			return ""
		}
		if strings.HasSuffix(frame.Function, ".replay") {
			return stack.String()
		}
		fmt.Fprintln(&stack, frame.Function, frame.Line)
	}
}

func (p *port) Save(rec *record.Record) error {
	encoded, err := rec.Encode()
	if err != nil || encoded == rec.Stored() {
		return err
	}
	err = p.do(op{kind: opSave, old: p.records.intern(rec.Stored()), next: p.records.intern(encoded)}).err()
	if err == nil && rec.Repair != p.seen.Repair {
		p.claim = rec.Repair
	}
	return err
}

func (p *port) Users() ([]entity.User, error) {
	a := p.do(op{kind: opUsers})
	return a.users.list(), a.err()
}

func (p *port) Identify(users []entity.User) (foreign []record.ForeignClient, _ error) {
	a := p.do(op{kind: opIdentify})
	for _, user := range users {
		if id := clientAt(user.Address); a.users.has(id) {
			foreign = append(foreign, record.ForeignClient{
				User: user, Blocklisted: a.users.listed.has(id), Controller: a.users.clients[id].kind == deadController,
			})
		}
	}
	return foreign, a.err()
}

func (p *port) Ping(time.Duration) ([]string, error) { panic("no call of the model pings") }

// The model's one controller that has an image open is dead.
func (p *port) Abandoned(entity.Address) (bool, error) { return true, nil }

func (p *port) BreakLock(address entity.Address) error {
	return p.do(op{kind: opBreakLock, client: clientAt(address)}).err()
}

// Note and AwaitLatestMap change nothing that another call reads, so they are no steps.
func (p *port) Note(target record.Target, _ string) error {
	p.noted, p.target = p.noted|only(clientAt(target.Address)), target.Address
	return nil
}

func (p *port) AwaitLatestMap() error { return nil }

func (p *port) BlocklistStatus(address entity.Address) (record.BlocklistStatus, error) {
	a := p.do(op{kind: opListing, client: clientAt(address)})
	return a.listing, a.err()
}

func (p *port) Block(address entity.Address) error {
	if !p.noted.has(clientAt(address)) {
		panic(fmt.Sprintf("%s blocklists %s, which is not in the ledger", p.call, address))
	}
	return p.do(op{kind: opBlock, client: clientAt(address)}).err()
}

func (p *port) Unblock(address entity.Address) error {
	return p.do(op{kind: opUnblock, client: clientAt(address)}).err()
}

func (p *port) Sleep(time.Duration, string) error {
	if p.seen.Repair == "" {
		return p.do(op{kind: opAwaitMDS, client: clientAt(p.target)}).err()
	}
	a := p.do(op{kind: opWait, old: p.records.intern(p.seen.Stored())})
	if a.overdue {
		p.memory.outwaited = p.seen.Repair
	}
	return a.err()
}
