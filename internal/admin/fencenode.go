package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

// FenceNode plans to take every volume from a node.
func (a *Admin) FenceNode(ctx context.Context, name, why string) (*Plan, error) {
	plan, err := readNodePlan(ctx, a, name, fenceReason("fenced", a.Operator, why))
	if err != nil {
		return nil, err
	}
	if plan.alive() {
		plan.Notes = append(plan.Notes, fmt.Sprintf(
			`The node can still be given other volumes: "kubectl cordon %s" keeps pods away.`, nodeName(plan.id)))
	}
	return plan.Plan, nil
}

// Forget plans to fence a node that will not come back, and to take it out of every record but the ledger.
func (a *Admin) Forget(ctx context.Context, name, why string) (*Plan, error) {
	plan, err := readNodePlan(ctx, a, name, fenceReason("forgotten", a.Operator, why))
	if err != nil {
		return nil, err
	}
	return plan.forget(name)
}

// nodePlan releases every volume whose record has the node as a holder.
type nodePlan struct {
	*Plan
	id string
	// node is nil if it has no heartbeat on record.
	node *Node
	held []entry
}

func (p nodePlan) alive() bool { return p.node != nil && p.node.Alive }

func readNodePlan(ctx context.Context, a *Admin, name, reason string) (nodePlan, error) {
	entries, err := a.volumes(ctx)
	if err != nil {
		return nodePlan{}, err
	}
	known, err := a.NodeNames(ctx)
	if err != nil {
		return nodePlan{}, err
	}
	id, err := pickNode(append(known, holderNodes(entries...)...), name)
	if err != nil {
		return nodePlan{}, err
	}
	nodes, err := a.nodes(ctx, func(other string) bool { return other == id })
	if err != nil {
		return nodePlan{}, err
	}
	return planNode(id, nodes, entries, reason), nil
}

func planNode(id string, nodes Nodes, entries []entry, reason string) nodePlan {
	plan := nodePlan{Plan: newPlan(), id: id, node: nodes.named(id)}
	var unread []string
	for _, e := range entries {
		if e.rec == nil {
			unread = append(unread, e.title())
			plan.Warnings = append(plan.Warnings, e.problem.Error())
		}
		if !e.heldBy(id) || slices.ContainsFunc(plan.held, e.sameImage) {
			continue
		}
		plan.held = append(plan.held, e)
		for _, holder := range e.rec.Holders {
			if holder.Node == id {
				plan.release(e, holder, nodes, reason)
			}
		}
	}
	if len(unread) > 0 {
		plan.incomplete = volume.ErrRefused.Errorf("node %q may still hold %s, whose record cannot be read",
			id, strings.Join(unread, ", "))
	}
	plan.concludeRelease(nodes)
	return plan
}

// forget adds the steps that follow the fences. Name is the node as the operator wrote it.
func (p nodePlan) forget(name string) (*Plan, error) {
	if p.alive() {
		return nil, volume.ErrRefused.Errorf("node %q is alive (heartbeat %s): shut it down and try again after %s, "+
			`or take its volumes with "palisade fence %s"`, p.id, ago(p.node.age), silentAfter, name)
	}
	if p.incomplete != nil {
		return nil, p.incomplete
	}
	// The heartbeat goes first. A node without one is granted nothing, so the attacher cannot publish to it again.
	if p.node != nil {
		description := fmt.Sprintf("remove the heartbeat and topology of node %q", p.id)
		p.add(Step{Action: "unregister", Node: p.id, Description: description},
			func(s *ceph.Session) error { return unregister(s, p.node.row) })
	}
	for _, e := range p.held {
		description := fmt.Sprintf("take node %q out of the record of volume %s", p.id, e.title())
		p.add(Step{Action: "unpublish", Volume: e.ID, Node: p.id, Description: description},
			withFencer(e, func(f *fencing.Fencer, v *state.Volume) error { return f.Unpublish(v, p.id, "") }))
	}
	p.Notes = []string{fmt.Sprintf("Its fences stay on the blocklist. "+
		`If Kubernetes still has the node, run "kubectl delete node %s".`, nodeName(p.id))}
	return p.Plan, nil
}

// unregister removes a node's heartbeat, unless the node has sent another since the plan was made.
func unregister(s *ceph.Session, planned state.Row[state.Node]) error {
	if err := state.Nodes.Drop(s, planned); err != nil {
		return err
	}
	row, err := state.Nodes.Get(s, planned.Key)
	if err != nil {
		return err
	}
	if row.Exists() {
		return volume.ErrRefused.Errorf("node %q has come back: its volumes are fenced, and it is not forgotten",
			planned.Key)
	}
	return noderequest.Forget(s, planned.Key)
}
