package fencing

import (
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Publish grants the volume to a node. Admit may refuse a node that does not
// hold it yet; it is asked before any other holder is disturbed.
func (f *Fencer) Publish(v Volume, request record.Request, admit func(*record.Record) error) (record.Holder, error) {
	var holder record.Holder
	_, err := Update(v, func(rec *record.Record) error {
		if err := f.settle(v, rec); err != nil {
			return err
		}
		held, err := rec.Held(request)
		if err != nil {
			return err
		}
		if held != nil {
			holder = *held
			return nil
		}
		if err := admit(rec); err != nil {
			return err
		}
		if err := f.makeWay(v, rec, request); err != nil {
			return err
		}
		failpoint.Reach("publish.checked")
		holder, err = rec.Grant(request, f.stamp())
		return err
	})
	return holder, err
}

// Delete closes a volume that nobody uses to every later grant, and returns its record.
func (f *Fencer) Delete(v Volume) (*record.Record, error) {
	return Update(v, func(rec *record.Record) error {
		if rec.Phase != record.Ready {
			return nil
		}
		if err := f.settle(v, rec); err != nil {
			return err
		}
		// An image that somebody removed by hand has no users.
		if err := f.makeWay(v, rec, record.Request{}); err != nil && !errors.Is(err, volume.ErrNotFound) {
			return err
		}
		return rec.Delete(f.stamp())
	})
}

// makeWay refuses if a live holder or a foreign client has the volume, and revokes holders that are silent.
func (f *Fencer) makeWay(v Volume, rec *record.Record, request record.Request) error {
	rivals := rec.Rivals(request.Access)
	for _, rival := range rivals {
		if !rival.Idle(f.now(), f.TakeoverAfter) && !f.silent(rival.Node) {
			return f.Refuse(rec, rival, request.Node)
		}
	}
	if len(rivals) == 0 && rec.Spec.OnCephFS() {
		return nil // a foreign mount harms no filesystem that is made for many
	}
	users, err := v.Users()
	if err != nil && (len(rivals) == 0 || !errors.Is(err, volume.ErrNotFound)) {
		return err
	}
	for _, rival := range rivals {
		if rival.Watching(users) {
			return f.Refuse(rec, rival, request.Node)
		}
	}
	if len(rivals) == 0 {
		return f.vet(v, rec, users, request.Node, 0)
	}
	wanted := "it is being deleted"
	if request.Node != "" {
		wanted = fmt.Sprintf("node %q asked for it", request.Node)
	}
	reason := fmt.Sprintf("its holder was silent or idle for %s, and %s", f.TakeoverAfter, wanted)
	for _, rival := range rivals {
		rec.Revoke([]uint64{rival.Epoch}, reason)
	}
	return saveAndRepeat(v, rec)
}

func (f *Fencer) silent(node string) bool {
	return f.Heartbeat != nil && f.Heartbeat(node).Silence >= f.TakeoverAfter
}

// Unpublish takes the volume from a node, or from all for "", and returns once their clients are fenced.
func (f *Fencer) Unpublish(v Volume, node, handle string) error {
	return f.revoke(v, node, handle, func(rec *record.Record, epochs []uint64) {
		rec.Revoke(epochs, "the volume was unpublished while its client was still registered")
	})
}

// Release fences as Unpublish does, but the holder stays listed, and is refused the volume until Unpublish.
// An empty handle means any.
func (f *Fencer) Release(v Volume, node, handle, reason string) error {
	return f.revoke(v, node, handle, func(rec *record.Record, epochs []uint64) { rec.Release(epochs, reason) })
}

// Regrant gives a volume back to the node that it was released from at that epoch. Kubernetes does not publish
// again when a pod's successor lands on the same node. Unlike Publish, this never takes the volume from another holder.
func (f *Fencer) Regrant(v Volume, epoch uint64) error {
	_, err := Update(v, func(rec *record.Record) error {
		if err := f.settle(v, rec); err != nil {
			return err
		}
		i := slices.IndexFunc(rec.Holders, func(h record.Holder) bool {
			return h.Epoch == epoch && h.State == record.Released
		})
		if i < 0 {
			return nil
		}
		released := rec.Holders[i]
		if rivals := rec.Rivals(released.Access); len(rivals) > 0 {
			return f.Refuse(rec, rivals[0], released.Node)
		}
		request := record.Request{Node: released.Node, Handle: released.Handle, Access: released.Access}
		if err := f.makeWay(v, rec, request); err != nil {
			return err
		}
		return rec.Regrant(epoch, f.stamp())
	})
	return err
}

func (f *Fencer) revoke(v Volume, node, handle string, revoke func(*record.Record, []uint64)) error {
	var epochs []uint64
	rec, err := Update(v, func(rec *record.Record) error {
		// Revoke only the holds that were there at the first read. A later grant to the same node must survive.
		if epochs == nil || failpoint.Without("epoch") {
			epochs = rec.Epochs(node, handle)
			if epochs == nil {
				return nil
			}
		}
		failpoint.Reach("unpublish.read")
		revoke(rec, epochs)
		return nil
	})
	if rec == nil && errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	if err != nil || epochs == nil || rec.Settled() {
		return err
	}
	failpoint.Reach("unpublish.revoking")
	return f.Settle(v)
}

// Settle finishes every fence that is under way.
func (f *Fencer) Settle(v Volume) error {
	_, err := Update(v, func(rec *record.Record) error { return f.settle(v, rec) })
	return err
}

// Condemn fences a client that an operator named.
func (f *Fencer) Condemn(v Volume, target record.Target) error {
	if _, err := Apply(v, func(rec *record.Record) { rec.Condemn(target) }); err != nil {
		return err
	}
	return f.Settle(v)
}
