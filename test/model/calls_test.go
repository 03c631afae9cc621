//go:build failpoints

package model

import (
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const handle = "volume"

type callKind string

const (
	publish   callKind = "Publish"
	unpublish callKind = "Unpublish"
	release   callKind = "Release"
	regrant   callKind = "Regrant"
	remove    callKind = "Delete"
	stage     callKind = "Stage"
	unstage   callKind = "Unstage"
)

// call is one request to a controller or to a node.
type call struct {
	kind callKind
	node uint8
	// A node's calls also depend on its boot, and Unstage on its mapping. Regrant has the epoch that was released.
	boot   uint8
	client clientID
	epoch  uint8
}

func (c call) String() string { return fmt.Sprintf("%s(%s)", c.kind, nodeName(c.node)) }

func (c call) onNode() bool { return c.kind == stage || c.kind == unstage }

// run makes the call as packages controller and node do. With TakeoverAfter at
// zero every holder counts as silent at all times: no promise may rest on a timeout.
func (c call) run(p *port) error {
	w := &fencing.Fencer{Heartbeat: func(string) record.Heartbeat { return record.Heartbeat{} }, Clock: func() time.Time { return p.now }}
	switch c.kind {
	case publish:
		request := record.Request{Node: nodeName(c.node), Handle: handle, Access: volume.Access{Mode: volume.SingleNodeWriter}}
		if p.setting.shared {
			request.Access = volume.Access{Mode: volume.MultiNodeWriter, Block: true}
		}
		_, err := w.Publish(p, request, func(*record.Record) error { return nil })
		return err
	case unpublish:
		return w.Unpublish(p, nodeName(c.node), handle)
	case release:
		return w.Release(p, nodeName(c.node), handle, "released")
	case regrant:
		return w.Regrant(p, uint64(c.epoch))
	case remove:
		_, err := w.Delete(p)
		return err
	case stage:
		return c.stage(w, p)
	default:
		return c.tearDown(w, p, record.Ticket{Node: nodeName(c.node), Epoch: uint64(c.epoch)}, c.client)
	}
}

// stage keeps the order of package node: ticket, client, registration, and only then I/O.
func (c call) stage(w *fencing.Fencer, p *port) error {
	boot := record.Boot{ID: fmt.Sprint(c.boot), Machine: nodeName(c.node), Host: hostOf(c.node)}
	ticket, err := w.BeginStage(p, fencing.Staging{Node: nodeName(c.node), Handle: handle, Boot: boot, Kernel: p.setting.kernel})
	if err != nil {
		return err
	}
	id := p.do(op{kind: opConnect, epoch: uint8(ticket.Epoch)}).client
	p.memory.ticket, p.memory.client = ticket, id
	address := addressOn(c.node, id)
	err = fencing.Register(p, ticket, record.Client{Address: address, Boot: boot})
	if err == nil {
		err = p.do(op{kind: opServe, client: id}).err()
	}
	if err == nil && p.setting.blank {
		err = prepare(p, address, id)
	}
	if err != nil {
		p.memory.failed = true
		_ = c.tearDown(w, p, ticket, id) // the first error is the answer
	}
	return err
}

func prepare(p *port, address entity.Address, id clientID) error {
	rec, err := p.Load()
	if err != nil {
		return err
	}
	if rec.Content != volume.Used {
		if err := fencing.Advance(p, address, volume.Formatting); err != nil {
			return err
		}
		p.do(op{kind: opFormat, client: id})
		if err := fencing.Advance(p, address, volume.Used); err != nil {
			return err
		}
	}
	return p.do(op{kind: opMount, client: id}).err()
}

func (c call) tearDown(w *fencing.Fencer, p *port, ticket record.Ticket, id clientID) error {
	p.do(op{kind: opClose, client: id})
	return w.EndStage(p, ticket, addressOn(c.node, id))
}
