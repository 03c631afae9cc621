package state

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// The tables in the state pool, each with its key.
var (
	// Nodes is by node id.
	Nodes = Table[Node]{"palisade.nodes"}
	// Ledger is by ClientKey. It outlives the volumes.
	Ledger = Table[Fence]{"palisade.fences"}
	// Controllers is by ClientKey: the connections that controllers have opened images with. A row is
	// written anew each second while its connection is in use.
	Controllers = Table[Connection]{"palisade.controllers"}
	// Volumes is by volume id, and Snapshots by snapshot id. They serve listings; the records decide.
	Volumes   = Table[Listed]{"palisade.volumes"}
	Snapshots = Table[Listed]{"palisade.snapshots"}
	// SnapshotNames is by CSI name.
	SnapshotNames = Table[volume.ID]{"palisade.snapshot-names"}
	// Groups is by the digest of the CSI name.
	Groups = Table[Group]{"palisade.groups"}
	// Holdings is by HoldingKey. It serves the node's volume limit.
	Holdings = Table[Listed]{"palisade.holdings"}
	// Work is by volume id: the volumes that have something left to do in the background.
	Work = Table[Job]{"palisade.work"}
	// Leases is by place and image: the controller that is creating, moving, purging or flattening that image.
	Leases = Table[fencing.Lease]{"palisade.claims"}
	// Bindings is by the handle of a static PV, which does not say where its image is.
	Bindings = Table[Binding]{"palisade.static-handles"}
	// Refusals is by volume id: the volumes of another state pool that a controller was asked for.
	Refusals = Table[Refusal]{"palisade.refusals"}
)

// AdoptionsObject holds the table of the PVs that are being moved from or to ceph-csi.
const AdoptionsObject = "palisade.adoptions"

var tableObjects = []string{
	Nodes.object, Ledger.object, Volumes.object, SnapshotNames.object, Snapshots.object, Work.object,
	Leases.object, Controllers.object, Holdings.object, Bindings.object, Groups.object, Refusals.object,
}

// RefusalLifetime is longer than Kubernetes waits between two tries.
const RefusalLifetime = time.Hour

// Refusal is the latest time that a volume was refused.
type Refusal struct {
	Time time.Time `json:"time"`
}

// Binding ties a static handle to an image. Its token changes at each publish.
type Binding struct {
	Volume volume.ID `json:"volume"`
	Token  string    `json:"token"`
}

// Listed is the value of a table that only has keys.
type Listed struct{}

// Node is a node plugin's registration and heartbeat.
type Node struct {
	Boot       record.Boot    `json:"boot"`
	Topology   volume.Segment `json:"topology"`
	MaxVolumes int            `json:"maxVolumes,omitempty"`
	Mounter    volume.Mounter `json:"mounter"`
	// Beat rises with each heartbeat. Time is by the node's clock, and only ever shown.
	Beat uint64    `json:"beat"`
	Time time.Time `json:"time"`
	// Health holds, by handle, what only the node can see of the volumes that are unwell there.
	Health map[string]volume.Health `json:"health,omitempty"`
	// Dead holds, by handle, the targets whose mapping or filesystem has died.
	Dead map[string]volume.DeadTargets `json:"dead,omitempty"`
}

// Fence is one fenced client.
type Fence struct {
	record.Target
	Cluster  string    `json:"cluster"`
	Volume   string    `json:"volume,omitempty"`
	VolumeID string    `json:"volumeID,omitempty"`
	Time     time.Time `json:"time"`
	// Proof is set once the client is known to be gone. ProofSeen is when a controller first saw that, by its clock.
	Proof     Proof     `json:"proof,omitempty"`
	ProofSeen time.Time `json:"proofSeen,omitzero"`
}

// Connection is a controller's maintenance connection.
type Connection struct {
	Address entity.Address `json:"address"`
	Since   time.Time      `json:"since"`
}

// Group is one attempt at a group snapshot. Its members are in the records of its volumes.
type Group struct {
	Name  string `json:"name"`
	Token string `json:"token"`
	// Volumes are ids, sorted.
	Volumes []string             `json:"volumes"`
	State   volume.SnapshotState `json:"state"`
	Created time.Time            `json:"created,omitzero"`
}

// Job asks for a volume to be reconciled. Its token changes each time that more is asked.
type Job struct {
	Token string `json:"token"`
}

// ClientKey names a client among all clusters.
func ClientKey(cluster string, address entity.Address) string { return cluster + "/" + string(address) }

// HoldingKey names a node's hold through a handle. With no handle it is the prefix of all that node's keys.
func HoldingKey(node, handle string) string { return node + "/" + handle }
