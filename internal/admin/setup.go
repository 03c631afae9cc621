package admin

import (
	"context"
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Installation is what setup prepares a Ceph for.
type Installation struct {
	// The first pool is that of the chart's classes and of the driver's state.
	Pools []string
	// Filesystem, if set, is the CephFS filesystem that the user gets the caps for.
	Filesystem string
	User       string
	// NodeUser is the nodes' user. Empty means User and "-node", and User itself means one key for all.
	NodeUser string
	// KeyType is aes or aes256k. Empty means the type that the user has, or else the one that the cluster prefers.
	KeyType string
	// SecretFile, if set, is where the keys are written as Kubernetes Secrets.
	SecretFile string
}

// Values are the chart's values for a prepared Ceph. They hold no key.
type Values struct {
	Ceph struct {
		ClusterID  string   `json:"clusterID"`
		Monitors   []string `json:"monitors"`
		Pool       string   `json:"pool"`
		Secret     string   `json:"secret"`
		NodeSecret string   `json:"nodeSecret,omitempty"`
		Filesystem string   `json:"filesystem,omitempty"`
	} `json:"ceph"`
}

// Check refuses names that are not safe in caps.
func (i Installation) Check() error {
	errs := []error{volume.CheckWord("--user", i.User)}
	if i.NodeUser != "" {
		errs = append(errs, volume.CheckWord("--node-user", i.NodeUser))
	}
	if _, known := keyTypes[i.KeyType]; !known && i.KeyType != "" {
		errs = append(errs, volume.ErrInvalid.Errorf("--key-type is %.16q: allowed are aes and aes256k", i.KeyType))
	}
	if i.Filesystem != "" {
		errs = append(errs, volume.CheckWord("--filesystem", i.Filesystem))
	}
	if len(i.Pools) == 0 {
		errs = append(errs, volume.Missing("--pool"))
	}
	for position, pool := range i.Pools {
		errs = append(errs, volume.CheckWord("--pool", pool))
		if slices.Index(i.Pools, pool) < position {
			errs = append(errs, volume.ErrInvalid.Errorf("--pool has %.64q twice", pool))
		}
	}
	return errors.Join(errs...)
}

// Setup plans to make the pools and the least-privilege users that are missing.
func (a *Admin) Setup(ctx context.Context, wanted Installation) (*Plan, error) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	plan, err := ceph.Run(ctx, a.Ceph, nil, func(s *ceph.Session) (*Plan, error) {
		link, err := s.HomeLink()
		if err != nil {
			return nil, err
		}
		return planSetup(link, wanted)
	})
	return plan, explainUnreachable(err)
}

func planSetup(link *ceph.Link, wanted Installation) (*Plan, error) {
	cluster := link.Cluster()
	if cluster.Namespace != "" {
		return nil, volume.ErrInvalid.Errorf("setup prepares whole pools, and the cluster has the RADOS namespace %s",
			cluster.Namespace)
	}
	plan := newPlan()
	pools, poolsErr := link.Pools()
	if poolsErr == nil {
		poolsErr = plan.preparePools(pools, wanted.Pools)
	}
	if err := errors.Join(poolsErr, planUsers(plan, link, wanted)); err != nil {
		return nil, err
	}
	monitors, err := link.Monitors()
	if err != nil {
		return nil, err
	}
	plan.Values = &Values{}
	values := &plan.Values.Ceph
	values.ClusterID, values.Pool, values.Secret = cluster.ID, wanted.Pools[0], secretName
	values.Filesystem, values.Monitors = wanted.Filesystem, monitors.V2
	// Node pods do not start without their Secret, and a script that makes the Secrets itself may make only the first.
	if wanted.hasNodeKey() && wanted.SecretFile != "" {
		values.NodeSecret = nodeSecretName
	}
	if len(monitors.V1) > len(monitors.V2) {
		values.Monitors = monitors.V1
	}
	return plan, nil
}

func planUsers(plan *Plan, link *ceph.Link, wanted Installation) error {
	accounts, err := link.Accounts()
	if err != nil {
		return err
	}
	policy, err := link.KeyPolicy()
	if err != nil {
		return err
	}
	filesystem, err := capsForNamed(link, wanted.Filesystem)
	if err != nil {
		return err
	}
	return plan.prepareUsers(accounts, policy, wanted, filesystem)
}

// capsForNamed returns nil for an empty name.
func capsForNamed(link *ceph.Link, name string) (*filesystemCaps, error) {
	if name == "" {
		return nil, nil
	}
	fs, err := cephfs.Named(link, "--filesystem", name)
	if err != nil {
		return nil, err
	}
	records, err := fs.RecordPool()
	if err != nil {
		return nil, err
	}
	caps := capsFor(fs, records)
	return &caps, volume.CheckWord("the filesystem's metadata pool", records.Name)
}

func (p *Plan) preparePools(pools []ceph.PoolInfo, names []string) error {
	for position, name := range names {
		description := "create pool " + name + " with Ceph's defaults, and prepare it for RBD"
		if i := slices.IndexFunc(pools, func(pool ceph.PoolInfo) bool { return pool.Name == name }); i >= 0 {
			switch pool := pools[i]; {
			case pool.Erasure && position == 0:
				return volume.ErrRefused.Errorf("pool %s is erasure-coded, so it can only be a dataPool: "+
					"name a replicated pool first", name)
			case slices.Contains(pool.Applications, "rbd") || pool.Erasure:
				continue
			case len(pool.Applications) > 0:
				return volume.ErrRefused.Errorf("pool %s is in use for %s: name another", name, pool.Applications[0])
			}
			description = "prepare pool " + name + " for RBD"
		}
		p.add(Step{Action: "prepare-pool", Description: description}, onCluster("", func(link *ceph.Link) error {
			if err := link.CreatePool(name); err != nil {
				return err
			}
			pool, err := link.PoolNamed("--pool", name, "")
			if err != nil {
				return err
			}
			return rbd.In(pool).Init()
		}))
	}
	return nil
}
