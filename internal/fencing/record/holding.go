package record

import (
	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// Holding is what Ceph shows of one node's hold on a volume.
type Holding struct {
	// Epoch is zero if the node is no holder.
	Epoch uint64
	// Taken is set from the start of a release, and Fenced once it is confirmed.
	Taken, Fenced bool
	Watch         Watch
}

// Watch says whether a holder's client still watches the image.
type Watch int

// A holder with no client, or a read-only one, keeps no watch and so tells nothing.
const (
	WatchUnknown Watch = iota
	WatchAlive
	WatchLapsed
)

// Holding returns the node's hold through that handle, without its watch.
func (r *Record) Holding(node, handle string) Holding {
	holder := r.Holder(node, handle)
	if holder == nil {
		return Holding{}
	}
	return Holding{
		Epoch: holder.Epoch, Taken: holder.State == Released || holder.Release, Fenced: holder.State == Released,
	}
}

// WatchOf looks for the node's client among users that were read after the record.
func (r *Record) WatchOf(node, handle string, users []entity.User) Watch {
	switch holder := r.Holder(node, handle); {
	case holder == nil || holder.State != Granted || holder.Client == nil || !holder.Writes():
		return WatchUnknown
	case holder.Watching(users):
		return WatchAlive
	}
	return WatchLapsed
}
