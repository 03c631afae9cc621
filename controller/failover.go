package controller

import (
	"context"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/catalog"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// FailoverStorage is the controller as the failover controller sees it. Nodes go by name, without the instance.
type FailoverStorage struct {
	Service  *Service
	Instance string
}

// Works reports whether Ceph takes this controller's writes.
func (f FailoverStorage) Works() bool { return f.Service.Ready() == nil }

// Silence returns for how long a node's heartbeat has been missing while Ceph took writes.
func (f FailoverStorage) Silence(node string) time.Duration {
	return f.Service.monitor.Heartbeat(volume.NodeID(node, f.Instance)).Silence
}

// Release takes a volume from a node, and returns nil only once the fence is confirmed.
func (f FailoverStorage) Release(ctx context.Context, handle, node, reason string) error {
	return ceph.Do(ctx, f.Service.ceph, nil, func(session *ceph.Session) error {
		v, err := catalog.Locate(session, handle)
		if err != nil {
			return volume.IgnoreNotFound(err)
		}
		err = f.Service.fencer.Release(v, volume.NodeID(node, f.Instance), handle, reason)
		return volume.WithPlainNodeNames(err, f.Instance)
	})
}

// Released reports whether a volume has been, or is being, taken from a node.
func (f FailoverStorage) Released(ctx context.Context, handle, node string) (bool, error) {
	holding, err := f.Holding(ctx, handle, node, false)
	return holding.Taken, err
}

// Holding reads a node's hold on a volume. It is slower with withWatch, which has to open the image.
func (f FailoverStorage) Holding(ctx context.Context, handle, node string, withWatch bool) (record.Holding, error) {
	id := volume.NodeID(node, f.Instance)
	return ceph.Run(ctx, f.Service.ceph, nil, func(session *ceph.Session) (record.Holding, error) {
		v, rec, err := catalog.Read(session, handle)
		if err != nil {
			return record.Holding{}, volume.IgnoreNotFound(err)
		}
		holding := rec.Holding(id, handle)
		if !withWatch {
			return holding, nil
		}
		users, err := v.Users()
		if err == nil {
			holding.Watch = rec.WatchOf(id, handle, users)
		}
		return holding, volume.IgnoreNotFound(err)
	})
}

// Regrant gives a volume back to the node that it was released from at that epoch.
func (f FailoverStorage) Regrant(ctx context.Context, handle string, epoch uint64) error {
	return ceph.Do(ctx, f.Service.ceph, nil, func(session *ceph.Session) error {
		v, err := catalog.Locate(session, handle)
		if err != nil {
			return err
		}
		return f.Service.fencer.Regrant(v, epoch)
	})
}

// Dead returns, by handle, the targets that a node reports as dead.
func (f FailoverStorage) Dead(node string) map[string]volume.DeadTargets {
	return f.Service.monitor.Dead(volume.NodeID(node, f.Instance))
}

// Problem says what is wrong with a volume, or returns "".
func (f FailoverStorage) Problem(ctx context.Context, handle string) (string, error) {
	return ceph.Run(ctx, f.Service.ceph, nil, func(session *ceph.Session) (string, error) {
		v, _, readErr := catalog.Read(session, handle)
		health, err := f.Service.examine(v, readErr)
		var messages []string
		for _, condition := range health {
			messages = append(messages, condition.Message)
		}
		return volume.PlainNodeNames(strings.Join(messages, "; "), f.Instance), err
	})
}
