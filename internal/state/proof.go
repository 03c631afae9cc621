package state

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Proof says how a fenced client is known to be gone.
type Proof string

// A controller sees a reboot in the Nodes table. A teardown is reported by the client's own node.
const (
	Rebooted Proof = "rebooted"
	TornDown Proof = "torn-down"
)

// PruneDelay is how long a fence outlasts the proof that its client is gone, as writes of that client may be in flight.
const PruneDelay = 24 * time.Hour

// PruneAt returns when the fence may be lifted. It is zero until a controller has seen a proof that this release knows.
func (f Fence) PruneAt() time.Time {
	knownProof := f.Proof == Rebooted || f.Proof == TornDown
	if f.ProofSeen.IsZero() || !knownProof {
		return time.Time{}
	}
	return f.ProofSeen.Add(PruneDelay)
}

// Due reports whether the fence may be lifted now.
func (f Fence) Due(now time.Time) bool { return !f.PruneAt().IsZero() && !now.Before(f.PruneAt()) }

// Boots holds the latest boot of each node, by node id.
type Boots map[string]record.Boot

// Rebooted reports whether the machine of a fenced client has booted since.
func (b Boots) Rebooted(f Fence) bool {
	boot, known := b[f.Node]
	bootedSince := known && f.Boot.ID != "" && boot.Follows(f.Boot)
	return f.Proof == Rebooted || bootedSince
}

// ReadLedger returns every entry, and each node's latest boot to compare them with.
func ReadLedger(s *ceph.Session) ([]Row[Fence], Boots, error) {
	rows, err := Ledger.List(s, "", "", 0)
	if err != nil {
		return nil, nil, err
	}
	// Read after the ledger, so that a node's boot is never older than its entries.
	nodes, err := Nodes.List(s, "", "", 0)
	if err != nil {
		return nil, nil, err
	}
	boots := Boots{}
	for _, node := range nodes {
		if node.Err == nil {
			boots[node.Key] = node.Value.Boot
		}
	}
	return rows, boots, nil
}

// NoteTornDown records a node's report that the mapping of an entry is gone, or returns volume.ErrConflict.
// It writes no time, as a node's clock may be wrong.
func NoteTornDown(s *ceph.Session, row Row[Fence]) error {
	entry := row.Value
	entry.Proof, entry.ProofSeen = TornDown, time.Time{}
	_, err := Ledger.Replace(s, row, entry)
	return err
}

// stampProof starts the PruneDelay of an entry whose proof no controller has seen yet.
func stampProof(s *ceph.Session, row Row[Fence], boots Boots) error {
	entry := row.Value
	if entry.Proof == "" && boots.Rebooted(entry) {
		entry.Proof, entry.ProofSeen = Rebooted, time.Time{}
	}
	if entry.Proof == "" || !entry.ProofSeen.IsZero() {
		return nil
	}
	entry.ProofSeen = time.Now().UTC()
	_, err := Ledger.Replace(s, row, entry)
	return volume.IgnoreConflict(err)
}
