package admin

import (
	"context"
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
)

// poolsInUse returns the pools that the driver needs, by cluster. With an error, it returns those that it found.
func (d *Doctor) poolsInUse(ctx context.Context) (map[string][]string, error) {
	home, err := d.Ceph.Cluster("")
	if err != nil {
		return nil, err
	}
	pools := map[string][]string{home.ID: append([]string{d.Ceph.StatePool}, d.Pools...)}
	entries, err := d.allVolumes(ctx)
	for _, e := range entries {
		if e.at.OnCephFS() { // checkFilesystems looks at its pools
			continue
		}
		if e.Pool != "" {
			pools[e.at.Cluster] = append(pools[e.at.Cluster], e.Pool)
		}
		if e.rec != nil && e.rec.Spec.Layout.DataPool != "" {
			pools[e.at.Cluster] = append(pools[e.at.Cluster], e.rec.Spec.Layout.DataPool)
		}
	}
	for cluster, names := range pools {
		pools[cluster] = slices.Compact(slices.Sorted(slices.Values(names)))
	}
	return pools, err
}

// eachCluster calls visit with each cluster that the driver uses, and its pools.
func (d *Doctor) eachCluster(ctx context.Context, visit func(ceph.Cluster, []string) error) error {
	pools, poolsErr := d.poolsInUse(ctx)
	clusters, err := d.Ceph.Clusters()
	for _, cluster := range clusters {
		if len(pools[cluster.ID]) > 0 && !slices.Contains(d.unreachable, cluster.ID) {
			err = errors.Join(err, visit(cluster, pools[cluster.ID]))
		}
	}
	return errors.Join(poolsErr, err)
}

func checkPools(ctx context.Context, d *Doctor) error {
	return d.eachCluster(ctx, func(cluster ceph.Cluster, names []string) error {
		pools, err := fromCluster(ctx, d.Admin, cluster.ID, (*ceph.Link).Pools)
		if err != nil {
			return err
		}
		for _, name := range names {
			// The values set the bundled Ceph's copies, and it has a check of its own.
			if found := judgePool(name, pools, d.Ceph.StatePool); !d.isBundled() || found != singleCopy(name) {
				d.add(found)
			}
		}
		return nil
	})
}

func judgePool(name string, pools []ceph.PoolInfo, statePool string) Finding {
	i := slices.IndexFunc(pools, func(pool ceph.PoolInfo) bool { return pool.Name == name })
	switch {
	case i < 0:
		return finding(Failure, "pool "+name+" does not exist", "palisade setup --pool "+name)
	case pools[i].Full:
		return fullPool(name)
	case pools[i].Erasure && name == statePool:
		return finding(Failure, "the state pool, "+name+", is erasure-coded",
			"give the driver a replicated --state-pool")
	case !slices.Contains(pools[i].Applications, "rbd"):
		return finding(Warning, "pool "+name+" is not marked for RBD", "ceph osd pool application enable "+name+" rbd")
	case pools[i].Replicas < 2:
		return singleCopy(name)
	}
	return finding(OK, "pool "+name+" is ready for RBD", "")
}

func fullPool(name string) Finding {
	return finding(Failure, "pool "+name+" is full or at its quota, so writes wait",
		`free some space, or raise the quota with "ceph osd pool set-quota"`)
}

func singleCopy(name string) Finding {
	return finding(Warning, "pool "+name+" keeps one copy, so a lost disk loses its volumes",
		"ceph osd pool set "+name+" size 3")
}
