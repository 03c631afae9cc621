package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// otherPoolTimeout keeps a pool that is down, and may be nothing to the driver, from holding up a command.
const otherPoolTimeout = 5 * time.Second

// otherState looks for signs that the driver has left its state behind in another pool. Such a pool may as well be
// another installation's, so it is a failure only if a node has come from there.
func (a *Admin) otherState(ctx context.Context, hasVolumes bool, nodes Nodes) (findings []Finding, _ error) {
	names, err := ask(ctx, a, func(s *ceph.Session) (names []string, _ error) {
		pools, err := state.OtherPools(s, "")
		for _, pool := range pools {
			names = append(names, pool.Name)
		}
		return names, err
	})
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		other, err := a.peek(ctx, name)
		if volume.KeyRefused(err) || errors.Is(err, volume.ErrUnavailable) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if !other.hasVolumes {
			continue
		}
		fix := fmt.Sprintf(
			`set the Helm value ceph.statePool back to %s, or run "palisade move-state --from %[1]s"`, name)
		if i := slices.IndexFunc(nodes, other.wasLeftBy); i >= 0 {
			findings = append(findings, Finding{Level: Failure, Fix: fix, Message: fmt.Sprintf(
				"the state pool has changed from %s, which still lists volumes, to %s: node %q has come from there",
				name, a.Ceph.StatePool, nodes[i].ID)})
		} else if !hasVolumes {
			fix = "if they are this driver's, " + fix
			findings = append(findings, Finding{Level: Warning, Fix: fix, Message: fmt.Sprintf(
				"the state pool, %s, lists no volumes, and another state pool, %s, does", a.Ceph.StatePool, name)})
		}
	}
	return findings, nil
}

// peeked is a glance at another state pool.
type peeked struct {
	hasVolumes bool
	nodes      []state.Row[state.Node]
}

func (a *Admin) peek(ctx context.Context, name string) (peeked, error) {
	ctx, cancel := context.WithTimeout(ctx, otherPoolTimeout)
	defer cancel()
	return fromCluster(ctx, a, "", func(link *ceph.Link) (peeked, error) {
		pool, err := link.PoolNamed("pool", name, link.Cluster().Namespace)
		if err != nil {
			return peeked{}, err
		}
		volumes, err := state.Volumes.ListIn(pool, 1)
		if len(volumes) == 0 || err != nil {
			return peeked{}, err
		}
		nodes, err := state.Nodes.ListIn(pool, 0)
		return peeked{hasVolumes: true, nodes: nodes}, err
	})
}

// wasLeftBy reports whether the node's machine used to send its heartbeats to that pool, and has gone on without it.
// A second installation on the same machine keeps beating in both.
func (p peeked) wasLeftBy(node Node) bool {
	return slices.ContainsFunc(p.nodes, func(row state.Row[state.Node]) bool {
		same := row.Key == node.ID && row.Value.Boot.Machine == node.row.Value.Boot.Machine
		return same && node.Heartbeat.Sub(row.Value.Time) > silentAfter
	})
}

func checkOtherState(ctx context.Context, d *Doctor) error {
	if !d.hasState {
		return nil
	}
	entries, err := d.allVolumes(ctx)
	if err != nil {
		return err
	}
	findings, err := d.otherState(ctx, len(entries) > 0, d.seenNodes)
	for _, f := range findings {
		d.Report(f.Level, f.Message, f.Fix)
	}
	return err
}
