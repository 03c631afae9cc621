package state

import (
	"errors"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Note writes a client to the ledger. The first entry for an address stands.
func (v *Volume) Note(target record.Target, volumeName string) error {
	entry := Fence{Target: target, Cluster: v.ID.Cluster, Volume: volumeName, Time: time.Now().UTC()}
	if v.ID.Image != "" {
		entry.VolumeID = v.ID.String()
	}
	_, err := Ledger.Replace(v.Session, Row[Fence]{Key: ClientKey(v.ID.Cluster, target.Address)}, entry)
	return volume.IgnoreConflict(err)
}

// BlocklistStatus reads what the blocklist says about a client.
func (v *Volume) BlocklistStatus(address entity.Address) (record.BlocklistStatus, error) {
	blocklist, err := v.Pool.Link.Blocklist()
	return record.StatusIn(blocklist, address, time.Now()), err
}

// HostEntry returns the blocklist entry that covers every client of a host, or "".
func (v *Volume) HostEntry(host string) (string, error) { return v.Pool.Link.HostEntry(host) }

// Block adds a client to the blocklist.
func (v *Volume) Block(address entity.Address) error { return v.Pool.Link.Block(address) }

// Unblock takes a client off the blocklist.
func (v *Volume) Unblock(address entity.Address) error { return v.Pool.Link.Unblock(address) }

// AwaitLatestMap waits for the OSD map that has the blocklist as it is now.
func (v *Volume) AwaitLatestMap() error { return v.Pool.Link.AwaitLatestMap() }

// RestoreFences puts back on the blocklist each client in the ledger that is missing from it.
// It leaves out those that are due, as another controller may be pruning them.
func RestoreFences(s *ceph.Session) error {
	rows, err := Ledger.List(s, "", "", 0)
	errs := []error{err}
	var fences []Fence
	for _, row := range rows {
		errs = append(errs, row.Err)
		if row.Err == nil && !row.Value.Due(time.Now()) {
			fences = append(fences, row.Value)
		}
	}
	return errors.Join(append(errs, inEachCluster(s, fences, restoreIn))...)
}

// inEachCluster gives each cluster's fences a session, so that one cluster's outage does not hold up the others.
func inEachCluster(s *ceph.Session, fences []Fence, work func(*ceph.Session, string, []Fence) error) error {
	byCluster := map[string][]Fence{}
	for _, entry := range fences {
		byCluster[entry.Cluster] = append(byCluster[entry.Cluster], entry)
	}
	results := make(chan error, len(byCluster))
	for cluster, fences := range byCluster {
		go func() {
			results <- ceph.Do(s.Context(), s.Client(), nil, func(s *ceph.Session) error {
				return work(s, cluster, fences)
			})
		}()
	}
	var errs []error
	for range byCluster {
		errs = append(errs, <-results)
	}
	return errors.Join(errs...)
}

func restoreIn(s *ceph.Session, cluster string, fences []Fence) error {
	link, err := s.Link(cluster)
	if err != nil {
		return err
	}
	blocklist, err := link.Blocklist()
	if err != nil {
		return err
	}
	// Sent together, a hundred entries take no longer than one.
	var group errgroup.Group
	group.SetLimit(100)
	var proved []Fence
	for _, entry := range fences {
		if record.StatusIn(blocklist, entry.Address, time.Now()) == record.Unlisted {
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
