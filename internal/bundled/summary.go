package bundled

import (
	"fmt"
	"maps"
	"slices"

	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
)

// summary is what the chart checks a change of the values against, and what "palisade ceph status" prints.
func (p plan) summary() bundledstate.Summary {
	summary := bundledstate.Summary{Members: p.members(), Notes: slices.Clone(p.notes)}
	for _, node := range summary.Members {
		if why := p.whyNeeded(node); why != "" {
			if summary.Needed == nil {
				summary.Needed = map[string]string{}
			}
			summary.Needed[node] = why
		}
	}
	for _, node := range p.spec.Nodes {
		switch {
		case node.Retire && slices.Contains(summary.Members, node.Name):
			summary.Notes = append(summary.Notes, fmt.Sprintf("node %s is retiring", node.Name))
		case node.Retire:
			summary.Notes = append(summary.Notes,
				fmt.Sprintf("node %s has retired and holds nothing: take it out of lab.nodes", node.Name))
		}
	}
	return summary
}

// members names the nodes that have a monitor or an OSD.
func (c cluster) members() []string {
	nodes := slices.Collect(maps.Keys(c.monitors))
	for _, osd := range c.osds {
		if osd.host != "" {
			nodes = append(nodes, osd.host)
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// whyNeeded says what would be lost or stop if the node went now, or returns "".
func (c cluster) whyNeeded(node string) string {
	if pool, hasLocal := c.localPool(node); hasLocal {
		return "it has the only copy of pool " + pool.name
	}
	if c.inQuorum(node) && 2*(len(c.quorum)-1) <= len(c.monitors) {
		return "the monitors have no quorum without it"
	}
	own := filter(c.osds, func(osd osdState) bool { return osd.host == node })
	if len(own) == 0 {
		return ""
	}
	isOwn := func(id int) bool { return slices.ContainsFunc(own, func(osd osdState) bool { return osd.id == id }) }
	for _, pool := range c.sharedPools() {
		othersServe := func(g placementGroup) bool {
			others := len(g.acting) - len(filter(g.acting, isOwn))
			// An OSD that is still catching up is listed too, so only a complete group is known to have that many.
			return g.active() && others >= (pool.size+1)/2 && (others == len(g.acting) || g.complete())
		}
		if !c.allGroups(pool, othersServe) {
			return "the other nodes are not known to have enough copies of pool " + pool.name
		}
	}
	return ""
}
