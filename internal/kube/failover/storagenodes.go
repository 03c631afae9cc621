package failover

import (
	"context"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/kube"
)

// markDownAfter is about when the bundled Ceph's monitors have elected anew without a dead one.
const markDownAfter = 6 * time.Second

// silentStorage lists the nodes whose daemons the bundled Ceph should give up. That comes before their failover, which
// needs a Ceph that takes writes. It rests on no heartbeat, for the same reason.
func (x *index) silentStorage() (nodes []Node) {
	if _, most := mostLookDead(x.Nodes); most || !x.Enabled || !x.BundledCeph {
		return nil
	}
	for _, node := range x.Nodes {
		silent := min(node.Machine.Silent, node.LeaseSilent) >= min(x.After, markDownAfter)
		if silent && node.unreachable() && !node.MarkDownDone && !optedOut(node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// observeMarkDown forgets a mark when the machine answers again. So each silence has one, and a node that lives on
// behind a firewall is not marked down over and over.
func (c *Controller) observeMarkDown(node *Node) {
	if node.Machine.Silent == 0 {
		c.markedDown.Delete(node.Name)
	}
	hadOSDs, done := c.markedDown.Load(node.Name)
	node.MarkDownDone, node.StalledCeph = done, hadOSDs == true
}

func (c *Controller) markDown(ctx context.Context, node Node) error {
	hadOSDs, err := c.MarkDown(ctx, node.Name)
	if err != nil {
		return fmt.Errorf("mark the node's Ceph daemons down: %w", err)
	}
	c.markedDown.Store(node.Name, hadOSDs)
	if hadOSDs {
		c.Log.Warn("marked a silent node's Ceph daemons down", "node", node.Name)
		c.Cluster.Record(kube.Event{
			About: kube.Refer(node.Node), Warning: true, Reason: "CephDaemonsMarkedDown",
			Message: fmt.Sprintf("the machine and the kubelet of node %q are silent: "+
				"told the lab Ceph to go on without its daemons", node.Name),
		})
	}
	return nil
}
