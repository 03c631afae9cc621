package controller

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/store"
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
	return f.Service.monitor.Pulse(volume.NodeID(node, f.Instance)).Silence
}

// Release takes a volume from a node, and returns nil only once the fence is confirmed.
func (f FailoverStorage) Release(ctx context.Context, handle, node, reason string) error {
	return ceph.Do(ctx, f.Service.ceph, nil, func(session *ceph.Session) error {
		v, err := store.Open(session, handle)
		if err != nil {
			return ignoreNotFound(err)
		}
		return f.Service.warden.Release(v, volume.NodeID(node, f.Instance), handle, reason)
	})
}

// Released reports whether a volume has been, or is being, taken from a node.
func (f FailoverStorage) Released(ctx context.Context, handle, node string) (bool, error) {
	return ceph.Run(ctx, f.Service.ceph, nil, func(session *ceph.Session) (bool, error) {
		_, record, err := store.Read(session, handle)
		if err != nil {
			return false, ignoreNotFound(err)
		}
		holder := record.Holder(volume.NodeID(node, f.Instance), handle)
		return holder != nil && (holder.State == fence.Released || holder.Release), nil
	})
}

// Problem says what is wrong with a volume, or returns "".
func (f FailoverStorage) Problem(ctx context.Context, handle string) (string, error) {
	return ceph.Run(ctx, f.Service.ceph, nil, func(session *ceph.Session) (string, error) {
		v, _, readErr := store.Read(session, handle)
		health, err := f.Service.examine(v, readErr)
		var messages []string
		for _, condition := range health {
			messages = append(messages, condition.Message)
		}
		return strings.Join(messages, "; "), err
	})
}

func ignoreNotFound(err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}
