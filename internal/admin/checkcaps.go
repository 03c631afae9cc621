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
			tried, err := d.probe(ctx, account, cluster, pools)
			for _, pool := range tried.silent {
				d.report(Failure, "pool "+pool+" does not answer", "ceph health detail")
			}
			// Leave those pools out for the next account, which would wait for them again.
			pools = filter(pools, func(pool string) bool { return !slices.Contains(tried.silent, pool) })
			switch {
			case errors.Is(err, ceph.ErrOldLibrados):
				d.report(Warning, fmt.Sprintf("the caps of client.%s cannot be tried: %v", account.User, err), "")
			case err != nil:
				return err
			default:
				// On a node, a key that logs in and is no administrator's is that node's.
				// Elsewhere the command's own key may be a controller's, whatever its name.
				own, _ := d.Ceph.Login(cluster.ID, nil) // it has just been used
				forNodes := d.isForNodes(account.User) && account.User != own.User ||
					slices.Contains(d.NodeUsers, account.User) || d.ThisNode && account.Caps == nil && !tried.refused
				d.add(tried.judge(account, forNodes, pools, needed, cluster.Namespace)...)
			}
		}
		return err
	})
}

// keyTrial is what a key turned out to be allowed.
type keyTrial struct {
	refused                      bool
	listsEntries, removesEntries bool
	// closed are the pools that it may not write to, and silent those that gave no answer.
	closed, silent []string
}

// judge takes the pools that answered, and all that the key needs.
func (t keyTrial) judge(account ceph.Account, forNodes bool, pools, needed []string, namespace string) []Finding {
	mended, fences := withDriverCaps(account, needed, namespace), t.removesEntries
	if forNodes && !t.removesEntries { // otherwise the controllers may have it too, and a fix must not weaken it
		mended = withNodeCaps(account, needed, namespace)
		// Adding an entry cannot be tried, as it would change the list. So go by the caps, where they can be read.
		mayAdd := account.Caps == nil || mended.Caps["mon"] == account.Caps["mon"]
		fences = t.listsEntries && mayAdd
	}
	var lacks []string
	if t.refused {
		lacks = append(lacks, "log in")
	} else if !fences {
		lacks = append(lacks, "change the blocklist")
	}
	for _, pool := range t.closed {
		lacks = append(lacks, "write to pool "+pool)
	}
	works := fmt.Sprintf("client.%s can fence, and write to %s", account.User, strings.Join(pools, ", "))
	switch {
	case len(lacks) > 0:
		missing := missingCaps(account, mended, lacks)
		if !forNodes && !fences && t.listsEntries {
			missing.Message += " (if it is only for nodes, give --this-node or --node-user)"
		}
		return []Finding{missing}
	case !forNodes:
		return []Finding{finding(OK, works, "")}
	case t.removesEntries:
		return []Finding{finding(OK, works, ""), strongNodeKey("the nodes' key, of client." + account.User + ",")}
	}
	return []Finding{finding(OK, works+", and cannot remove a blocklist entry", "")}
}

func missingCaps(account, mended ceph.Account, lacks []string) Finding {
	message := fmt.Sprintf("client.%s cannot %s", account.User, strings.Join(lacks, ", or "))
	if account.Caps == nil {
		message += " (the fix replaces its caps, so add any others that it needs)"
	}
	return finding(Failure, message, fmt.Sprintf("ceph auth caps client.%s %s", account.User, capsArguments(mended)))
}

func isDriversUser(user string) bool { return strings.HasPrefix(user, "palisade") }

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
			d.report(Failure, "client."+user+" does not exist", d.setupFor(user))
		}
	}
	return filter(accounts, func(a ceph.Account) bool {
		byDefault := len(d.Users) == 0 && isDriversUser(a.User)
		return a.User == login.User || slices.Contains(d.Users, a.User) || byDefault
	}), nil
}

// setupFor returns the command that makes a missing user.
func (d *Doctor) setupFor(user string) string {
	if d.isForNodes(user) {
		return "palisade setup --node-user " + user
	}
	return "palisade setup --user " + user
}

// probe tries what the account is allowed to do.
func (d *Doctor) probe(
	ctx context.Context, account ceph.Account, cluster ceph.Cluster, pools []string,
) (tried keyTrial, _ error) {
	try := func(work func(*ceph.Link) error) error {
		ctx, cancel := context.WithTimeout(ctx, d.Timeout)
		defer cancel()
		return ceph.Do(ctx, d.Ceph, account.Secrets(), onCluster(cluster.ID, work))
	}
	err := try(func(link *ceph.Link) error {
		_, err := link.Blocklist()
		return err
	})
	tried.listsEntries = err == nil
	if tried.listsEntries {
		err = try((*ceph.Link).ProbeFencing)
	}
	switch {
	case errors.Is(err, volume.ErrUnauthenticated):
		return keyTrial{refused: true}, nil
	case err != nil && !errors.Is(err, volume.ErrDenied):
		return keyTrial{}, err
	}
	tried.removesEntries = err == nil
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
			tried.closed = append(tried.closed, name)
		} else if errors.Is(err, volume.ErrUnavailable) {
			tried.silent = append(tried.silent, name)
		}
	}
	return tried, nil
}

// probeWrite returns ErrDenied unless the key may write to the pool. It changes nothing, as its comparison fails.
func probeWrite(p *ceph.Pool) error {
	return volume.IgnoreConflict(omap.Of(p, "palisade.probe").Swap("probe", "never set", ""))
}
