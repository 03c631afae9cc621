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

// otherPoolTimeout is short, so that a pool which is down and is not even the driver's cannot hold up a command.
const otherPoolTimeout = 5 * time.Second

// otherState looks for signs that the driver has left its state behind in another pool. Such a pool may as well be
// another installation's, so it is a failure only if a node has come from there.
func otherState(ctx context.Context, a *Admin, hasVolumes bool, nodes Nodes) (findings []Finding, _ error) {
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
		other, err := readOtherPool(ctx, a, name)
		if volume.KeyRefused(err) || errors.Is(err, volume.ErrUnavailable) {
			continue
		}
		if err != nil {
			return nil, err
		}
		findings = append(findings, other.judge(a.Ceph.StatePool, hasVolumes, nodes)...)
	}
	return findings, nil
}

// otherPool is a state pool that is not the driver's.
type otherPool struct {
	name       string
	hasVolumes bool
	nodes      []state.Row[state.Node]
}

func (p otherPool) judge(statePool string, statePoolHasVolumes bool, nodes Nodes) []Finding {
	if !p.hasVolumes {
		return nil
	}
	fix := fmt.Sprintf(`set the Helm value ceph.statePool back to %s, or run "palisade move-state --from %[1]s"`,
		p.name)
	if i := slices.IndexFunc(nodes, p.wasLeftBy); i >= 0 {
		message := fmt.Sprintf("the state pool has changed from %s, which still lists volumes, to %s: "+
			"node %q has come from there", p.name, statePool, nodes[i].ID)
		return []Finding{finding(Failure, message, fix)}
	}
	if statePoolHasVolumes {
		return nil
	}
	message := fmt.Sprintf("the state pool, %s, lists no volumes, and another state pool, %s, does", statePool, p.name)
	return []Finding{finding(Warning, message, "if they are this driver's, "+fix)}
}

func readOtherPool(ctx context.Context, a *Admin, name string) (otherPool, error) {
	ctx, cancel := context.WithTimeout(ctx, otherPoolTimeout)
	defer cancel()
	return fromCluster(ctx, a, "", func(link *ceph.Link) (otherPool, error) {
		pool, err := link.PoolNamed("pool", name, link.Cluster().Namespace)
		if err != nil {
			return otherPool{}, err
		}
		volumes, err := state.Volumes.ListIn(pool, 1)
		if len(volumes) == 0 || err != nil {
			return otherPool{}, err
		}
		nodes, err := state.Nodes.ListIn(pool, 0)
		return otherPool{name: name, hasVolumes: true, nodes: nodes}, err
	})
}

// wasLeftBy reports whether the node's machine used to send its heartbeats to that pool, and has gone on without it.
// A second installation on the same machine would keep sending them to both.
func (p otherPool) wasLeftBy(node Node) bool {
	return slices.ContainsFunc(p.nodes, func(row state.Row[state.Node]) bool {
		same := row.Key == node.ID && row.Value.Boot.Machine == node.row.Value.Boot.Machine
		return same && node.Heartbeat.Sub(row.Value.Time) > silentAfter
	})
}

func checkOtherState(ctx context.Context, d *Doctor) error {
	entries, err := d.allVolumes(ctx)
	if err != nil {
		return err
	}
	findings, err := otherState(ctx, d.Admin, len(entries) > 0, d.seenNodes)
	d.add(findings...)
	return err
}
