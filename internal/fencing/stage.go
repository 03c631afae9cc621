package fencing

import (
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Staging is a node's attempt to map a volume.
type Staging struct {
	Node   string
	Handle string
	Boot   record.Boot
	// Kernel is set for krbd, which opens the image before its address is known.
	Kernel bool
	// Replay is set for the writable mapping that follows BeginReplay.
	Replay bool
}

// BeginStage checks the node's grant and retires its earlier client. The node
// must make its new client after this, and register it with the ticket before any I/O.
func (f *Fencer) BeginStage(v Volume, staging Staging) (record.Ticket, error) {
	var ticket record.Ticket
	_, err := Update(v, func(rec *record.Record) error {
		holder, err := rec.GrantOf(staging.Node, staging.Handle)
		if err != nil {
			return err
		}
		if holder.Client != nil {
			return f.retire(v, rec, holder, staging.Boot)
		}
		if err := f.settle(v, rec); err != nil {
			return err
		}
		if err := rec.ClearToMap(holder, staging.Replay); err != nil {
			return err
		}
		if err := f.vetBeforeMapping(v, rec, *holder); err != nil {
			return err
		}
		ticket = holder.Ticket()
		if staging.Kernel {
			rec.Intend(ticket, staging.Boot.Host)
		}
		return nil
	})
	return ticket, err
}

// vetBeforeMapping refuses an image that a foreign client has. Mapping would break its lock, or write beside it.
func (f *Fencer) vetBeforeMapping(v Volume, rec *record.Record, holder record.Holder) error {
	if rec.Spec.OnCephFS() {
		return nil
	}
	users, err := v.Users()
	if err != nil {
		return err
	}
	return f.vet(v, rec, users, holder.Node, holder.Epoch)
}

func (f *Fencer) retire(v Volume, rec *record.Record, holder *record.Holder, boot record.Boot) error {
	if rec.Outlived(*holder.Client, boot) {
		if err := v.BreakLock(holder.Client.Address); err != nil {
			return err
		}
	}
	rec.Retire(holder, boot, f.stamp())
	if err := v.Save(rec); err != nil {
		return err
	}
	failpoint.Reach("stage.retired")
	return errAgain
}

// Register records the node's new client. On an error the node must unmap without touching the volume.
func Register(records Records, ticket record.Ticket, client record.Client) error {
	_, err := Update(records, func(rec *record.Record) error { return rec.Register(ticket, client) })
	if failpoint.Without("registration") {
		return nil
	}
	return err
}

// Advance moves the volume's content on, if that client is still registered.
func Advance(records Records, address entity.Address, content volume.Content) error {
	_, err := Update(records, func(rec *record.Record) error { return rec.Advance(address, content) })
	return err
}

// BeginGrowth notes that the client is about to grow the filesystem with no journal.
func BeginGrowth(records Records, address entity.Address) error {
	_, err := Update(records, func(rec *record.Record) error { return rec.BeginGrowth(address) })
	return err
}

// EndGrowth notes that the filesystem is whole again.
func EndGrowth(records Records, address entity.Address) error {
	return Advance(records, address, volume.Used)
}

// BeginReplay makes that client's holder the one that replays the filesystem's journal.
func BeginReplay(records Records, address entity.Address) error {
	_, err := Update(records, func(rec *record.Record) error { return rec.BeginReplay(address) })
	return err
}

// EndReplay ends the ticket's replay, whether or not it was done.
func (f *Fencer) EndReplay(records Records, ticket record.Ticket) error {
	_, err := Update(records, func(rec *record.Record) error {
		rec.EndReplay(ticket.Epoch, f.stamp())
		return nil
	})
	return err
}

// EndStage records that the mapping of that address has flushed and closed, or, with no address, that it is gone.
func (f *Fencer) EndStage(v Volume, ticket record.Ticket, address entity.Address) error {
	_, err := Update(v, func(rec *record.Record) error {
		if address == "" && rec.Intends(ticket) {
			// A map that a kill interrupts can leave its lock behind, and only the intent shows that it is ours.
			if users, err := v.Users(); err != nil || rec.IntentHoldsLock(ticket, users) {
				return nil // in doubt the intent stays, and the rest of the unstaging goes on
			}
		}
		rec.Withdraw(ticket.Node, ticket.Epoch)
		rec.Deregister(address, f.stamp())
		return nil
	})
	return err
}
