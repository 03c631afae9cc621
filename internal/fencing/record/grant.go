package record

import (
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Request asks for a volume on behalf of a node.
type Request struct {
	Node   string
	Handle string
	Access volume.Access
}

// Held returns the grant that the request repeats, or nil if it is a new one.
func (r *Record) Held(request Request) (*Holder, error) {
	if err := r.CheckReady(); err != nil {
		return nil, err
	}
	holder := r.Holder(request.Node, request.Handle)
	switch {
	case holder == nil:
		return nil, r.Spec.Allows(request.Access)
	case holder.State != Granted:
		return nil, r.notGranted(request.Node, holder)
	case !holder.Access.Matches(request.Access):
		return nil, volume.ErrExists.Errorf("volume %s is already published to node %q as (%s), not as (%s)",
			r.Spec, holder.Node, holder.Access, request.Access)
	}
	return holder, nil
}

// Rivals returns the holders that stand in the way of that access. The zero Access shares with nobody.
func (r *Record) Rivals(access volume.Access) []Holder {
	return slices.DeleteFunc(slices.Clone(r.Holders), func(h Holder) bool {
		return h.State == Released || h.Access.SharesWith(access)
	})
}

// Grant adds a holder at the next epoch.
func (r *Record) Grant(request Request, now time.Time) (Holder, error) {
	if err := r.checkFree(request.Access); err != nil {
		return Holder{}, err
	}
	if r.Holder(request.Node, request.Handle) != nil {
		return Holder{}, volume.ErrConflict
	}
	r.Epoch++
	holder := Holder{
		Node: request.Node, Handle: request.Handle, Access: request.Access,
		Epoch: r.Epoch, State: Granted, Since: now, IdleSince: now,
	}
	r.Holders = append(r.Holders, holder)
	return holder, nil
}

// Regrant gives a released holder a new grant, at the next epoch, as Unpublish and then Publish would.
func (r *Record) Regrant(epoch uint64, now time.Time) error {
	released := r.find(func(h Holder) bool { return h.Epoch == epoch && h.State == Released })
	if released == nil {
		return nil
	}
	request := Request{Node: released.Node, Handle: released.Handle, Access: released.Access}
	if err := r.checkFree(request.Access); err != nil {
		return err
	}
	r.Holders = slices.DeleteFunc(r.Holders, func(h Holder) bool { return h.Epoch == epoch })
	_, err := r.Grant(request, now)
	return err
}

// Delete closes the volume to every later grant.
func (r *Record) Delete(now time.Time) error {
	if err := r.checkFree(volume.Access{}); err != nil {
		return err
	}
	r.Phase, r.Deleted, r.Holders = Deleting, now, nil
	r.AbandonSnapshots()
	return nil
}

// checkFree is the final check before a grant, and relies on nothing that the caller has checked.
func (r *Record) checkFree(access volume.Access) error {
	if err := r.CheckReady(); err != nil {
		return err
	}
	if !r.Settled() || len(r.Rivals(access)) > 0 {
		return volume.ErrRefused.Errorf("volume %s still has a holder or an unconfirmed fence", r.Spec)
	}
	return nil
}

// Heartbeat is what a controller has seen of a node's heartbeat.
type Heartbeat struct {
	// Known is false for a node that has no record.
	Known bool
	// Age is the time since the last beat, for people to read.
	Age time.Duration
	// Silence is the part of that time in which Ceph was seen to take writes.
	Silence time.Duration
}

// Idle reports whether the holder has had no client for that long. A Publish that
// arrives late makes a grant that no Unpublish will follow, and this lets such a grant end.
func (h Holder) Idle(now time.Time, after time.Duration) bool {
	// The stamp may be from a node whose clock runs ahead.
	return h.Client == nil && now.Sub(h.IdleSince).Abs() >= after
}

// Watching reports whether the holder's client is among the image's watchers.
func (h Holder) Watching(users []entity.User) bool {
	return slices.ContainsFunc(users, func(u entity.User) bool { return u.Watching && h.Uses(u.Address) })
}
