package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

// checkCaps tries each key out. Parsing its caps would not do, as the driver's key is not allowed to read them.
func checkCaps(ctx context.Context, d *Doctor) error {
	return d.eachCluster(ctx, func(cluster ceph.Cluster, needed []string) error {
		pools := needed
		accounts, err := d.accountsToCheck(ctx, cluster.ID)
		for _, account := range accounts {
			d.accounts = append(d.accounts, checkedAccount{Account: account, cluster: cluster.ID, pools: needed})
			if isOnlyForCephFS(account) {
				continue
			}
			lacks, silent, err := d.probe(ctx, account, cluster, pools)
			for _, pool := range silent {
				d.report(Failure, "pool "+pool+" does not answer", "ceph health detail")
			}
			// Leave those pools out for the next account, which would wait for them again.
			pools = filter(pools, func(pool string) bool { return !slices.Contains(silent, pool) })
			switch {
			case errors.Is(err, ceph.ErrOldLibrados):
				d.report(Warning, fmt.Sprintf("the caps of client.%s cannot be tried: %v", account.User, err), "")
			case err != nil:
				return err
			case len(lacks) > 0:
				d.add(missingCaps(account, lacks, needed, cluster.Namespace))
			default:
				writable := strings.Join(pools, ", ")
				d.report(OK, fmt.Sprintf("client.%s can fence, and write to %s", account.User, writable), "")
			}
		}
		return err
	})
}

func missingCaps(account ceph.Account, lacks, pools []string, namespace string) Finding {
	message := fmt.Sprintf("client.%s cannot %s", account.User, strings.Join(lacks, ", or "))
	if account.Caps == nil {
		message += " (the fix replaces its caps, so add any others that it needs)"
	}
	caps := capsArguments(withDriverCaps(account, pools, namespace))
	return finding(Failure, message, fmt.Sprintf("ceph auth caps client.%s %s", account.User, caps))
}

// accountsToCheck returns the user that is logged in. With an administrator's key it adds those of --user or, if
// there are none, those whose names start with "palisade".
func (d *Doctor) accountsToCheck(ctx context.Context, cluster string) ([]ceph.Account, error) {
	login, err := d.Ceph.Login(cluster, nil)
	if err != nil {
		return nil, err
	}
	namesOthers := slices.ContainsFunc(d.Users, func(user string) bool { return user != login.User })
	accounts, err := fromCluster(ctx, d.Admin, cluster, (*ceph.Link).Accounts)
	if volume.KeyRefused(err) && !namesOthers {
		return []ceph.Account{{User: login.User, Key: login.Key}}, nil
	}
	if err != nil {
		return nil, err
	}
	for _, user := range d.Users {
		if !slices.ContainsFunc(accounts, func(a ceph.Account) bool { return a.User == user }) {
			d.report(Failure, "client."+user+" does not exist", "palisade setup --user "+user)
		}
	}
	return filter(accounts, func(a ceph.Account) bool {
		byDefault := len(d.Users) == 0 && strings.HasPrefix(a.User, "palisade")
		return a.User == login.User || slices.Contains(d.Users, a.User) || byDefault
	}), nil
}

// probe returns what the account is not allowed to do, and the pools that give no answer.
func (d *Doctor) probe(
	ctx context.Context, account ceph.Account, cluster ceph.Cluster, pools []string,
) (lacks, silent []string, _ error) {
	try := func(work func(*ceph.Link) error) error {
		ctx, cancel := context.WithTimeout(ctx, d.Timeout)
		defer cancel()
		return ceph.Do(ctx, d.Ceph, account.Secrets(), onCluster(cluster.ID, work))
	}
	switch err := try((*ceph.Link).ProbeFencing); {
	case errors.Is(err, volume.ErrUnauthenticated):
		return []string{"log in"}, nil, nil
	case errors.Is(err, volume.ErrDenied):
		lacks = append(lacks, "change the blocklist")
	case err != nil:
		return nil, nil, err
	}
	for _, name := range pools {
		err := try(func(link *ceph.Link) error {
			pool, err := link.PoolNamed("pool", name, cluster.Namespace)
			if err != nil {
				return err
			}
			return probeWrite(pool)
		})
		// Other errors say nothing about the key, and checkPools reports them.
		if volume.KeyRefused(err) {
			lacks = append(lacks, "write to pool "+name)
		} else if errors.Is(err, volume.ErrUnavailable) {
			silent = append(silent, name)
		}
	}
	return lacks, silent, nil
}

// probeWrite returns ErrDenied unless the key may write to the pool. It changes nothing, as its comparison fails.
func probeWrite(p *ceph.Pool) error {
	return volume.IgnoreConflict(omap.Of(p, "palisade.probe").Swap("probe", "never set", ""))
}
