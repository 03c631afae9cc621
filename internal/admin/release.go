package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

const afterRelease = "Any other node can have a released volume now. The fenced node is refused it until its pod there is deleted."

// reason is what the ledger and the refusals say about an operator's fence.
func (a *Admin) reason(verb, why string) string {
	if why == "" {
		return verb + " by " + a.Operator
	}
	return printable(fmt.Sprintf("%s by %s: %.200s", verb, a.Operator, why))
}

// Release plans to fence a volume's holders, or only that node if one is given.
func (a *Admin) Release(ctx context.Context, name, node, why string) (*Plan, error) {
	e, err := a.find(ctx, name, false)
	if err = errors.Join(err, e.problem); err != nil {
		return nil, err
	}
	holders := e.rec.Holders
	if node != "" {
		id, err := pickNode(holderNodes([]entry{e}), node)
		if errors.Is(err, volume.ErrNotFound) {
			return nil, volume.ErrNotFound.Errorf(`node %.256q does not hold volume %s: "palisade who %s" says who does`, node, e, e.Image)
		}
		if err != nil {
			return nil, err
		}
		holders = slices.DeleteFunc(slices.Clone(holders), func(h record.Holder) bool { return h.Node != id })
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		nodes, nodesErr := readNodes(s, e.heldBy)
		clients, clientsErr := clientsOf(s, e)
		if err := errors.Join(nodesErr, clientsErr); err != nil {
			return nil, err
		}
		plan := newPlan()
		for _, holder := range holders {
			plan.release(e, holder, nodes, a.reason("released", why))
		}
		plan.concludeRelease(nodes)
		if len(plan.Steps) == 0 && !e.rec.Settled() {
			plan.add(Step{Action: "settle", Volume: e.ID, Description: fmt.Sprintf("finish the fence that is under way on volume %s", e)},
				withWarden(e, func(w *fencing.Fencer, v *state.Volume) error { return w.Settle(v) }))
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
			plan.Warnings, plan.Notes = append(plan.Warnings, refusal.Error()), []string{"No node gets the volume until the foreign client has gone too."}
		}
		return plan, nil
	})
}

func (c Client) user() entity.User {
	return entity.User{Address: c.Address, Name: c.Name, Watching: c.Watching, Locking: c.Locking, LockID: c.LockID, Kernel: c.Kernel}
}

func withWarden(e entry, work func(*fencing.Fencer, *state.Volume) error) func(*ceph.Session) error {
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
	p.add(Step{
		Action: "release", Volume: e.ID, Node: holder.Node, Client: clientOf(holder),
		Description: fmt.Sprintf("take volume %s from node %q (%s)", e, holder.Node, holder.Describe(nodes.beat(holder.Node))),
	}, withWarden(e, func(w *fencing.Fencer, v *state.Volume) error {
		// The operator may have thought for long, and agreed to this grant only.
		rec, err := v.Load()
		if err != nil {
			return err
		}
		if slices.ContainsFunc(rec.Holders, func(h record.Holder) bool { return h.Node == holder.Node && h.Epoch > e.rec.Epoch }) ||
			rec.Holder(holder.Node, holder.Handle) == nil && rec.Epoch > e.rec.Epoch {
			return volume.ErrBusy.Errorf("volume %s was attached anew after the plan was made, so nothing was fenced: look again", e)
		}
		return w.Release(v, holder.Node, holder.Handle, reason)
	}))
}

// concludeRelease warns of each live node that the plan fences, and says what comes next.
func (p *Plan) concludeRelease(nodes Nodes) {
	for _, node := range nodes {
		if node.Alive && slices.ContainsFunc(p.Steps, func(s *Step) bool { return s.Node == node.ID && s.Client != "" }) {
			p.Warnings = append(p.Warnings, fmt.Sprintf("node %q is alive: its pods get I/O errors, and lose what they have not fsynced", node.ID))
		}
	}
	if len(p.Steps) > 0 {
		p.Notes = append(p.Notes, afterRelease)
	}
}

// ReleaseClient plans to fence a client that is not Palisade's. It must be using the image, so a slip fences nobody.
func (a *Admin) ReleaseClient(ctx context.Context, name string, address entity.Address, why string) (*Plan, error) {
	e, err := a.find(ctx, name, false)
	if err = errors.Join(err, e.problem); err != nil {
		return nil, err
	}
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		clients, clientsErr := clientsOf(s, e)
		noted, err := state.Ledger.Get(s, state.ClientKey(e.at.Cluster, address))
		if err := errors.Join(clientsErr, err); err != nil {
			return nil, err
		}
		plan, client := newPlan(), Client{Address: address, Owner: OwnerLeftover}
		switch i := slices.IndexFunc(clients, func(c Client) bool { return c.Address == address }); {
		case i >= 0:
			client = clients[i]
		case slices.ContainsFunc(e.rec.PendingFences, func(t record.Target) bool { return t.Address == address }):
		case noted.Exists():
			plan.Notes = []string{fmt.Sprintf("Client %s was fenced at %s.", address, stamp(noted.Value.Time))}
			return plan, nil
		default:
			return nil, volume.ErrNotFound.Errorf(`client %s neither watches nor locks volume %s: "palisade who %s" lists those that do`, address, e, e.Image)
		}
		switch client.Owner {
		case OwnerForeign, OwnerLeftover:
		case OwnerHolder:
			return nil, volume.ErrRefused.Errorf(`client %s is that of node %q: fence it with "palisade release %s --node %s"`, address, client.Node, e.Image, client.Node)
		default:
			return nil, volume.ErrRefused.Errorf("client %s (%s) is in nobody's way, so it is not fenced", address, client.Owner)
		}
		plan.Warnings = []string{foreignWarning(client)}
		target := record.Target{Client: record.Client{Address: address}, Reason: a.reason("released", why)}
		plan.add(Step{
			Action: "release-client", Volume: e.ID, Client: address,
			Description: fmt.Sprintf("blocklist client %s on host %s, and break any lock that it has on volume %s", address, address.Host(), e),
		}, withWarden(e, func(w *fencing.Fencer, v *state.Volume) error { return w.Condemn(v, target) }))
		return plan, nil
	})
}

func foreignWarning(client Client) string {
	host := client.Address.Host()
	if client.Kernel {
		return fmt.Sprintf("this is a kernel client, which may serve other volumes on host %s: all of them fail for good, until each is unmapped there", host)
	}
	// An advisory lock does not show what kind of client took it.
	return fmt.Sprintf("this client is not Palisade's, and loses all of Ceph: any other volumes that it serves on host %s fail too", host)
}

func holderNodes(entries []entry) (ids []string) {
	for _, e := range entries {
		if e.rec != nil {
			for _, holder := range e.rec.Holders {
				ids = append(ids, holder.Node)
			}
		}
	}
	return ids
}

// nodePlan releases all that a node holds, by the volumes' own records.
type nodePlan struct {
	*Plan
	id string
	// node is nil if it has no heartbeat on record.
	node *Node
	held []entry
}

func (a *Admin) planNode(ctx context.Context, name, reason string) (nodePlan, error) {
	entries, err := a.volumes(ctx)
	if err != nil {
		return nodePlan{}, err
	}
	known, err := a.NodeNames(ctx)
	if err != nil {
		return nodePlan{}, err
	}
	plan := nodePlan{Plan: newPlan()}
	if plan.id, err = pickNode(append(known, holderNodes(entries)...), name); err != nil {
		return nodePlan{}, err
	}
	nodes, err := a.nodes(ctx, func(id string) bool { return id == plan.id })
	if err != nil {
		return nodePlan{}, err
	}
	plan.node = nodes.named(plan.id)
	var unread []string
	for _, e := range entries {
		if e.rec == nil {
			unread, plan.Warnings = append(unread, e.String()), append(plan.Warnings, e.problem.Error())
		} else if e.heldBy(plan.id) && !slices.ContainsFunc(plan.held, func(other entry) bool { return other.at == e.at }) {
			plan.held = append(plan.held, e)
			for _, holder := range e.rec.Holders {
				if holder.Node == plan.id {
					plan.release(e, holder, nodes, reason)
				}
			}
		}
	}
	if len(unread) > 0 {
		plan.incomplete = volume.ErrRefused.Errorf("node %q may still hold %s, whose record cannot be read", plan.id, strings.Join(unread, ", "))
	}
	plan.concludeRelease(nodes)
	return plan, nil
}

// FenceNode plans to take every volume from a node.
func (a *Admin) FenceNode(ctx context.Context, name, why string) (*Plan, error) {
	plan, err := a.planNode(ctx, name, a.reason("fenced", why))
	if err == nil && plan.node != nil && plan.node.Alive {
		plan.Notes = append(plan.Notes, fmt.Sprintf(`The node can still be given other volumes: "kubectl cordon %s" keeps pods away.`, nodeName(plan.id)))
	}
	return plan.Plan, err
}

// Forget plans to fence a node that will not come back, and to take it out of every record but the ledger.
func (a *Admin) Forget(ctx context.Context, name, why string) (*Plan, error) {
	plan, err := a.planNode(ctx, name, a.reason("forgotten", why))
	switch {
	case err != nil:
		return nil, err
	case plan.node != nil && plan.node.Alive:
		return nil, volume.ErrRefused.Errorf(`node %q is alive (heartbeat %s): shut it down and try again after %s, or take its volumes with "palisade fence %s"`,
			plan.id, ago(plan.node.age), silentAfter, name)
	case plan.incomplete != nil:
		return nil, plan.incomplete
	}
	// An unknown node is granted nothing, so once its heartbeat is gone, the attacher cannot undo the rest.
	if plan.node != nil {
		plan.add(Step{Action: "unregister", Node: plan.id, Description: fmt.Sprintf("remove the heartbeat and topology of node %q", plan.id)},
			func(s *ceph.Session) error { return unregister(s, plan.node.row) })
	}
	for _, e := range plan.held {
		plan.add(Step{Action: "unpublish", Volume: e.ID, Node: plan.id, Description: fmt.Sprintf("take node %q out of the record of volume %s", plan.id, e)},
			withWarden(e, func(w *fencing.Fencer, v *state.Volume) error { return w.Unpublish(v, plan.id, "") }))
	}
	plan.Notes = []string{fmt.Sprintf(`Its fences stay on the blocklist. If Kubernetes still has the node, run "kubectl delete node %s".`, nodeName(plan.id))}
	return plan.Plan, nil
}

func unregister(s *ceph.Session, silent state.Row[state.Node]) error {
	if err := state.Nodes.Drop(s, silent); err != nil {
		return err
	}
	row, err := state.Nodes.Get(s, silent.Key)
	if err == nil && row.Exists() {
		return volume.ErrRefused.Errorf("node %q has come back: its volumes are fenced, and it is not forgotten", silent.Key)
	}
	if err != nil {
		return err
	}
	return noderequest.Forget(s, silent.Key)
}
