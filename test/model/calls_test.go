//go:build failpoints

package model

import (
	"cmp"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/datapath/staging"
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
	settle    callKind = "Job"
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
	w := &fencing.Fencer{
		Heartbeat: func(string) record.Heartbeat { return record.Heartbeat{} },
		Clock:     func() time.Time { return p.now },
	}
	switch c.kind {
	case publish:
		request := record.Request{Node: nodeName(c.node), Handle: handle, Access: p.setting.access()}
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
	case settle:
		return w.Settle(p)
	case stage:
		return c.volumeOn(w, p).Stage()
	default:
		v := c.volumeOn(w, p)
		ticket := record.Ticket{Node: nodeName(c.node), Epoch: uint64(c.epoch)}
		v.Client = staging.Client{Ticket: ticket, Address: addressOn(c.node, c.client)}
		return v.Unstage(false)
	}
}

// volumeOn returns the production stack of layers, on a modelled machine.
func (c call) volumeOn(w *fencing.Fencer, p *port) *staging.Volume {
	m := machine{p}
	return &staging.Volume{
		Name: handle, Access: p.setting.access(), Unfinished: c.kind == stage, CephFS: p.setting.cephFS,
		Fencer: w, Ceph: m, State: m, Mapping: m, Filesystem: m, BlockDevice: m, Limits: m,
	}
}

func (s setting) access() volume.Access {
	if s.shared {
		return volume.Access{Mode: volume.MultiNodeWriter, Block: !s.cephFS}
	}
	return volume.Access{Mode: volume.SingleNodeWriter}
}

// machine is a node as package staging sees it. What no other process can observe is not a step of the model.
type machine struct{ p *port }

func (m machine) WithinDeadline(work func(fencing.Volume) error) error {
	if m.p.setting.cephFS {
		return m.p.leavingFences(work)
	}
	return work(m.p)
}

func (m machine) Regardless(work func(fencing.Volume) error) error { return work(m.p) }

// Load is a step only for a volume that starts blank. Staging reads the content alone, and a used volume stays used.
func (m machine) Load() (*record.Record, error) {
	if !m.p.setting.blank {
		return m.p.seen, nil
	}
	return m.p.Load()
}

func (m machine) Explain(failure error) error {
	m.p.memory.failed = true
	return failure
}

func (m machine) SaveClient(client staging.Client) error {
	m.p.memory.ticket, m.p.memory.client = client.Ticket, clientAt(client.Address)
	return nil
}

func (m machine) Plan() (fencing.Staging, error) {
	c := m.p.call
	boot := record.Boot{ID: fmt.Sprint(c.boot), Machine: nodeName(c.node), Host: hostOf(c.node)}
	return fencing.Staging{Node: nodeName(c.node), Handle: handle, Boot: boot, Kernel: m.p.setting.kernel}, nil
}

func (m machine) Map(register func(entity.Address) error) error {
	id := m.p.do(op{kind: opConnect, epoch: uint8(m.p.memory.ticket.Epoch)}).client
	if err := register(addressOn(m.p.call.node, id)); err != nil {
		return err
	}
	return m.p.do(op{kind: opServe, client: id}).err()
}

func (m machine) Unmap(bool) (clean bool, _ error) {
	m.p.do(op{kind: opClose, client: cmp.Or(m.p.memory.client, m.p.call.client)})
	return true, nil
}

// StartsBlank takes the worse case: data may begin with zeroes, so only the record can keep it from a format.
func (machine) StartsBlank() (bool, error) { return true, nil }

func (m machine) Formatter() (func() error, error) {
	return func() error { return m.p.do(op{kind: opFormat, client: m.p.memory.client}).err() }, nil
}

// Mount is a step only for a volume that starts blank, where a format may come after it.
func (m machine) Mount(*record.Record) error {
	if !m.p.setting.blank {
		return nil
	}
	return m.p.do(op{kind: opMount, client: m.p.memory.client}).err()
}

func (machine) Step(string)           {}
func (machine) SaveStaged() error     { return nil }
func (machine) Forget() error         { return nil }
func (machine) Unmount(bool) error    { return nil }
func (machine) Unbind(bool) error     { return nil }
func (machine) Apply() error          { return nil }
func (machine) Lift(bool)             {}
func (machine) Health() volume.Health { return nil }
