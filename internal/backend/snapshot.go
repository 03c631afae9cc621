package backend

import (
	"cmp"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshot is one of a volume's snapshots, for the length of a session.
type Snapshot struct {
	volume.Snapshot
	Volume *state.Volume
	// Alias is the handle that it was found by, where that is not its id.
	Alias string
}

// ID returns Palisade's own id of the snapshot.
func (s Snapshot) ID() volume.SnapshotID {
	return volume.SnapshotID{Volume: s.Volume.ID, Token: s.Token}
}

// Handle returns the id that Kubernetes knows the snapshot by.
func (s Snapshot) Handle() string { return cmp.Or(s.Alias, s.ID().String()) }

// SourceHandle returns the id that Kubernetes knows the snapshot's volume by.
func (s Snapshot) SourceHandle() string { return cmp.Or(s.Source, s.Volume.ID.String()) }
