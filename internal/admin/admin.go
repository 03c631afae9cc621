// Package admin is the operator's commands. They talk to Ceph, not to the
// driver, so they work while it is down, and they fence through package fencer.
package admin

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// reachTimeout leaves a command time to start and to say why, within ten seconds.
	reachTimeout = 6 * time.Second
	// maxAtOnce bounds the volumes that are looked at or fenced together.
	maxAtOnce = 64
)

// Admin runs commands against one installation of the driver.
type Admin struct {
	Ceph *ceph.Client
	// Kube is nil outside Kubernetes. Without it, pods are not shown, and claims are as they were at creation.
	Kube       *kube.Client
	DriverName string
	// Operator is who runs the command, for the ledger.
	Operator string
	// Timeout bounds each step, once Ceph has answered.
	Timeout time.Duration
	// Warn hears of what a command can do without.
	Warn func(message string)

	// FindStatePool and FindClusterID are set where nobody has said what the driver's settings are.
	FindStatePool, FindClusterID bool
}

func ask[T any](ctx context.Context, a *Admin, work func(*ceph.Session) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	return ceph.Run(ctx, a.Ceph, nil, work)
}

// Reach fails soon unless Ceph answers and has the driver's state. A command
// with the wrong state pool would write its fences where no controller looks.
func (a *Admin) Reach(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	var connected atomic.Bool
	pool, err := ceph.Run(ctx, a.Ceph, nil, func(s *ceph.Session) (string, error) {
		link, err := s.HomeLink()
		if err != nil {
			return "", err
		}
		connected.Store(true)
		return a.statePool(link)
	})
	switch {
	case errors.Is(err, volume.ErrUnavailable) && connected.Load():
		return volume.ErrUnavailable.Errorf(`Ceph's monitors answer, but the OSDs of pool %s do not within %s: `+
			`see "ceph status", and check that this machine reaches the OSDs`, a.Ceph.StatePool, reachTimeout)
	case err != nil:
		return explainUnreachable(err)
	}
	a.Ceph.StatePool = pool
	if !a.FindClusterID {
		return nil
	}
	id, err := ceph.Run(ctx, a.Ceph, nil, clusterID)
	if id != "" {
		a.Ceph.Fixed.Cluster.ID = id
	}
	return err
}

func explainUnreachable(err error) error {
	if errors.Is(err, volume.ErrUnavailable) && !errors.Is(err, ceph.ErrCannotConnect) {
		return volume.ErrUnavailable.Errorf(`%w: the monitors are down or out of reach; "palisade doctor" tries each`, err)
	}
	return err
}

func (a *Admin) statePool(link *ceph.Link) (string, error) {
	hasState := func(name string) (bool, error) {
		pool, err := link.PoolNamed("--state-pool", name, link.Cluster().Namespace)
		if err != nil {
			return false, err
		}
		return state.HasTables(pool)
	}
	found, problem := hasState(a.Ceph.StatePool)
	if found || errors.Is(problem, volume.ErrUnavailable) {
		return a.Ceph.StatePool, problem
	}
	pools, err := link.Pools()
	if err != nil {
		return "", err
	}
	var others []string
	for _, pool := range pools {
		if !slices.Contains(pool.Applications, "rbd") {
			continue
		}
		if found, _ := hasState(pool.Name); found { // a key need not be let into every pool
			others = append(others, pool.Name)
		}
	}
	switch {
	case len(others) == 1 && a.FindStatePool:
		return others[0], nil
	case len(others) > 0:
		return "", volume.ErrInvalid.Errorf("pool %s has no Palisade state, which is in %s: give the driver's --state-pool", a.Ceph.StatePool, strings.Join(others, " and "))
	case problem != nil:
		return "", problem
	}
	return "", volume.ErrNotFound.Errorf("pool %s has no Palisade state: no driver has run on this Ceph yet, or it has another --state-pool or RADOS namespace", a.Ceph.StatePool)
}

// clusterID returns what the driver calls this cluster, which a ceph.conf does not say, or "" if nothing shows it.
func clusterID(s *ceph.Session) (string, error) {
	volumes, volumesErr := state.Volumes.List(s, "", "", 0)
	connections, connectionsErr := state.Controllers.List(s, "", "", 0)
	fences, fencesErr := state.Ledger.List(s, "", "", 0)
	seen := map[string]bool{}
	for _, key := range keys(volumes) {
		if id, err := volume.ParseID(key); err == nil {
			seen[id.Cluster] = true
		}
	}
	for _, key := range append(keys(connections), keys(fences)...) {
		cluster, _, _ := strings.Cut(key, "/")
		seen[cluster] = true
	}
	ids := slices.Sorted(maps.Keys(seen))
	switch err := errors.Join(volumesErr, connectionsErr, fencesErr); {
	case err != nil || len(ids) == 0:
		return "", err
	case len(ids) > 1:
		return "", volume.ErrInvalid.Errorf("the driver uses the clusters %s: say which one this is with --cluster-id, or give --cluster-file", strings.Join(ids, ", "))
	}
	return ids[0], nil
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
