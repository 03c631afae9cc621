package state

import (
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

// A rebuilt pool or monitor counts afresh, and so could reach a version or an epoch that was seen before.
const trustVersionsFor = 10 * time.Minute

// FenceRestorer puts back on the blocklist each client in the ledger that is missing from it.
// While the ledger and a cluster's OSD map stand still, it reads only their versions.
type FenceRestorer struct {
	// A round that has timed out may still run beside the next.
	latest atomic.Pointer[ledgerCopy]
}

// ledgerCopy is the ledger at one version. Only the values in checkedAt change.
type ledgerCopy struct {
	version    uint64
	read       time.Time
	fences     fencesByCluster
	unreadable error
	// checkedAt has, by cluster, the epoch of the last OSD map that these fences were checked against.
	checkedAt map[string]*atomic.Int64
}

// Restore makes one round.
func (r *FenceRestorer) Restore(s *ceph.Session) error {
	ledger, err := r.current(s)
	if ledger == nil {
		return err
	}
	return errors.Join(err, ledger.unreadable, ledger.fences.inEachCluster(s, ledger.restoreIfChanged))
}

// current may return a part of the ledger with its error.
func (r *FenceRestorer) current(s *ceph.Session) (*ledgerCopy, error) {
	// Each version is read before what it stands for, so a change in between costs only another round.
	version, err := Ledger.Version(s)
	if err != nil {
		return nil, err
	}
	if known := r.latest.Load(); known != nil && known.version == version && time.Since(known.read) < trustVersionsFor {
		return known, nil
	}
	ledger := &ledgerCopy{
		version: version, read: time.Now(), fences: fencesByCluster{}, checkedAt: map[string]*atomic.Int64{},
	}
	rows, err := Ledger.List(s, "", "", 0)
	var unreadable []error
	for _, row := range rows {
		if row.Err != nil {
			unreadable = append(unreadable, row.Err)
		} else {
			ledger.fences.add(row.Value)
		}
	}
	ledger.unreadable = errors.Join(unreadable...)
	for cluster := range ledger.fences {
		ledger.checkedAt[cluster] = &atomic.Int64{}
	}
	if err == nil {
		r.latest.Store(ledger)
	}
	return ledger, err
}

func (c *ledgerCopy) restoreIfChanged(s *ceph.Session, cluster string, fences []Fence) error {
	// A cluster that is gone for good keeps its rows, and must not slow every round.
	if !slices.ContainsFunc(fences, func(entry Fence) bool { return !entry.Due(time.Now()) }) {
		return nil
	}
	link, err := s.Link(cluster)
	if err != nil {
		return err
	}
	epoch, err := link.OSDMapEpoch()
	if err != nil || epoch == c.checkedAt[cluster].Load() {
		return err
	}
	if err := restoreIn(s, link, fences); err != nil {
		return err
	}
	c.checkedAt[cluster].Store(epoch)
	return nil
}

// restoreIn leaves out the fences that are due, as another controller may be pruning them.
func restoreIn(s *ceph.Session, link *ceph.Link, fences []Fence) error {
	blocklist, err := link.Blocklist()
	if err != nil {
		return err
	}
	// Sent together, a hundred entries take no longer than one.
	var group errgroup.Group
	group.SetLimit(100)
	var proved []Fence
	for _, entry := range fences {
		if !entry.Due(time.Now()) && record.StatusIn(blocklist, entry.Address, time.Now()) == record.Unlisted {
			// A fence goes into the ledger before the blocklist, so warn only if it is too old to be under way.
			if time.Since(entry.Time) > 5*time.Second {
				slog.Warn("a fenced client is not on the blocklist: adding it",
					"client", entry.Address, "node", entry.Node, "volume", entry.Volume)
			}
			group.Go(func() error { return link.Block(entry.Address) })
			if !entry.PruneAt().IsZero() {
				proved = append(proved, entry)
			}
		}
	}
	err = group.Wait()
	return errors.Join(err, unblockPruned(s, link, proved))
}

// unblockPruned unblocks the restored clients whose rows were pruned meanwhile, say by a controller with a fast clock.
// With no row in the ledger, nothing else would ever take them off the blocklist.
func unblockPruned(s *ceph.Session, link *ceph.Link, restored []Fence) error {
	var errs []error
	for _, entry := range restored {
		row, err := Ledger.Get(s, ClientKey(entry.Cluster, entry.Address))
		if err == nil && !row.Exists() {
			err = link.Unblock(entry.Address)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

type fencesByCluster map[string][]Fence

func (f fencesByCluster) add(entry Fence) { f[entry.Cluster] = append(f[entry.Cluster], entry) }

// inEachCluster gives each cluster's fences a session, so that one cluster's outage does not hold up the others.
func (f fencesByCluster) inEachCluster(s *ceph.Session, work func(*ceph.Session, string, []Fence) error) error {
	results := make(chan error, len(f))
	for cluster, fences := range f {
		go func() {
			results <- ceph.Do(s.Context(), s.Client(), nil, func(s *ceph.Session) error {
				return work(s, cluster, fences)
			})
		}()
	}
	var errs []error
	for range f {
		errs = append(errs, <-results)
	}
	return errors.Join(errs...)
}
