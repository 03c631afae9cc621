// Package bundled is the agent that runs the chart's Ceph on one storage node. It starts Ceph's own daemons, and leaves
// placement and recovery to them. The agent beside the leading monitor also brings the cluster in line with the values.
//
// Every pass starts from what is on the disk, in Kubernetes and in Ceph, so an agent may be killed at any point.
package bundled

import (
	"net/netip"
	"slices"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
	"github.com/palisade-csi/palisade/internal/kube/bundledstate"
)

const (
	// fullCopies is the number of copies, and of monitors, with which Ceph survives the loss of a node.
	fullCopies  = 3
	filesystem  = cephdeploy.Filesystem("shared")
	localPrefix = bundledstate.LocalPrefix
)

// Spec is what the chart's values ask for. The chart has checked it.
type Spec struct {
	ClusterID string `json:"clusterID"`
	Directory string `json:"directory"`
	// Pools are the RBD pools that have their copies on different nodes.
	Pools []string `json:"pools"`
	Local bool     `json:"local"`
	// KeyType is that of the driver's keys, when they are first made: aes or aes256k.
	KeyType string     `json:"keyType"`
	Nodes   []NodeSpec `json:"nodes"`
}

// NodeSpec is one storage node.
type NodeSpec struct {
	Name string `json:"name"`
	Pod  string `json:"pod"`
	// Address is the node's own where it is not set.
	Address netip.Addr `json:"address"`
	// Devices are disks. Without any, the node has a sparse file of FileGiB.
	Devices []string `json:"devices"`
	FileGiB int64    `json:"fileGiB"`
	// Retire asks for the node's data and monitor to move to the others.
	Retire bool `json:"retire"`
}

func (s Spec) node(name string) (NodeSpec, bool) {
	i := slices.IndexFunc(s.Nodes, func(node NodeSpec) bool { return node.Name == name })
	if i < 0 {
		return NodeSpec{}, false
	}
	return s.Nodes[i], true
}

// staying names the nodes that are not retiring, in the values' order.
func (s Spec) staying() (names []string) {
	for _, node := range s.Nodes {
		if !node.Retire {
			names = append(names, node.Name)
		}
	}
	return names
}

func (s Spec) copies() int { return min(len(s.staying()), fullCopies) }

func (s Spec) redundant() bool { return s.copies() == fullCopies }

func (s Spec) driverKeyType() cephdeploy.KeyType {
	if s.KeyType == "aes256k" {
		return cephdeploy.AES256K
	}
	return cephdeploy.AES
}
