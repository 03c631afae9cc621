package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/volume"
)

// secretName is the chart's default.
const secretName = "palisade-ceph"

// Installation is what setup prepares a Ceph for.
type Installation struct {
	// The first pool is that of the chart's classes and of the driver's state.
	Pools []string
	// Filesystem, if set, is the CephFS filesystem that the user gets the caps for.
	Filesystem string
	User       string
	// KeyType is aes or aes256k. Empty means the type that the user has, or else the one that the cluster prefers.
	KeyType string
	// SecretFile, if set, is where the key is written as a Kubernetes Secret.
	SecretFile string
}

// Values are the chart's values for a prepared Ceph. They hold no key.
type Values struct {
	Ceph struct {
		ClusterID  string   `json:"clusterID"`
		Monitors   []string `json:"monitors"`
		Pool       string   `json:"pool"`
		Secret     string   `json:"secret"`
		Filesystem string   `json:"filesystem,omitempty"`
	} `json:"ceph"`
}

// Check refuses names that are not safe in caps.
func (i Installation) Check() error {
	errs := []error{volume.CheckWord("--user", i.User)}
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

// Setup plans to make the pools and the least-privilege user that are missing.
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
	account, policy, userErr := readUser(link, wanted.User)
	var grants []grant
	if userErr == nil {
		grants, userErr = filesystemGrants(link, wanted.Filesystem)
	}
	if userErr == nil {
		userErr = plan.prepareUser(account, policy, wanted, grants...)
	}
	if err := errors.Join(poolsErr, userErr); err != nil {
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
	if len(monitors.V1) > len(monitors.V2) {
		values.Monitors = monitors.V1
	}
	return plan, nil
}

// filesystemGrants returns the caps with which one key serves a filesystem, for controllers and for nodes.
func filesystemGrants(link *ceph.Link, name string) ([]grant, error) {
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
	return capsFor(fs, records).grants(allDuties), volume.CheckWord("the filesystem's metadata pool", records.Name)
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

// readUser returns a user's account, which has no key if the user does not exist, and the cluster's key policy.
func readUser(link *ceph.Link, user string) (ceph.Account, ceph.KeyPolicy, error) {
	account := ceph.Account{User: user}
	accounts, err := link.Accounts()
	if err != nil {
		return account, ceph.KeyPolicy{}, err
	}
	if i := slices.IndexFunc(accounts, func(a ceph.Account) bool { return a.User == user }); i >= 0 {
		account = accounts[i]
	}
	policy, err := link.KeyPolicy()
	return account, policy, err
}

func (p *Plan) prepareUser(before ceph.Account, policy ceph.KeyPolicy, wanted Installation, more ...grant) error {
	keyType, err := wanted.keyTypeFor(before, policy)
	if err != nil {
		return err
	}
	if keyType == ceph.KeyAES256K {
		p.Warnings = append(p.Warnings, krbdWarning(wanted.User)+". For krbd there, run: "+wanted.aesCommands(policy))
	}
	if served := filesystemsOf(before); len(served) > 0 && wanted.Filesystem == "" {
		p.Warnings = append(p.Warnings, fmt.Sprintf("client.%s keeps its caps for filesystem %s, "+
			"but the values have ceph.filesystem only with --filesystem", wanted.User, strings.Join(served, " and ")))
	}
	account := withGranted(withDriverCaps(before, wanted.Pools, ""), more)
	switch {
	case before.Key == "":
		description := fmt.Sprintf("create client.%s with the caps %s, and an %s key",
			account.User, capsArguments(account), keyType)
		p.add(Step{Action: "create-user", Description: description}, func(s *ceph.Session) (err error) {
			account.Key, err = createAccount(s, account, keyType)
			return err
		})
	case !maps.Equal(account.Caps, before.Caps):
		description := fmt.Sprintf("extend the caps of client.%s to %s", account.User, capsArguments(account))
		p.add(Step{Action: "extend-caps", Description: description},
			onCluster("", func(link *ceph.Link) error { return link.SetCaps(account) }))
	}
	create := fmt.Sprintf("ceph auth get-key client.%s | kubectl -n palisade-system create secret generic %s "+
		"--from-literal=userID=%[1]s --from-file=userKey=/dev/stdin", account.User, secretName)
	if file := wanted.SecretFile; file != "" {
		if _, err := os.Lstat(file); err == nil {
			return volume.ErrExists.Errorf("--secret-file: %s exists, and is not overwritten", file)
		}
		p.add(Step{Action: "write-secret", Description: "write the key to " + file + " as a Kubernetes Secret"},
			func(*ceph.Session) error { return writeSecret(file, account) })
		create = "kubectl -n palisade-system apply -f " + file
	}
	p.Notes = []string{"Give the values to Helm with -f, and the key to Kubernetes:", "  " + create}
	return nil
}

func writeSecret(path string, account ceph.Account) error {
	manifest, err := yaml.Marshal(corev1.Secret{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"},
		ObjectMeta: metav1.ObjectMeta{Name: secretName},
		StringData: account.Secrets(),
	})
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("--secret-file: %w", err)
	}
	_, err = file.Write(manifest)
	return errors.Join(err, file.Close())
}
