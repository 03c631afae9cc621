package record

import (
	"fmt"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// Epochs returns the epochs of a node's holds through a handle. An empty node or handle means any.
func (r *Record) Epochs(node, handle string) []uint64 {
	var epochs []uint64
	for _, holder := range r.Holders {
		if (node == "" || holder.Node == node) && (handle == "" || holder.Handle == handle) {
			epochs = append(epochs, holder.Epoch)
		}
	}
	return epochs
}

// Revoke starts to remove the holders of those epochs. It freezes their clients: from
// here on none can be registered or taken out, so the address to fence is known.
func (r *Record) Revoke(epochs []uint64, reason string) {
	for i := range r.Holders {
		if holder := &r.Holders[i]; slices.Contains(epochs, holder.Epoch) {
			if holder.State != Revoking {
				holder.Reason = reason
			}
			holder.State, holder.Release = Revoking, false
		}
	}
	r.Confirm(nil)
}

// Release is Revoke, but the holders stay listed so that a repeated Publish cannot undo it.
func (r *Record) Release(epochs []uint64, reason string) {
	for _, epoch := range epochs {
		if holder := r.granted(epoch); holder != nil {
			holder.State, holder.Release, holder.Reason = Revoking, true, reason
		}
	}
	r.Confirm(nil)
}

// Condemn adds a client that belongs to no holder to those that must be fenced.
func (r *Record) Condemn(target Target) {
	if !slices.ContainsFunc(r.PendingFences, func(t Target) bool { return t.Address == target.Address }) {
		r.PendingFences = append(r.PendingFences, target)
	}
}

// Targets returns the clients that must be fenced before anyone new gets the volume.
func (r *Record) Targets() []Target {
	targets := slices.Clone(r.PendingFences)
	for _, holder := range r.Holders {
		if holder.State == Revoking && holder.Client != nil {
			targets = append(targets, Target{Client: *holder.Client, Node: holder.Node, Reason: holder.Reason})
		}
	}
	return targets
}

// Settled reports whether no fence is under way.
func (r *Record) Settled() bool {
	revoking := r.find(func(h Holder) bool { return h.State == Revoking }) != nil
	return r.Repair == "" && len(r.PendingFences) == 0 && !revoking
}

// Confirm ends the revocations that waited only for those clients to be
// fenced. It ends none during a repair, which may yet lift their entries.
func (r *Record) Confirm(fenced []entity.Address) {
	if r.Repair != "" {
		return
	}
	r.PendingFences = slices.DeleteFunc(r.PendingFences, func(t Target) bool {
		return slices.Contains(fenced, t.Address)
	})
	if len(r.PendingFences) > 0 {
		return // a pending fence may be for an earlier client of a revoking holder
	}
	var remaining []Holder
	for _, holder := range r.Holders {
		cutOff := holder.Client == nil || slices.Contains(fenced, holder.Client.Address)
		if holder.State == Revoking && cutOff {
			if !holder.Release {
				continue
			}
			holder.State, holder.Client = Released, nil
			holder.Release, holder.Replaying = false, false
		}
		remaining = append(remaining, holder)
	}
	r.Holders = remaining
}

// BeginRepair closes the volume while a blocklist entry is replaced, and returns the repair's token.
func (r *Record) BeginRepair() string {
	r.Repair = fmt.Sprintf("%s.%d", r.Incarnation, r.Revision)
	return r.Repair
}

// EndRepair opens the volume again, unless another repair has begun since the one of that token.
func (r *Record) EndRepair(token string) {
	if r.Repair == token {
		r.Repair = ""
	}
}

// BlocklistStatus is what the blocklist says about an address.
type BlocklistStatus int

// Ceph keeps an entry's first expiry, so a short one can only be removed and added again.
const (
	Unlisted BlocklistStatus = iota
	ListedBriefly
	ListedForYears
)

// An entry that ends sooner than this is not a fence.
const shortestFence = 365 * 24 * time.Hour

// StatusIn looks an address up in a blocklist, which holds the expiry of each entry.
func StatusIn(blocklist map[entity.Address]time.Time, address entity.Address, now time.Time) BlocklistStatus {
	switch until, listed := blocklist[address]; {
	case !listed:
		return Unlisted
	case until.Sub(now) < shortestFence:
		return ListedBriefly
	}
	return ListedForYears
}
