package backend

import (
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Kinds has the backend of each kind of volume.
type Kinds struct{ RBD, CephFS Backend }

// For returns the backend of the volumes with that backing.
func (k Kinds) For(backing volume.Backing) Backend {
	if backing == volume.RBD {
		return k.RBD
	}
	return k.CephFS
}

// Of returns a volume's backend.
func (k Kinds) Of(v *state.Volume) Backend { return k.For(v.ID.Backing) }

// Reconcile is that of the volume's backend.
func (k Kinds) Reconcile(s *ceph.Session, id volume.ID, polling bool) (time.Duration, error) {
	return k.For(id.Backing).Reconcile(s, id, polling)
}
