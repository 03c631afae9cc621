// Package admin is the operator's commands. They talk to Ceph, not to the
// driver, so they work while it is down, and they fence through package fencing.
package admin

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
)

const (
	// reachTimeout lets a command report within ten seconds that Ceph does not answer.
	reachTimeout = 6 * time.Second
	// maxAtOnce bounds the volumes that are looked at or fenced together.
	maxAtOnce = 64
)

// Admin runs commands against one installation of the driver.
type Admin struct {
	Ceph *ceph.Client
	// Kube is nil outside Kubernetes. Without it, pods are not shown, and PVCs are named as they were at creation.
	Kube       *kube.Client
	DriverName string
	// Namespace is that of a PVC or pod whose name has none.
	Namespace string
	// Operator is who runs the command, for the ledger.
	Operator string
	// Timeout bounds each step, once Ceph has answered.
	Timeout time.Duration
	// Warn is told of failures that do not stop the command.
	Warn func(message string)

	// BundledCeph names the state ConfigMap of the chart's own Ceph. It is empty with any other.
	BundledCeph types.NamespacedName

	// FindStatePool and FindClusterID have Reach look for a setting of the driver's that no flag gave.
	FindStatePool, FindClusterID bool
	// Instance is set by Reach if every node has the same. Text for people then leaves it out of their ids.
	Instance string
}

// ask runs one step of a command in a Ceph session.
func ask[T any](ctx context.Context, a *Admin, work func(*ceph.Session) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	return ceph.Run(ctx, a.Ceph, nil, work)
}

func keys[T any](rows []state.Row[T]) []string {
	keys := make([]string, len(rows))
	for i, row := range rows {
		keys[i] = row.Key
	}
	return keys
}

func list[T any](ctx context.Context, a *Admin, table state.Table[T]) ([]state.Row[T], error) {
	return ask(ctx, a, func(s *ceph.Session) ([]state.Row[T], error) { return table.List(s, "", "", 0) })
}

// fromCluster runs one step on the connection to a cluster, or to the home cluster for "".
func fromCluster[T any](ctx context.Context, a *Admin, cluster string, read func(*ceph.Link) (T, error)) (T, error) {
	return ask(ctx, a, func(s *ceph.Session) (none T, _ error) {
		link, err := s.Link(cluster)
		if err != nil {
			return none, err
		}
		return read(link)
	})
}

// onCluster turns work on a cluster's connection into work on a session.
func onCluster(cluster string, work func(*ceph.Link) error) func(*ceph.Session) error {
	return func(s *ceph.Session) error {
		link, err := s.Link(cluster)
		if err != nil {
			return err
		}
		return work(link)
	}
}

// filter returns the wanted items in a new slice.
func filter[S ~[]T, T any](items S, wanted func(T) bool) S {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !wanted(item) })
}
