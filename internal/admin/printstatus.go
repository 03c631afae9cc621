package admin

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func (s *Status) String() string {
	var out page
	var volumes, deleted, nodes [][]string
	for _, v := range s.Volumes {
		var holders, since []string
		for _, holder := range v.Holders {
			name := s.shortName(holder.Node)
			if holder.State != record.Granted {
				name += fmt.Sprintf(" (%s)", holder.State)
			}
			holders = append(holders, name)
			since = append(since, ago(time.Since(holder.Since)))
		}
		volumes = append(volumes, []string{
			v.String(), v.Claim, quantity(v.Size).String(), v.roughlyUsed(),
			strings.Join(holders, ", "), strings.Join(since, ", "), v.healthSummary(),
		})
	}
	for _, v := range s.Deleted {
		deleted = append(deleted, []string{
			v.String(), v.Claim, quantity(v.Size).String(), v.roughlyUsed(), ago(time.Since(v.Deleted)), v.kept(),
		})
	}
	for _, node := range s.Nodes {
		topology := maps.Clone(node.Topology)
		delete(topology, volume.CephDomain)
		nodes = append(nodes, []string{
			s.shortName(node.ID), node.Host, strings.Trim(topology.String(), "{}"), string(node.Mounter),
			strconv.Itoa(node.Volumes), describeHeartbeat(s.Nodes.heartbeatOf(node.ID)),
		})
	}
	if len(volumes) == 0 && s.narrowed {
		out.line("No volume fits.")
	} else if len(volumes) == 0 {
		out.line("There are no volumes.")
	}
	out.table([]string{"VOLUME", "CLAIM", "SIZE", "USED", "HOLDER", "SINCE", "HEALTH"}, volumes)
	out.table([]string{"DELETED VOLUME", "CLAIM", "SIZE", "USED", "DELETED", "KEPT"}, deleted)
	out.pools(s.Pools)
	out.table([]string{"NODE", "HOST", "TOPOLOGY", "MOUNTER", "VOLUMES", "HEARTBEAT"}, nodes)
	var kept []string
	for _, v := range s.Volumes {
		// A clone that reads from its source is the usual case, and "palisade who" lists those.
		keepers := filter(v.KeptFor, func(k rbdbackend.Keeper) bool { return k.Kind != rbdbackend.Clone })
		if len(keepers) > 0 {
			kept = append(kept, fmt.Sprintf("%s keeps deleted snapshots for %s", v, listKeepers(keepers)))
		}
	}
	out.list("Kept:", kept)
	out.list("Problems:", s.Problems)
	return out.String()
}

// shortName leaves out the instance, a long UID, where all nodes have the same.
func (s *Status) shortName(id string) string {
	instance := strings.TrimPrefix(id, nodeName(id))
	if slices.ContainsFunc(s.Nodes, func(n Node) bool { return n.ID != nodeName(n.ID)+instance }) {
		return id
	}
	return nodeName(id)
}

func (v Volume) healthSummary() string {
	if v.Phase == record.Creating {
		return "creating"
	}
	var reasons []string
	for _, condition := range v.Health {
		reasons = append(reasons, string(condition.Reason))
	}
	return cmp.Or(strings.Join(slices.Compact(reasons), ", "), "ok")
}

func (v Volume) kept() string {
	switch {
	case v.Phase != record.Purging && time.Now().Before(v.KeptUntil):
		return "until " + stamp(v.KeptUntil)
	case v.Snapshots > 0:
		return "for its " + count(v.Snapshots, "snapshot")
	case len(v.KeptFor) > 0:
		return "for " + listKeepers(v.KeptFor)
	}
	return "no longer"
}

func listKeepers(keepers []rbdbackend.Keeper) string {
	if len(keepers) == 1 {
		return keepers[0].String()
	}
	return fmt.Sprintf("%s, and %d more", keepers[0], len(keepers)-1)
}

func describeHeartbeat(heartbeat record.Heartbeat) string {
	switch {
	case !heartbeat.Known:
		return "none"
	case heartbeat.Silence > 0:
		return "silent, last " + ago(heartbeat.Age)
	}
	return ago(heartbeat.Age)
}
