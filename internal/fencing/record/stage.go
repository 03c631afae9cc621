package record

import (
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

const maxDeparted = 8

// Ticket is the grant that a node found before it made its client.
type Ticket struct {
	Node    string
	Epoch   uint64
	Retired uint64
}

// Ticket returns the holder's grant as it stands.
func (h Holder) Ticket() Ticket { return Ticket{Node: h.Node, Epoch: h.Epoch, Retired: h.Retired} }

// GrantOf returns the node's standing grant, or a refusal that says who has the volume.
func (r *Record) GrantOf(node, handle string) (*Holder, error) {
	if err := r.CheckReady(); err != nil {
		return nil, err
	}
	holder := r.Holder(node, handle)
	if holder == nil || holder.State != Granted {
		return nil, r.notGranted(node, holder)
	}
	return holder, nil
}

// Retire takes a holder's earlier client out: as departed if boot proves it gone, or else to be fenced.
func (r *Record) Retire(holder *Holder, boot Boot, now time.Time) {
	if earlier := *holder.Client; r.Outlived(earlier, boot) {
		r.Departed = append(r.Departed[max(0, len(r.Departed)-maxDeparted+1):], earlier.Address)
	} else {
		r.Condemn(Target{Client: earlier, Node: holder.Node, Reason: "its node staged the volume again"})
	}
	holder.Client, holder.IdleSince = nil, now
	holder.Retired++
}

// Outlived reports whether a boot makes a client's fence needless. On CephFS it never does: the client's session,
// with its locks, would stay for minutes.
func (r *Record) Outlived(client Client, boot Boot) bool {
	return boot.Follows(client.Boot) && !r.Spec.OnCephFS()
}

// Intend notes that a kernel client from that host is about to open the image. The
// node has just seen that its earlier attempts left nothing, so their intents go.
func (r *Record) Intend(ticket Ticket, host string) {
	r.Revision++ // even for a repeated intent, so that a late Withdraw of the earlier one fails its compare-and-swap
	r.Intents = slices.DeleteFunc(r.Intents, func(i Intent) bool {
		return i.Node == ticket.Node && !r.underWay(i, ticket.Epoch)
	})
	r.Intents = append(r.Intents, Intent{Node: ticket.Node, Epoch: ticket.Epoch, Host: host})
}

// Intends reports whether the ticket's node has an intent of that epoch.
func (r *Record) Intends(ticket Ticket) bool { return slices.ContainsFunc(r.Intents, ticket.made) }

// IntentHoldsLock reports whether the image is locked by an unlisted client that the ticket's intent accounts for.
func (r *Record) IntentHoldsLock(ticket Ticket, users []entity.User) bool {
	return slices.ContainsFunc(r.ForeignClients(users), func(u entity.User) bool {
		return u.Locking && slices.ContainsFunc(r.intentsOf(u), ticket.made)
	})
}

func (t Ticket) made(intent Intent) bool { return intent.Node == t.Node && intent.Epoch == t.Epoch }

// Withdraw drops the node's intent of that epoch.
func (r *Record) Withdraw(node string, epoch uint64) {
	r.Intents = slices.DeleteFunc(r.Intents, Ticket{Node: node, Epoch: epoch}.made)
}

// Register makes client the one that may write, if nothing has happened to the
// grant since the ticket: the client's OSD map is then newer than every fence.
func (r *Record) Register(ticket Ticket, client Client) error {
	holder := r.granted(ticket.Epoch)
	if holder == nil {
		return r.notGranted(ticket.Node, nil)
	}
	if holder.Uses(client.Address) {
		return nil
	}
	if holder.Client == nil && holder.Ticket() != ticket && holder.Access.ReadOnly {
		return volume.ErrBusy.Errorf("%w: volume %s changed while node %q mapped it: try again",
			ErrAwaitsReplay, r.Spec, ticket.Node)
	}
	if holder.Client != nil || holder.Ticket() != ticket {
		return volume.ErrBusy.Errorf("another attempt to stage volume %s on node %q came in between: try again",
			r.Spec, ticket.Node)
	}
	holder.Client, holder.IdleSince = &client, time.Time{}
	if r.lacksHeader() {
		r.voidOtherTickets(holder)
	}
	r.Withdraw(ticket.Node, ticket.Epoch)
	return nil
}

// Registered reports whether the client of that address may still use the volume.
func (r *Record) Registered(address entity.Address) bool { return r.user(address) != nil }

// Deregister takes out a client that has flushed and closed. One that is being revoked stays, to be fenced.
func (r *Record) Deregister(address entity.Address, now time.Time) {
	if holder := r.user(address); holder != nil {
		holder.Client, holder.IdleSince = nil, now
	}
}

// Advance sets the volume's content state. Only the registered client may, and a used volume stays used.
func (r *Record) Advance(address entity.Address, content volume.Content) error {
	switch {
	case !r.Registered(address):
		return r.takenWhileStaging()
	case r.Content == volume.Used && content != volume.Used:
		return volume.ErrRefused.Errorf("volume %s holds data and is never formatted", r.Spec)
	}
	r.Content = content
	r.Growing = false
	return nil
}

// BeginGrowth notes that the driver is growing the filesystem, so that any damage found later is known to be its own.
// Only the registered client may. Advance clears the note, and is called before anybody else can write.
func (r *Record) BeginGrowth(address entity.Address) error {
	err := r.Advance(address, volume.Used)
	r.Growing = err == nil
	return err
}

func (r *Record) user(address entity.Address) *Holder {
	return r.find(func(h Holder) bool { return h.State == Granted && h.Uses(address) })
}
