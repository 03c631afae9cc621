package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/heartbeat"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A node counts as silent after five missed heartbeats.
	silentAfter = 5 * heartbeat.Interval
	// listenFor is long enough for a live node to send a heartbeat.
	listenFor = heartbeat.Interval + time.Second
)

// Node is a node plugin as its heartbeat shows it.
type Node struct {
	ID       string         `json:"id"`
	Host     string         `json:"host"`
	Topology volume.Segment `json:"topology"`
	Mounter  volume.Mounter `json:"mounter"`
	Alive    bool           `json:"alive"`
	// Heartbeat is the time of the last heartbeat, by the node's clock.
	Heartbeat time.Time `json:"heartbeat"`
	Volumes   int       `json:"volumes"`
	// Problem says why the node's record cannot be read.
	Problem string `json:"problem,omitempty"`

	row state.Row[state.Node]
	age time.Duration
	// skew is how far a live node's clock is behind ours. It is 0 unless that made the node look silent.
	skew time.Duration
}

// Nodes are in order of their ids.
type Nodes []Node

// readNodes reads the heartbeats. An old one may only mean a wrong clock, so it waits to see if that one changes.
func readNodes(s *ceph.Session, wanted func(id string) bool) (Nodes, error) {
	first, err := state.Nodes.List(s, "", "", 0)
	if err != nil {
		return nil, err
	}
	found := Nodes{}
	for _, row := range first {
		if wanted(row.Key) {
			found = append(found, nodeOf(row))
		}
	}
	deadline := time.Now().Add(listenFor)
	for slices.ContainsFunc(found, Node.looksSilent) && time.Now().Before(deadline) {
		if err := s.Sleep(listenFor/10, "a heartbeat"); err != nil {
			return nil, err
		}
		rows, err := state.Nodes.List(s, "", "", 0)
		if err != nil {
			return nil, err
		}
		found.noteHeartbeats(rows)
	}
	return found, nil
}

func (n Node) looksSilent() bool { return !n.Alive && n.Problem == "" }

// noteHeartbeats counts a node that looked silent as alive if its row has changed, whatever time the row gives.
func (n Nodes) noteHeartbeats(rows []state.Row[state.Node]) {
	for _, row := range rows {
		node := n.named(row.Key)
		if node == nil || !node.looksSilent() || row.Value.Beat == node.row.Value.Beat {
			continue
		}
		*node = nodeOf(row)
		if !node.Alive {
			node.Alive, node.age, node.skew = true, 0, time.Since(node.Heartbeat)
		}
	}
}

func nodeOf(row state.Row[state.Node]) Node {
	if row.Err != nil {
		return Node{ID: row.Key, Problem: row.Err.Error(), row: row}
	}
	age := time.Since(row.Value.Time)
	return Node{
		ID: row.Key, Host: row.Value.Boot.Host, Topology: row.Value.Topology, Mounter: row.Value.Mounter,
		Alive: age.Abs() < silentAfter, Heartbeat: row.Value.Time, row: row, age: max(age, 0),
	}
}

func (a *Admin) nodes(ctx context.Context, wanted func(id string) bool) (Nodes, error) {
	return ask(ctx, a, func(s *ceph.Session) (Nodes, error) { return readNodes(s, wanted) })
}

func anyNode(string) bool { return true }

func (n Nodes) named(id string) *Node {
	if i := slices.IndexFunc(n, func(node Node) bool { return node.ID == id }); i >= 0 {
		return &n[i]
	}
	return nil
}

func (n Nodes) heartbeatOf(id string) record.Heartbeat {
	switch node := n.named(id); {
	case node == nil || node.Problem != "":
		return record.Heartbeat{Silence: silentAfter}
	case node.Alive:
		return record.Heartbeat{Known: true, Age: node.age}
	default:
		return record.Heartbeat{Known: true, Age: node.age, Silence: max(node.age, silentAfter)}
	}
}

func (n Nodes) reportedHealth(id, handle string) volume.Health {
	if node := n.named(id); node != nil {
		return node.row.Value.Health[handle]
	}
	return nil
}

// nodeName returns a node's name in Kubernetes: its id without the instance.
func nodeName(id string) string {
	name, _, _ := strings.Cut(id, "@")
	return name
}

// plainName returns the name of a node of that instance, and the id of any other.
func plainName(id, instance string) string {
	return strings.TrimSuffix(id, volume.NodeID("", instance))
}

// onlyInstance returns the instance that all these nodes have, or "".
func onlyInstance(ids []string) string {
	if len(ids) == 0 {
		return ""
	}
	_, instance, _ := strings.Cut(ids[0], "@")
	if slices.ContainsFunc(ids, func(id string) bool { return id != volume.NodeID(nodeName(id), instance) }) {
		return ""
	}
	return instance
}

// pickNode returns the one id among those known that is the name, or the name with an instance.
func pickNode(known []string, name string) (string, error) {
	if slices.Contains(known, name) {
		return name, nil
	}
	slices.Sort(known)
	matches := filter(slices.Compact(known), func(id string) bool { return nodeName(id) == name })
	switch len(matches) {
	case 0:
		return "", volume.ErrNotFound.Errorf(`no node is called %.256q: "palisade status" lists them`, name)
	case 1:
		return matches[0], nil
	default:
		return "", volume.ErrInvalid.Errorf("%q fits %d nodes, so name one in full: %s",
			name, len(matches), strings.Join(matches, ", "))
	}
}

// NodeNames returns the ids of the nodes, for shell completion.
func (a *Admin) NodeNames(ctx context.Context) ([]string, error) {
	rows, err := list(ctx, a, state.Nodes)
	return keys(rows), err
}
