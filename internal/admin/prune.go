package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/state"
)

// Prune plans to lift the fences whose clients are proved gone, and to forget controllers' blocklisted connections.
func (a *Admin) Prune(ctx context.Context) (*Plan, error) {
	return ask(ctx, a, func(s *ceph.Session) (*Plan, error) {
		fences, err := readFences(s, anyFence)
		if err != nil {
			return nil, err
		}
		plan := newPlan()
		for _, f := range fences {
			plan.noteUnread(f.problem)
			if f.Blocklist == BlocklistUnknown {
				continue
			}
			why, err := f.whyLift(s)
			plan.noteUnread(err)
			if why != "" {
				plan.add(Step{
					Action: "lift", Volume: f.VolumeID, Node: f.Node, Client: f.Client,
					Description: fmt.Sprintf("lift the fence of client %s: node %q %s", f.Client, f.Node, why),
				}, f.stored.Lift)
			}
		}
		if kept := len(fences) - len(plan.Steps); kept > 0 {
			plan.Notes = []string{fmt.Sprintf("Kept %s: a client may write until its node has booted anew, "+
				"or for a day after its node has torn the mapping down.", count(kept, "fence"))}
		}
		return plan, plan.dropConnections(s)
	})
}

// noteUnread makes the command fail after its steps, because a blocklist or a record could not be read.
// A cluster that is no longer in the cluster file does not count.
func (p *Plan) noteUnread(problem error) {
	if p.incomplete == nil && !errors.Is(problem, ceph.ErrUnknownCluster) {
		p.incomplete = problem
	}
}

// whyLift returns what the client's node has done that lets the fence be lifted now, or "".
func (f Fence) whyLift(s *ceph.Session) (string, error) {
	if f.Gone {
		return "has booted since", nil
	}
	// A mapping that was killed may have writes in flight, so even an operator must wait the whole day.
	if !f.stored.Due(time.Now()) {
		return "", nil
	}
	if needed, err := f.stored.Needed(s); needed || err != nil {
		return "", err
	}
	return "tore its mapping down over a day ago", nil
}

// dropConnections drops only connections that are blocklisted for years. Any other may be alive or hold a lock,
// and without its row it would be taken for a foreign client.
func (p *Plan) dropConnections(s *ceph.Session) error {
	connections, connectionsErr := state.Controllers.List(s, "", "", 0)
	leases, leasesErr := state.Leases.List(s, "", "", 0)
	if err := errors.Join(connectionsErr, leasesErr); err != nil {
		return err
	}
	lists := blocklists{}
	for _, row := range connections {
		address := row.Value.Address
		// Whoever takes over a lease needs its last owner's row, to recognise what that one left half made.
		ownsLease := slices.ContainsFunc(leases, func(l state.Row[fencing.Lease]) bool {
			return l.Value.Owner == address
		})
		if row.Err != nil || ownsLease {
			continue
		}
		cluster, _, _ := strings.Cut(row.Key, "/")
		status, problem := lists.statusOf(s, cluster, address)
		p.noteUnread(problem)
		if status == Listed {
			description := fmt.Sprintf("forget the controller's connection %s, which stays blocklisted", address)
			p.add(Step{Action: "drop-connection", Client: address, Description: description},
				func(s *ceph.Session) error { return state.Controllers.Drop(s, row) })
		}
	}
	return nil
}
