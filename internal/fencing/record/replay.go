package record

import (
	"cmp"
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A snapshot of a mounted filesystem has fsynced data in its journal, and a read-only device cannot replay that.
// So one of the read-only holders maps the volume for writing once, while no other has a client.

// ErrAwaitsReplay is in the error of a staging that must wait for another holder: either to unmap so that
// this one can replay, or to finish its own replay.
var ErrAwaitsReplay = errors.New("the filesystem's journal must be replayed first")

// BeginReplay is for a registered reader that has seen a journal to replay. Nobody else can have replayed it since,
// as a replay waits for this client to go. From here on no other holder can register a client.
func (r *Record) BeginReplay(address entity.Address) error {
	holder := r.user(address)
	if holder == nil {
		return r.takenWhileStaging()
	}
	if err := r.checkNoOtherReplay(holder); err != nil {
		return err
	}
	holder.Replaying = true
	r.voidOtherTickets(holder)
	return nil
}

// ClearToMap is the last step before a holder with no client gets its ticket. No fence may be under way.
func (r *Record) ClearToMap(holder *Holder, toReplay bool) error {
	if !toReplay {
		holder.stopReplaying()
		return cmp.Or(r.checkNoOtherReplay(holder), r.checkNoOtherFormatter())
	}
	if !holder.Replaying {
		return volume.ErrBusy.Errorf("another attempt to stage volume %s on node %q came in between: try again",
			r.Spec, holder.Node)
	}
	if reader := r.find(func(h Holder) bool { return h.Client != nil }); reader != nil {
		return volume.ErrRefused.Errorf("%w, and volume %s is still being used by node %q, "+
			"which has it mapped without that: stop its pod there", ErrAwaitsReplay, r.Spec, reader.Node)
	}
	return nil
}

// EndReplay lets the other holders map again. A client of the replayer that is still registered is fenced first.
func (r *Record) EndReplay(epoch uint64, now time.Time) {
	holder := r.granted(epoch)
	if holder == nil || !holder.Replaying {
		return
	}
	if holder.Client != nil {
		r.Retire(holder, holder.Client.Boot, now)
	}
	holder.stopReplaying()
}

// stopReplaying voids the holder's tickets, as one may be for a writable mapping.
func (h *Holder) stopReplaying() {
	if h.Replaying {
		h.Replaying = false
		h.Retired++
	}
}

func (r *Record) checkNoOtherReplay(holder *Holder) error {
	if other := r.find(func(h Holder) bool { return h.Replaying && h.Epoch != holder.Epoch }); other != nil {
		return volume.ErrBusy.Errorf(`%w, and node %q is doing that for volume %s: `+
			`try again, or if that node is dead, fence it with "palisade release %s --node %s"`,
			ErrAwaitsReplay, other.Node, r.Spec, r.Spec.Image, other.Node)
	}
	return nil
}
