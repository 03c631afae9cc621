//go:build failpoints

package model

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// leaseCall is one controller's work under a lease, or its sweep of another's lease.
type leaseCall struct {
	// number makes its lease unlike any other, as the time in a real one does.
	number uint8
	// process is the controller, and connection the one on which it changes images.
	process, connection uint8
	sweeps              bool
}

// heldLease is a row of the table. Its zero value is no lease.
type heldLease struct{ number, process, connection uint8 }

type leaseOpKind string

const (
	readLease     leaseOpKind = "read the lease"
	swapLease     leaseOpKind = "swap the lease"
	readOwner     leaseOpKind = "read the blocklist"
	blockOwner    leaseOpKind = "blocklist the owner"
	awaitMap      leaseOpKind = "wait for the OSD map"
	changeImage   leaseOpKind = "change the image"
	leaseCallEnds leaseOpKind = "return"
)

type leaseOp struct {
	kind      leaseOpKind
	owner     uint8
	old, next heldLease
}

type leaseAnswer struct {
	err    error
	lease  heldLease
	listed bool
}

// leasePort is the fencing.LeaseRow, and the image, that a replayed call runs on.
type leasePort struct {
	call    leaseCall
	answers []leaseAnswer
	loaded  heldLease
	next    leaseOp
}

// nextStep runs the production code on the answers that a call has had, until it asks for something new.
func (c leaseCall) nextStep(answers []leaseAnswer) (next leaseOp) {
	p := &leasePort{call: c, answers: answers, next: leaseOp{kind: leaseCallEnds}}
	defer func() {
		if cause := recover(); cause != nil && cause != (suspended{}) {
			panic(cause)
		}
		next = p.next
	}()
	fencer := &fencing.Fencer{}
	if c.sweeps {
		p.sweep(fencer)
	} else {
		p.work(fencer)
	}
	return p.next
}

// work changes the image in two steps, and drops the lease whatever has happened.
func (p *leasePort) work(fencer *fencing.Fencer) {
	err := fencer.Acquire(p, addressOn(0, p.call.connection))
	for step := 0; step < 2 && err == nil; step++ {
		err = p.do(leaseOp{kind: changeImage}).err
	}
	p.do(leaseOp{kind: swapLease, old: p.own()})
}

func (p *leasePort) sweep(fencer *fencing.Fencer) {
	lease, err := p.Load()
	if err != nil || lease.Owner == "" {
		return
	}
	if evicted, _ := fencer.EvictIfAbandoned(p, lease); evicted {
		p.do(leaseOp{kind: swapLease, old: p.loaded})
	}
}

func (p *leasePort) own() heldLease {
	return heldLease{number: p.call.number, process: p.call.process, connection: p.call.connection}
}

func (p *leasePort) do(op leaseOp) leaseAnswer {
	if len(p.answers) == 0 {
		p.next = op
		panic(suspended{})
	}
	answer := p.answers[0]
	p.answers = p.answers[1:]
	return answer
}

func (p *leasePort) Load() (fencing.Lease, error) {
	answer := p.do(leaseOp{kind: readLease})
	if p.loaded = answer.lease; answer.lease == (heldLease{}) {
		return fencing.Lease{}, answer.err
	}
	return fencing.Lease{Owner: addressOn(0, answer.lease.connection), Since: time.Unix(int64(answer.lease.number), 0)}, nil
}

func (p *leasePort) Save(fencing.Lease) error {
	return p.do(leaseOp{kind: swapLease, old: p.loaded, next: p.own()}).err
}

func (p *leasePort) Ours(entity.Address) bool { return p.loaded.process == p.call.process }

func (p *leasePort) AwaitLatestMap() error { return p.do(leaseOp{kind: awaitMap}).err }

// Every owner counts as dead, so no promise rests on telling a dead one from a frozen one.
func (p *leasePort) Abandoned(fencing.Lease) (bool, error) { return true, nil }

func (p *leasePort) Eviction() (fencing.Eviction, error) {
	return fencing.Eviction{Image: leasedImage{p}, Spec: volume.Spec{Pool: "rbd", Image: "image"}}, nil
}

// leasedImage is the image on the controller's other connection, whose OSD map the work does not use.
type leasedImage struct{ port *leasePort }

func (leasedImage) Note(record.Target, string) error { return nil }
func (leasedImage) AwaitLatestMap() error            { return nil }
func (leasedImage) BreakLock(entity.Address) error   { return nil }
func (leasedImage) Unblock(entity.Address) error     { panic("an eviction never unblocks") }

func (i leasedImage) Block(owner entity.Address) error {
	return i.port.do(leaseOp{kind: blockOwner, owner: clientAt(owner)}).err
}

func (i leasedImage) BlocklistStatus(owner entity.Address) (record.BlocklistStatus, error) {
	answer := i.port.do(leaseOp{kind: readOwner, owner: clientAt(owner)})
	if answer.listed {
		return record.ListedForYears, nil
	}
	return record.Unlisted, answer.err
}
