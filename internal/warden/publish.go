package warden

import (
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Publish grants the volume to a node. Admit may refuse a node that does not
// hold it yet; it is asked before any other holder is disturbed.
func (w *Warden) Publish(v Volume, request fence.Request, admit func(*fence.Record) error) (fence.Holder, error) {
	var holder fence.Holder
	_, err := Update(v, func(record *fence.Record) error {
		if err := w.settle(v, record); err != nil {
			return err
		}
		held, err := record.Held(request)
		if err != nil {
			return err
		}
		if held != nil {
			holder = *held
			return nil
		}
		if err := admit(record); err != nil {
			return err
		}
		if err := w.makeWay(v, record, request); err != nil {
			return err
		}
		failpoint.Reach("publish.checked")
		holder, err = record.Grant(request, w.stamp())
		return err
	})
	return holder, err
}

// Delete closes a volume that nobody uses to every later grant, and returns its record.
func (w *Warden) Delete(v Volume) (*fence.Record, error) {
	return Update(v, func(record *fence.Record) error {
		if record.Phase != fence.Ready {
			return nil
		}
		if err := w.settle(v, record); err != nil {
			return err
		}
		// An image that somebody removed by hand has no users.
		if err := w.makeWay(v, record, fence.Request{}); err != nil && !errors.Is(err, volume.ErrNotFound) {
			return err
		}
		return record.Delete(w.stamp())
	})
}

// makeWay refuses if a live holder or a foreign client has the volume, and revokes holders that are silent.
func (w *Warden) makeWay(v Volume, record *fence.Record, request fence.Request) error {
	rivals := record.Rivals(request.Access)
	for _, rival := range rivals {
		if !rival.Idle(w.now(), w.TakeoverAfter) && !w.silent(rival.Node) {
			return w.Refuse(record, rival, request.Node)
		}
	}
	users, err := v.Users()
	if err != nil && (len(rivals) == 0 || !errors.Is(err, volume.ErrNotFound)) {
		return err
	}
	if i := slices.IndexFunc(rivals, func(rival fence.Holder) bool { return rival.Watching(users) }); i >= 0 {
		return w.Refuse(record, rivals[i], request.Node)
	}
	if len(rivals) == 0 {
		return w.vet(v, record, users, request.Node, 0)
	}
	wanted := "it is being deleted"
	if request.Node != "" {
		wanted = fmt.Sprintf("node %q asked for it", request.Node)
	}
	for _, rival := range rivals {
		record.Revoke([]uint64{rival.Epoch}, fmt.Sprintf("its holder was silent or idle for %s, and %s", w.TakeoverAfter, wanted))
	}
	return saveAndRepeat(v, record)
}

func (w *Warden) silent(node string) bool {
	return w.Pulse != nil && w.Pulse(node).Silence >= w.TakeoverAfter
}

// Unpublish takes the volume from a node, or from all for "", and returns once their clients are fenced.
func (w *Warden) Unpublish(v Volume, node, handle string) error {
	return w.revoke(v, node, handle, func(record *fence.Record, epochs []uint64) {
		record.Revoke(epochs, "the volume was unpublished while its client was still registered")
	})
}

// Release fences as Unpublish does, but the holder stays listed, and is refused the volume until Unpublish.
// An empty handle means any.
func (w *Warden) Release(v Volume, node, handle, reason string) error {
	return w.revoke(v, node, handle, func(record *fence.Record, epochs []uint64) { record.Release(epochs, reason) })
}

// Regrant gives a volume back to the node that it was released from at that epoch. Kubernetes does not publish
// again when a pod's successor lands on the same node. Unlike Publish, this never takes the volume from another holder.
func (w *Warden) Regrant(v Volume, epoch uint64) error {
	_, err := Update(v, func(record *fence.Record) error {
		if err := w.settle(v, record); err != nil {
			return err
		}
		i := slices.IndexFunc(record.Holders, func(h fence.Holder) bool { return h.Epoch == epoch && h.State == fence.Released })
		if i < 0 {
			return nil
		}
		released := record.Holders[i]
		if rivals := record.Rivals(released.Access); len(rivals) > 0 {
			return w.Refuse(record, rivals[0], released.Node)
		}
		if err := w.makeWay(v, record, fence.Request{Node: released.Node, Handle: released.Handle, Access: released.Access}); err != nil {
			return err
		}
		return record.Regrant(epoch, w.stamp())
	})
	return err
}

func (w *Warden) revoke(v Volume, node, handle string, revoke func(*fence.Record, []uint64)) error {
	var epochs []uint64
	record, err := Update(v, func(record *fence.Record) error {
		// Only the holds first seen are revoked: a later grant to the same node is not this call's.
		if epochs == nil || failpoint.Without("epoch") {
			if epochs = record.Epochs(node, handle); epochs == nil {
				return nil
			}
		}
		failpoint.Reach("unpublish.read")
		revoke(record, epochs)
		return nil
	})
	if record == nil && errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	if err != nil || epochs == nil || record.Settled() {
		return err
	}
	failpoint.Reach("unpublish.revoking")
	return w.Settle(v)
}

// Settle finishes every fence that is under way.
func (w *Warden) Settle(v Volume) error {
	_, err := Update(v, func(record *fence.Record) error { return w.settle(v, record) })
	return err
}

// Condemn fences a client that an operator named.
func (w *Warden) Condemn(v Volume, target fence.Target) error {
	if _, err := Update(v, func(record *fence.Record) error { record.Condemn(target); return nil }); err != nil {
		return err
	}
	return w.Settle(v)
}
