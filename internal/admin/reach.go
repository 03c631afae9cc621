package admin

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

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
		return findStatePool(link, a.Ceph.StatePool, a.FindStatePool)
	})
	switch {
	case errors.Is(err, volume.ErrUnavailable) && connected.Load():
		return volume.ErrUnavailable.Errorf(`Ceph's monitors answer, but the OSDs of pool %s do not within %s: `+
			`see "ceph status", and check that this machine reaches the OSDs`, a.Ceph.StatePool, reachTimeout)
	case err != nil:
		return explainUnreachable(err)
	}
	a.Ceph.StatePool = pool
	ids, _ := a.NodeNames(ctx) // without them, nodes are shown by their ids
	a.Instance = onlyInstance(ids)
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
		return volume.ErrUnavailable.Errorf(
			`%w: the monitors are down or out of reach; "palisade doctor" tries each`, err)
	}
	return err
}

// findStatePool returns the configured pool if it has the driver's state. With mayGuess, it returns the only other
// pool that does.
func findStatePool(link *ceph.Link, configured string, mayGuess bool) (string, error) {
	hasState := func(name string) (bool, error) {
		pool, err := link.PoolNamed("--state-pool", name, link.Cluster().Namespace)
		if err != nil {
			return false, err
		}
		return state.HasTables(pool)
	}
	found, problem := hasState(configured)
	if found || errors.Is(problem, volume.ErrUnavailable) {
		return configured, problem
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
	case len(others) == 1 && mayGuess:
		return others[0], nil
	case len(others) > 0:
		return "", volume.ErrInvalid.Errorf("pool %s has no Palisade state, which is in %s: "+
			"give the driver's --state-pool", configured, strings.Join(others, " and "))
	case problem != nil:
		return "", problem
	}
	return "", volume.ErrNotFound.Errorf("pool %s has no Palisade state: no driver has run on this Ceph yet, "+
		"or it has another --state-pool or RADOS namespace", configured)
}

// clusterID returns what the driver calls this cluster, which a ceph.conf does not say, or "" if nothing shows it.
func clusterID(s *ceph.Session) (string, error) {
	volumes, volumesErr := state.Volumes.List(s, "", "", 0)
	connections, connectionsErr := state.Controllers.List(s, "", "", 0)
	fences, fencesErr := state.Ledger.List(s, "", "", 0)
	if err := errors.Join(volumesErr, connectionsErr, fencesErr); err != nil {
		return "", err
	}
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
	switch {
	case len(ids) == 0:
		return "", nil
	case len(ids) > 1:
		return "", volume.ErrInvalid.Errorf("the driver uses the clusters %s: "+
			"say which one this is with --cluster-id, or give --cluster-file", strings.Join(ids, ", "))
	}
	return ids[0], nil
}
