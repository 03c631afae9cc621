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
	// listenFor is long enough for a live node to beat.
	listenFor = heartbeat.Interval + time.Second
)

// Node is a node plugin as its heartbeat shows it.
type Node struct {
	ID       string         `json:"id"`
	Host     string         `json:"host"`
	Topology volume.Segment `json:"topology"`
	Mounter  volume.Mounter `json:"mounter"`
	Alive    bool           `json:"alive"`
	// Heartbeat is the time of the last beat, by the node's clock.
	Heartbeat time.Time `json:"heartbeat"`
	Volumes   int       `json:"volumes"`
	// Problem says why the node's record cannot be read.
	Problem string `json:"problem,omitempty"`

	row state.Row[state.Node]
	age time.Duration
	// skew is how far behind ours the clock of a live node is, where that is much.
	skew time.Duration
}

// Nodes are in order of their ids.
type Nodes []Node

// readNodes does not call a node silent on the word of its clock: it waits for another beat first.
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
	doubtful := func(n Node) bool { return !n.Alive && n.Problem == "" }
	for deadline := time.Now().Add(listenFor); slices.ContainsFunc(found, doubtful) && time.Now().Before(deadline); {
		if err := s.Sleep(listenFor/10, "a heartbeat"); err != nil {
			return nil, err
		}
		rows, err := state.Nodes.List(s, "", "", 0)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			if node := found.named(row.Key); node != nil && doubtful(*node) && row.Value.Beat != node.row.Value.Beat {
				if *node = nodeOf(row); !node.Alive {
					node.Alive, node.age, node.skew = true, 0, time.Since(node.Heartbeat)
				}
			}
		}
	}
	return found, nil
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

func (n Nodes) beat(id string) record.Heartbeat {
	switch node := n.named(id); {
	case node == nil || node.Problem != "":
		return record.Heartbeat{Silence: silentAfter}
	case node.Alive:
		return record.Heartbeat{Known: true, Age: node.age}
	default:
		return record.Heartbeat{Known: true, Age: node.age, Silence: max(node.age, silentAfter)}
	}
}

func (n Nodes) reported(id, handle string) volume.Health {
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

// pickNode returns the one id among those known that is the name, or the name with an instance.
func pickNode(known []string, name string) (string, error) {
	if slices.Contains(known, name) {
		return name, nil
	}
	slices.Sort(known)
	switch matches := slices.DeleteFunc(slices.Compact(known), func(id string) bool { return nodeName(id) != name }); len(matches) {
	case 0:
		return "", volume.ErrNotFound.Errorf(`no node is called %.256q: "palisade status" lists them`, name)
	case 1:
		return matches[0], nil
	default:
		return "", volume.ErrInvalid.Errorf("%q fits %d nodes, so name one in full: %s", name, len(matches), strings.Join(matches, ", "))
	}
}

// NodeNames returns the ids of the nodes, for shell completion.
func (a *Admin) NodeNames(ctx context.Context) ([]string, error) {
	rows, err := list(ctx, a, state.Nodes)
	return keys(rows), err
}
