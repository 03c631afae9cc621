package staging

import (
	"log/slog"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// mapLayer is a Ceph client for this volume alone, which the record names before it does any I/O.
type mapLayer struct{ *Volume }

func (l mapLayer) Up() error {
	plan, err := l.Mapping.Plan()
	if err != nil {
		return err
	}
	if err := l.begin(plan); err != nil {
		return err
	}
	failpoint.Reach("stage.begun")

	if l.CephFS {
		l.State.Step("mounting CephFS")
	} else {
		l.State.Step("mapping the image")
	}
	err = l.Mapping.Map(func(address entity.Address) error { return l.register(address, plan.Boot) })
	if err != nil {
		return err
	}
	failpoint.Reach("stage.mapped")
	return nil
}

// begin gets the ticket. The client must be made after this, so that its OSD map has every earlier fence.
func (l mapLayer) begin(plan fencing.Staging) error {
	var ticket record.Ticket
	err := l.Ceph.WithinDeadline(func(v fencing.Volume) (err error) {
		ticket, err = l.Fencer.BeginStage(v, plan)
		return err
	})
	if err != nil {
		return err
	}
	l.Client.Ticket = ticket
	return l.State.SaveClient(l.Client)
}

func (l mapLayer) register(address entity.Address, boot record.Boot) error {
	l.Client.Address = address
	if err := l.State.SaveClient(l.Client); err != nil {
		return err
	}
	ticket, client := l.Client.Ticket, record.Client{Address: address, Boot: boot, Mapping: l.MappingName}
	err := l.Ceph.Regardless(func(v fencing.Volume) error { return fencing.Register(v, ticket, client) })
	failpoint.Reach("stage.registered")
	return err
}

func (l mapLayer) Down(force bool) error {
	if err := l.unmap(force); err != nil {
		return err
	}
	failpoint.Reach("unstage.unmapped")

	if err := volume.IgnoreNotFound(l.deregister()); err != nil {
		slog.Warn("a closed client stays in the record, and will be fenced",
			"volume", l.Name, "client", l.Client.Address, "error", err)
	}
	return nil
}

// unmap does nothing the second time, as the mount layer may have needed it early.
func (v *Volume) unmap(force bool) error {
	if v.unmapped {
		return nil
	}
	v.State.Step("unmapping")
	clean, err := v.Mapping.Unmap(force)
	if err != nil {
		return err
	}
	v.unmapped, v.closedCleanly = true, clean
	return nil
}

// deregister takes the client, its intent to map and its replay out of the record.
func (l mapLayer) deregister() error {
	ticket, closed, replay := l.Client.Ticket, l.Client.Address, l.Replay
	if !l.closedCleanly {
		// A client that did not close cleanly may have writes in flight, so it stays in the record, to be fenced.
		closed = ""
		mayHaveIntent := l.Client.Address == "" || l.Unfinished
		if !mayHaveIntent && !replay {
			return nil
		}
	}
	l.State.Step("updating the record")
	return l.Ceph.Regardless(func(v fencing.Volume) error {
		if err := l.Fencer.EndStage(v, ticket, closed); err != nil || !replay {
			return err
		}
		return l.Fencer.EndReplay(v, ticket)
	})
}

func (l mapLayer) Health() volume.Health { return l.Mapping.Health() }
