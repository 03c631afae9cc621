package state

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// PruneFences stamps each new proof that a fenced client is gone, and lifts the fences that are due.
func PruneFences(s *ceph.Session) error {
	rows, boots, err := ReadLedger(s)
	errs := []error{err}
	due := fencesByCluster{}
	for _, row := range rows {
		switch {
		case row.Err != nil: // a FenceRestorer reports it
		case row.Value.Due(time.Now()):
			due.add(row.Value)
		default:
			errs = append(errs, stampProof(s, row, boots))
		}
	}
	return errors.Join(append(errs, due.inEachCluster(s, pruneIn))...)
}

func pruneIn(s *ceph.Session, cluster string, due []Fence) error {
	if _, err := s.Link(cluster); err != nil {
		return err
	}
	var errs []error
	for _, entry := range due {
		needed, err := entry.Needed(s)
		if err != nil || needed {
			errs = append(errs, err)
			continue
		}
		if err := entry.Lift(s); err != nil {
			// The key or the cluster is at fault, so the other entries would fail too.
			return errors.Join(append(errs, fmt.Errorf("lift the fence of client %s: %w", entry.Address, err))...)
		}
		slog.Info("pruned a fence", "client", entry.Address, "node", entry.Node, "volume", entry.Volume,
			"proof", entry.Proof, "since", entry.ProofSeen)
	}
	return errors.Join(errs...)
}

// Needed reports whether the fence must stay because its volume still has a trace of the client. If the record names
// the client, the fence is not confirmed yet. If the client left a lock, that is broken only while the client is
// blocklisted, and would count as a foreign client's afterwards.
func (f Fence) Needed(s *ceph.Session) (bool, error) {
	if f.VolumeID == "" {
		return false, nil
	}
	needed, err := f.leftOnVolume(s)
	switch {
	case errors.Is(err, volume.ErrNotFound):
		return false, nil
	case err != nil:
		return true, fmt.Errorf("the fence of client %s stays, as volume %s cannot be read: %w",
			f.Address, f.Volume, err)
	}
	return needed, nil
}

func (f Fence) leftOnVolume(s *ceph.Session) (bool, error) {
	id, err := volume.ParseID(f.VolumeID)
	if err != nil {
		return false, err
	}
	v, rec, err := Lookup(s, id)
	if rec == nil {
		return false, err
	}
	if slices.ContainsFunc(rec.Holders, func(h record.Holder) bool { return h.Uses(f.Address) }) ||
		slices.ContainsFunc(rec.PendingFences, func(t record.Target) bool { return t.Address == f.Address }) {
		return true, nil
	}
	users, err := v.Users()
	return slices.ContainsFunc(users, func(u entity.User) bool { return u.Address == f.Address }), err
}

// Lift takes a client off the blocklist and out of the ledger.
// It unblocks first, so that a key which may not do that leaves the ledger as it was.
func (f Fence) Lift(s *ceph.Session) error {
	link, err := s.Link(f.Cluster)
	if err != nil {
		return err
	}
	if err := link.Unblock(f.Address); err != nil {
		return err
	}
	// No compare-and-swap: the row may have gained a proof since it was read, and is still about the same client.
	if err := Ledger.Remove(s, ClientKey(f.Cluster, f.Address)); err != nil {
		return err
	}
	return link.Unblock(f.Address) // a controller may have put it back from the ledger in between
}
