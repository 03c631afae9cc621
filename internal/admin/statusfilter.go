package admin

import (
	"fmt"
	"slices"
	"strings"
)

// StatusFilter narrows a Status. Its zero value leaves everything in.
type StatusFilter struct {
	// Namespace keeps the volumes whose PVC is there.
	Namespace string
	// Node keeps that node, and the volumes that it holds.
	Node string
	// Unhealthy keeps the volumes that have a condition, and the nodes that are silent.
	Unhealthy bool
}

// Narrow drops what the filter does not ask for. Problems stay, as a volume that cannot be read might fit.
func (s *Status) Narrow(wanted StatusFilter) error {
	if wanted.Node != "" {
		id, err := pickNode(s.nodeIDs(), wanted.Node)
		if err != nil {
			return err
		}
		wanted.Node = id
	}
	s.narrowed = wanted != StatusFilter{}
	s.Volumes, s.Deleted = filter(s.Volumes, wanted.fitsVolume), filter(s.Deleted, wanted.fitsVolume)
	s.Nodes = filter(s.Nodes, wanted.fitsNode)
	return nil
}

// nodeIDs includes holders, as one may have no heartbeat.
func (s *Status) nodeIDs() (ids []string) {
	for _, node := range s.Nodes {
		ids = append(ids, node.ID)
	}
	for _, v := range s.Volumes {
		for _, holder := range v.Holders {
			ids = append(ids, holder.Node)
		}
	}
	return ids
}

func (f StatusFilter) fitsVolume(v Volume) bool {
	inNamespace := f.Namespace == "" || strings.HasPrefix(v.Claim, f.Namespace+"/")
	onNode := f.Node == "" || slices.ContainsFunc(v.Holders, func(h Holder) bool { return h.Node == f.Node })
	return inNamespace && onNode && (!f.Unhealthy || len(v.Health) > 0)
}

func (f StatusFilter) fitsNode(node Node) bool {
	return (f.Node == "" || node.ID == f.Node) && (!f.Unhealthy || !node.Alive)
}

// Gist is a text that changes when the status does, but not as time passes.
func (s *Status) Gist() string {
	var gist strings.Builder
	for _, v := range slices.Concat(s.Volumes, s.Deleted) {
		fmt.Fprintln(&gist, v.ID, v.Claim, v.Size, v.Phase, v.Snapshots, v.healthSummary(), v.KeptFor)
		for _, holder := range v.Holders {
			fmt.Fprintln(&gist, holder.Node, holder.State, holder.Client)
		}
	}
	for _, node := range s.Nodes {
		fmt.Fprintln(&gist, node.ID, node.Host, node.Mounter, node.Alive, node.Volumes)
	}
	fmt.Fprintln(&gist, len(s.Problems))
	return gist.String()
}
