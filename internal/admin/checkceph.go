package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

const dialTimeout = 2 * time.Second

func checkMonitors(ctx context.Context, d *Doctor) error {
	home, err := d.Ceph.Cluster("")
	if err != nil {
		return err
	}
	return d.checkCluster(ctx, home)
}

// checkOtherMonitors goes on after a cluster that fails, as the driver does.
func checkOtherMonitors(ctx context.Context, d *Doctor) error {
	home, homeErr := d.Ceph.Cluster("")
	clusters, err := d.Ceph.Clusters()
	if err := errors.Join(homeErr, err); err != nil {
		return err
	}
	for _, bad := range d.Ceph.BadClusters() {
		d.Report(Warning, bad.Error(), "mend that entry of the cluster file, or take it out")
	}
	for _, cluster := range clusters {
		if cluster.ID == home.ID {
			continue
		}
		reach, cancel := context.WithTimeout(ctx, reachTimeout)
		if err := d.checkCluster(reach, cluster); err != nil {
			d.Report(Failure, err.Error(), "")
			d.unreachable = append(d.unreachable, cluster.ID)
		}
		cancel()
	}
	return nil
}

func (d *Doctor) checkCluster(ctx context.Context, cluster ceph.Cluster) error {
	dialErrs := make([]error, len(cluster.Monitors))
	var dials sync.WaitGroup
	for i, monitor := range cluster.Monitors {
		dials.Go(func() { dialErrs[i] = dial(ctx, monitor) })
	}
	monitors, err := ceph.Run(ctx, d.Ceph, nil, func(s *ceph.Session) (ceph.Monitors, error) {
		link, err := s.Link(cluster.ID)
		if err != nil {
			return ceph.Monitors{}, err
		}
		return link.Monitors()
	})
	dials.Wait()
	for i, dialErr := range dialErrs {
		if dialErr != nil {
			d.Report(Warning, fmt.Sprintf("monitor %s takes no connection: %v", cluster.Monitors[i], dialErr),
				"start it, open the way to it, or take it out of the list of monitors")
		}
	}
	if err != nil {
		return err
	}
	total := count(max(len(monitors.V1), len(monitors.V2)), "monitor")
	addresses := strings.Join(cluster.Monitors, ", ")
	d.Report(OK, fmt.Sprintf("Ceph answers at %s and accepts the key; it has %s", addresses, total), "")
	return nil
}

// dial opens a TCP connection to any of a monitor's addresses.
func dial(ctx context.Context, monitor string) (err error) {
	if strings.HasPrefix(monitor, "[v") {
		monitor = monitor[1 : len(monitor)-1]
	}
	for _, address := range volume.SplitList(monitor) {
		address = strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(address, "v1:"), "v2:"), "/0")
		sockets := []string{address}
		if _, _, err := net.SplitHostPort(address); err != nil {
			sockets = []string{address + ":3300", address + ":6789"}
		}
		for _, socket := range sockets {
			var conn net.Conn
			if conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", socket); err == nil {
				return conn.Close()
			}
		}
	}
	return err
}

// checkState lets the examination go on without the state, as before an installation or with too few caps.
func checkState(ctx context.Context, d *Doctor) error {
	switch err := d.Reach(ctx); volume.KindOf(err) {
	case volume.ErrNotFound:
		d.Report(Warning, err.Error(), "")
	case volume.ErrDenied, volume.ErrUnauthenticated, volume.ErrInvalid:
		d.Report(Failure, err.Error(), "")
	default:
		if d.hasState = err == nil; d.hasState {
			d.Report(OK, "the driver's state is in pool "+d.Ceph.StatePool, "")
		}
		return err
	}
	return nil
}

// poolsInUse returns the pools that the driver needs, by cluster. It reads what it is allowed to.
func (d *Doctor) poolsInUse(ctx context.Context) (map[string][]string, error) {
	home, err := d.Ceph.Cluster("")
	if err != nil {
		return nil, err
	}
	pools := map[string][]string{home.ID: append([]string{d.Ceph.StatePool}, d.Pools...)}
	entries, err := d.allVolumes(ctx)
	for _, e := range entries {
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

func fromCluster[T any](ctx context.Context, a *Admin, cluster string, read func(*ceph.Link) (T, error)) (T, error) {
	return ask(ctx, a, func(s *ceph.Session) (none T, _ error) {
		link, err := s.Link(cluster)
		if err != nil {
			return none, err
		}
		return read(link)
	})
}

func checkPools(ctx context.Context, d *Doctor) error {
	return d.eachCluster(ctx, func(cluster ceph.Cluster, names []string) error {
		pools, err := fromCluster(ctx, d.Admin, cluster.ID, (*ceph.Link).Pools)
		if err != nil {
			return err
		}
		for _, name := range names {
			i := slices.IndexFunc(pools, func(pool ceph.PoolInfo) bool { return pool.Name == name })
			switch {
			case i < 0:
				d.Report(Failure, "pool "+name+" does not exist", "palisade setup --pool "+name)
			case pools[i].Full:
				d.Report(Failure, "pool "+name+" is full or at its quota, so writes wait", `free some space, or raise the quota with "ceph osd pool set-quota"`)
			case pools[i].Erasure && name == d.Ceph.StatePool:
				d.Report(Failure, "the state pool, "+name+", is erasure-coded", "give the driver a replicated --state-pool")
			case !slices.Contains(pools[i].Applications, "rbd"):
				d.Report(Warning, "pool "+name+" is not marked for RBD", "ceph osd pool application enable "+name+" rbd")
			case pools[i].Replicas < 2:
				d.Report(Warning, "pool "+name+" keeps one copy, so a lost disk loses its volumes", "ceph osd pool set "+name+" size 3")
			default:
				d.Report(OK, "pool "+name+" is ready for RBD and has room", "")
			}
		}
		return nil
	})
}

// checkCaps tries each key rather than parse its caps: a driver's key may not even read them.
func checkCaps(ctx context.Context, d *Doctor) error {
	return d.eachCluster(ctx, func(cluster ceph.Cluster, needed []string) error {
		pools := needed
		accounts, err := d.accountsToCheck(ctx, cluster.ID)
		for _, account := range accounts {
			d.accounts = append(d.accounts, checkedAccount{account, cluster.ID, needed})
			lacks, silent, err := d.probe(ctx, account, cluster, pools)
			for _, pool := range silent {
				d.Report(Failure, "pool "+pool+" does not answer", "ceph health detail")
			}
			// The next account need not wait for them too.
			pools = slices.DeleteFunc(slices.Clone(pools), func(p string) bool { return slices.Contains(silent, p) })
			switch {
			case errors.Is(err, ceph.ErrOldLibrados):
				d.Report(Warning, fmt.Sprintf("the caps of client.%s cannot be tried: %v", account.User, err), "")
				continue
			case err != nil:
				return err
			case len(lacks) == 0:
				d.Report(OK, fmt.Sprintf("client.%s can fence, and write to %s", account.User, strings.Join(pools, ", ")), "")
				continue
			}
			message := fmt.Sprintf("client.%s cannot %s", account.User, strings.Join(lacks, ", or "))
			if account.Caps == nil {
				message += " (the fix replaces its caps, so add any others that it needs)"
			}
			caps := capsArguments(withDriverCaps(account, needed, cluster.Namespace))
			d.Report(Failure, message, fmt.Sprintf("ceph auth caps client.%s %s", account.User, caps))
		}
		return err
	})
}

// accountsToCheck returns the user that is logged in and, for an administrator, those named or else those of Palisade.
func (d *Doctor) accountsToCheck(ctx context.Context, cluster string) ([]ceph.Account, error) {
	login, err := d.Ceph.Login(cluster, nil)
	if err != nil {
		return nil, err
	}
	accounts, err := fromCluster(ctx, d.Admin, cluster, (*ceph.Link).Accounts)
	if volume.KeyRefused(err) && !slices.ContainsFunc(d.Users, func(user string) bool { return user != login.User }) {
		return []ceph.Account{{User: login.User, Key: login.Key}}, nil
	}
	for _, user := range d.Users {
		if err == nil && !slices.ContainsFunc(accounts, func(a ceph.Account) bool { return a.User == user }) {
			d.Report(Failure, "client."+user+" does not exist", "palisade setup --user "+user)
		}
	}
	return slices.DeleteFunc(accounts, func(a ceph.Account) bool {
		return a.User != login.User && !slices.Contains(d.Users, a.User) && (len(d.Users) > 0 || !strings.HasPrefix(a.User, "palisade"))
	}), err
}

// probe returns what the account is not allowed to do, and the pools that give no answer.
func (d *Doctor) probe(
	ctx context.Context, account ceph.Account, cluster ceph.Cluster, pools []string,
) (lacks, silent []string, _ error) {
	try := func(work func(*ceph.Link) error) error {
		ctx, cancel := context.WithTimeout(ctx, d.Timeout)
		defer cancel()
		return ceph.Do(ctx, d.Ceph, account.Secrets(), func(s *ceph.Session) error {
			link, err := s.Link(cluster.ID)
			if err != nil {
				return err
			}
			return work(link)
		})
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
		// Any other error is the pool's, not the key's.
		if volume.KeyRefused(err) {
			lacks = append(lacks, "write to pool "+name)
		} else if errors.Is(err, volume.ErrUnavailable) {
			silent = append(silent, name)
		}
	}
	return lacks, silent, nil
}

// probeWrite returns ErrDenied unless the key may write to the pool. Its write is made to fail a comparison.
func probeWrite(p *ceph.Pool) error {
	if err := omap.Of(p, "palisade.probe").Swap("probe", "never set", ""); !errors.Is(err, volume.ErrConflict) {
		return err
	}
	return nil
}
