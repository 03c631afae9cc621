//go:build failpoints

package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// The promises. An error of the search wraps one of them.
var (
	errTwoWriters = errors.New("a write of an earlier holder can land after a later holder's")
	errBystander  = errors.New("a bystander is fenced")
	errOpen       = errors.New("a fence is unconfirmed, and the volume is let go")
	errNoWayOut   = errors.New("a refusal names no way out")
	errFormatted  = errors.New("data is formatted over")
	errStuck      = errors.New("the volume cannot be had again")
)

// apply takes one step of a call in the world, and returns its answer and the promise that it breaks, if any.
func (g *program) apply(w *world, at *point) (a answer, broken error) {
	if g.setting.cephFS {
		if a, applied := w.applyOnCephFS(at); applied {
			return a, nil
		}
	}
	switch o := at.op; o.kind {
	case opLoad:
		a.rec = w.rec
		if kind := at.call.kind; !at.memory.loaded && (kind == unpublish || kind == release) {
			w.doomed |= epochsOf(g.rec(w), at.call.node)
		}
	case opSave:
		a.conflict = w.rec != o.old
		if !a.conflict {
			broken = g.checkChange(w, g.records.decoded[o.next])
			w.rec = o.next
		}
	case opUsers:
		a.users = w.users()
		if !at.call.onNode() && at.call.kind != regrant {
			w.doomed |= g.unwatched(w, at.call.node)
		}
	case opIdentify:
		a.users = w.users()
		a.users.listed = w.listed & (w.watching | only(w.locker))
	case opListing:
		if w.brief.has(o.client) {
			a.listing = record.ListedBriefly
		} else if w.listed.has(o.client) {
			a.listing = record.ListedForYears
		}
	case opBlock: // a short entry stays short
		w.listed |= only(o.client)
		broken = w.checkTarget(o.client)
	case opUnblock:
		w.unlist(o.client)
	case opBreakLock:
		w.shutOut |= w.listed
		if w.locker == o.client {
			w.locker = 0
		}
		broken = w.checkTarget(o.client)
	default:
		return g.applyOnNode(w, at)
	}
	return a, broken
}

func (g *program) applyOnNode(w *world, at *point) (a answer, broken error) {
	switch o := at.op; o.kind {
	case opConnect:
		if g.setting.kernel {
			a.client = w.connect(kernelClient, at.call.node, o.epoch)
			w.open(a.client, !g.setting.shared)
		} else {
			a.client = w.connect(fuseClient, at.call.node, o.epoch)
		}
		w.mapping[at.call.node] = a.client
	case opServe:
		a.failed = !g.setting.kernel && !w.open(o.client, !g.setting.shared)
		if !a.failed {
			w.writers |= only(o.client)
		}
	case opFormat:
		if !g.setting.blank || w.dataOf != 0 && !w.clients[w.dataOf].ahead.has(o.client) {
			broken = errFormatted
		}
	case opMount:
		w.dataOf = max(w.dataOf, o.client)
	case opClose:
		w.close(o.client)
	default:
	}
	return a, broken
}

func (g *program) rec(w *world) *record.Record { return g.records.decoded[w.rec] }

// unwatched returns the epochs of the other nodes' holds that have no watching client: those may be taken over.
func (g *program) unwatched(w *world, asker uint8) (epochs set) {
	for _, holder := range g.rec(w).Holders {
		watched := holder.Client != nil && w.watching.has(clientAt(holder.Client.Address))
		if holder.Node != nodeName(asker) && !watched {
			epochs |= only(uint8(holder.Epoch))
		}
	}
	return epochs
}

// checkTarget allows a fence of a client that is dead, or whose grant a call had the right to revoke.
func (w *world) checkTarget(id clientID) error {
	c := w.clients[id]
	if c.kind == deadController || c.kind != foreignClient && (w.abandoned.has(id) || w.doomed.has(c.epoch)) {
		return nil
	}
	return fmt.Errorf("%w: client %d", errBystander, id)
}

// checkChange lets a grant end only if it was doomed.
func (g *program) checkChange(w *world, next *record.Record) error {
	for _, holder := range g.rec(w).Holders {
		epoch, state := uint8(holder.Epoch), record.Released
		if i := slices.IndexFunc(next.Holders, func(h record.Holder) bool { return h.Epoch == holder.Epoch }); i >= 0 {
			state = next.Holders[i].State
		}
		if state != record.Granted && !w.doomed.has(epoch) {
			return fmt.Errorf("%w: the grant of epoch %d", errBystander, epoch)
		}
	}
	return nil
}

// checkClosed holds while every client that can still write belongs to a holder that keeps others out.
func (g *program) checkClosed(w *world) error {
	ended := ^set(0)
	for _, holder := range g.rec(w).Holders {
		if holder.State != record.Released {
			ended &^= only(uint8(holder.Epoch))
		}
	}
	return cmp.Or(g.checkGone(w, ended), g.checkLetGo(w))
}

func (g *program) checkGone(w *world, epochs set) error {
	for id := clientID(1); id <= w.count; id++ {
		if !epochs.has(w.clients[id].epoch) || !w.writers.has(id) {
			continue
		}
		if !(w.quiet | w.fenced()).has(id) {
			return fmt.Errorf("%w: client %d can still write", errOpen, id)
		}
		if err := g.checkCutOff(w, id); err != nil {
			return err
		}
	}
	return nil
}

// checkReply judges the answer of a call that has ended.
func (g *program) checkReply(w *world, end *point) error {
	if end.err == nil && !g.setting.writesOnly {
		return g.checkGone(w, end.memory.epochs)
	}
	if errors.Is(end.err, volume.ErrRefused) && !end.call.onNode() {
		text := end.err.Error()
		if !strings.Contains(text, "palisade release") && !strings.Contains(text, "delete the pod") {
			return fmt.Errorf("%w: %s", errNoWayOut, text)
		}
	}
	return nil
}

// checkWriters holds if no OSD, however late it learns of the blocklist, can take the writes of two clients in both
// orders. Then nothing that one had acknowledged is missed or overwritten by the other, either.
func (g *program) checkWriters(w *world) error {
	for a := clientID(1); a <= w.count; a++ {
		for b := a + 1; b <= w.count && w.writers.has(a); b++ {
			if g.setting.shared && w.clients[a].node != w.clients[b].node {
				continue
			}
			if w.writers.has(b) && !w.clients[a].ahead.has(b) && !w.clients[b].ahead.has(a) {
				return fmt.Errorf("%w: clients %d and %d", errTwoWriters, a, b)
			}
		}
	}
	return nil
}

// checkRecovery stops every process where it stands. With no operator, a new node must then
// get the volume: by Unpublish while the old watches last, and by takeover once they have lapsed.
func (g *program) checkRecovery(w world) error {
	for id := clientID(1); id <= w.count; id++ {
		if w.clients[id].kind == foreignClient {
			w.close(id)
		}
		w.abandon(id)
	}
	if g.rec(&w).Phase != record.Ready {
		return nil
	}
	if w.mds.down {
		w.takeOver()
	}
	lapsed, have := w, []call{{kind: publish, node: spare}, {kind: stage, node: spare}}
	lapsed.watching = 0
	err := g.runAlone(&w, call{kind: unpublish})
	if err == nil {
		err = g.runAlone(&w, have...)
	}
	if err == nil {
		err = g.runAlone(&lapsed, have...)
	}
	return err
}

// runAlone runs calls one after the other, with no fault. Each must succeed.
func (g *program) runAlone(w *world, calls ...call) error {
	const mostSteps = 200
	for _, c := range calls {
		id := g.start(c)
		for steps := 0; g.points[id].op.kind != opReturn; steps++ {
			if o := g.points[id].op; g.isHeldUp(w, o) {
				if err := g.oblige(w, o); err != nil {
					return err
				}
			}
			a, broken := g.apply(w, g.points[id])
			if broken == nil {
				broken = g.checkWriters(w)
			}
			if broken != nil {
				return fmt.Errorf("then, in %s: %w", c, broken)
			}
			if steps == mostSteps {
				return fmt.Errorf("%w: %s does not end", errStuck, c)
			}
			a.overdue = g.points[id].op.kind == opWait
			id = g.after(id, a)
		}
		if err := g.points[id].err; err != nil {
			return fmt.Errorf("%w: %s: %w", errStuck, c, err)
		}
	}
	return nil
}
