package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const afterRelease = "Any other node can have a released volume now. " +
	"The fenced node is refused it until its pod there is deleted."

// fenceReason is what the ledger and the refusals say about an operator's fence.
func fenceReason(verb, operator, why string) string {
	if why == "" {
		return verb + " by " + operator
	}
	return printable(fmt.Sprintf("%s by %s: %.200s", verb, operator, why))
}

// Release plans to fence a volume's holders, or only that node if one is given.
func (a *Admin) Release(ctx context.Context, name, node, why string) (*Plan, error) {
	e, err := a.findReadable(ctx, name, false)
	if err != nil {
		return nil, err
	}
	holders, err := holdersOn(e, node)
	if err != nil {
		return nil, err
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		nodes, nodesErr := readNodes(s, e.heldBy)
		var clients []Client
		var clientsErr error
		if !e.at.OnCephFS() { // there a foreign client is in nobody's way, and the MDS may be down
			clients, clientsErr = clientsOf(s, e)
		}
		if err := errors.Join(nodesErr, clientsErr); err != nil {
			return nil, err
		}
		return planRelease(e, holders, nodes, clients, fenceReason("released", a.Operator, why))
	})
}

// holdersOn returns the volume's holders on a node, or all of them for "".
func holdersOn(e entry, node string) ([]record.Holder, error) {
	if node == "" {
		return e.rec.Holders, nil
	}
	id, err := pickNode(holderNodes(e), node)
	if errors.Is(err, volume.ErrNotFound) {
		return nil, volume.ErrNotFound.Errorf(`node %.256q does not hold volume %s: "palisade who %s" says who does`,
			node, e.title(), e.argument())
	}
	return filter(e.rec.Holders, func(h record.Holder) bool { return h.Node == id }), err
}

func holderNodes(entries ...entry) (ids []string) {
	for _, e := range entries {
		if e.rec != nil {
			for _, holder := range e.rec.Holders {
				ids = append(ids, holder.Node)
			}
		}
	}
	return ids
}

func planRelease(e entry, holders []record.Holder, nodes Nodes, clients []Client, reason string) (*Plan, error) {
	plan := newPlan()
	for _, holder := range holders {
		plan.release(e, holder, nodes, reason)
	}
	plan.concludeRelease(nodes)
	if len(plan.Steps) == 0 && !e.rec.Settled() {
		description := fmt.Sprintf("finish the fence that is under way on volume %s", e.title())
		plan.add(Step{Action: "settle", Volume: e.ID, Description: description},
			withFencer(e, func(f *fencing.Fencer, v *state.Volume) error { return f.Settle(v) }))
		return plan, nil
	}
	for _, client := range clients {
		if client.Owner != OwnerForeign {
			continue
		}
		refusal := e.rec.InForeignUse(client.user())
		if len(plan.Steps) == 0 {
			return nil, refusal
		}
		plan.Warnings = append(plan.Warnings, refusal.Error())
		plan.Notes = []string{"No node gets the volume until the foreign client has gone too."}
	}
	return plan, nil
}

// withFencer turns work on a volume into a step of a plan.
func withFencer(e entry, work func(*fencing.Fencer, *state.Volume) error) func(*ceph.Session) error {
	return func(s *ceph.Session) error {
		v, err := e.open(s)
		if err != nil {
			return err
		}
		return work(&fencing.Fencer{}, v)
	}
}

// release adds the step that fences one holder, unless that has been done.
func (p *Plan) release(e entry, holder record.Holder, nodes Nodes, reason string) {
	if holder.State == record.Released {
		return
	}
	details := holder.Describe(nodes.heartbeatOf(holder.Node))
	step := Step{
		Action: "release", Volume: e.ID, Node: holder.Node, Client: clientOf(holder),
		Description: fmt.Sprintf("take volume %s from node %q (%s)", e.title(), holder.Node, details),
	}
	p.add(step, withFencer(e, func(f *fencing.Fencer, v *state.Volume) error {
		rec, err := v.Load()
		if err != nil {
			return err
		}
		// The operator may have taken long to confirm, and agreed to fence only the grant that the plan showed.
		if attachedSince(e.rec.Epoch, holder, rec) {
			return volume.ErrBusy.Errorf(
				"volume %s was attached anew after the plan was made, so nothing was fenced: look again", e.title())
		}
		return f.Release(v, holder.Node, holder.Handle, reason)
	}))
}

// attachedSince reports whether, after that epoch, the volume went to the holder's node again or to another instead.
func attachedSince(epoch uint64, holder record.Holder, rec *record.Record) bool {
	again := slices.ContainsFunc(rec.Holders, func(h record.Holder) bool {
		return h.Node == holder.Node && h.Epoch > epoch
	})
	replaced := rec.Holder(holder.Node, holder.Handle) == nil && rec.Epoch > epoch
	return again || replaced
}

// concludeRelease warns of each live node that the plan fences, and says what comes next.
func (p *Plan) concludeRelease(nodes Nodes) {
	for _, node := range nodes {
		fenced := slices.ContainsFunc(p.Steps, func(s *Step) bool { return s.Node == node.ID && s.Client != "" })
		if node.Alive && fenced {
			p.Warnings = append(p.Warnings,
				fmt.Sprintf("node %q is alive: its pods get I/O errors, and lose what they have not fsynced", node.ID))
		}
	}
	if len(p.Steps) > 0 {
		p.Notes = append(p.Notes, afterRelease)
	}
}

// ReleaseClient plans to fence a client that is not Palisade's. The client must be using the volume, so that a
// mistyped address fences nobody.
func (a *Admin) ReleaseClient(ctx context.Context, name string, address entity.Address, why string) (*Plan, error) {
	e, err := a.findReadable(ctx, name, false)
	if err != nil {
		return nil, err
	}
	if e = a.withDaemons(ctx, e); e.daemons != nil && e.daemons.mds != nil {
		return nil, fmt.Errorf("only the MDS knows whether client %s has mounted volume %s: %w",
			address, e.title(), e.daemons.mds)
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		clients, clientsErr := clientsOf(s, e)
		fence, fenceErr := state.Ledger.Get(s, state.ClientKey(e.at.Cluster, address))
		if err := errors.Join(clientsErr, fenceErr); err != nil {
			return nil, err
		}
		client, found := findClient(e, clients, address)
		if found {
			return planReleaseClient(e, client, fenceReason("released", a.Operator, why))
		}
		if !fence.Exists() {
			return nil, noSuchClient(e, address)
		}
		plan := newPlan()
		plan.Notes = []string{fmt.Sprintf("Client %s was fenced at %s.", address, stamp(fence.Value.Time))}
		return plan, nil
	})
}

func noSuchClient(e entry, address entity.Address) error {
	if e.at.OnCephFS() {
		return volume.ErrNotFound.Errorf(`client %s has not mounted volume %s: "palisade who %s" lists those that have`,
			address, e.title(), e.argument())
	}
	return volume.ErrNotFound.Errorf("client %s neither watches nor locks volume %s: "+
		`"palisade who %s" lists those that do`, address, e.title(), e.argument())
}

// findClient looks for an address among the image's clients, and then among the fences that are not finished.
func findClient(e entry, clients []Client, address entity.Address) (Client, bool) {
	if i := slices.IndexFunc(clients, func(c Client) bool { return c.Address == address }); i >= 0 {
		return clients[i], true
	}
	pending := slices.ContainsFunc(e.rec.PendingFences, func(t record.Target) bool { return t.Address == address })
	return Client{Address: address, Owner: OwnerLeftover}, pending
}

func planReleaseClient(e entry, client Client, reason string) (*Plan, error) {
	address := client.Address
	if client.Owner == OwnerHolder {
		return nil, volume.ErrRefused.Errorf("client %s is that of node %q: "+
			`fence it with "palisade release %s --node %s"`, address, client.Node, e.argument(), client.Node)
	}
	if client.Owner != OwnerForeign && client.Owner != OwnerLeftover {
		return nil, volume.ErrRefused.Errorf("client %s (%s) is in nobody's way, so it is not fenced",
			address, client.Owner)
	}
	plan := newPlan()
	plan.Warnings = []string{foreignWarning(client)}
	if e.at.OnCephFS() {
		plan.Warnings = append(plan.Warnings,
			"a mount with recover_session=clean or client_reconnect_stale comes back under a new address")
	}
	target := record.Target{Client: record.Client{Address: address}, Reason: reason}
	description := fmt.Sprintf("blocklist client %s on host %s, and break any lock that it has on volume %s",
		address, address.Host(), e.title())
	plan.add(Step{Action: "release-client", Volume: e.ID, Client: address, Description: description},
		withFencer(e, func(f *fencing.Fencer, v *state.Volume) error { return f.Condemn(v, target) }))
	return plan, nil
}

func foreignWarning(client Client) string {
	host := client.Address.Host()
	if client.Kernel {
		return fmt.Sprintf("this is a kernel client, which may serve other volumes on host %s: "+
			"all of them fail for good, until each is unmapped there", host)
	}
	// This may be a kernel client too: an advisory lock does not show what kind of client took it.
	return fmt.Sprintf("this client is not Palisade's, and loses all of Ceph: "+
		"any other volumes that it serves on host %s fail too", host)
}
