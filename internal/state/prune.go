package state

import (
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing"
)

const (
	// keptConnections is how many rows of Controllers stay whatever their age. What a dead controller left on an
	// image is recognised by its row, and without that is refused as a foreign client.
	keptConnections = 256
	// A connection whose row is this old is never used again, as an idle one is closed long before.
	connectionLifetime = time.Hour
)

// Prune drops the rows that nothing else ever removes.
func Prune(s *ceph.Session) error { return errors.Join(pruneConnections(s), pruneRefusals(s)) }

func pruneConnections(s *ceph.Session) error {
	rows, err := Controllers.List(s, "", "", 0)
	if err != nil || len(rows) <= keptConnections {
		return err
	}
	leases, err := Leases.List(s, "", "", 0)
	if err != nil {
		return err
	}
	slices.SortFunc(rows, func(a, b Row[Connection]) int { return b.Value.Since.Compare(a.Value.Since) })
	for _, row := range rows[keptConnections:] {
		// The next owner of a lease needs the row, to recognise what this one left half made.
		owns := func(lease Row[fencing.Lease]) bool { return lease.Value.Owner == row.Value.Address }
		if slices.ContainsFunc(leases, owns) || time.Since(row.Value.Since) < connectionLifetime {
			continue
		}
		if err := Controllers.Drop(s, row); err != nil {
			return err
		}
	}
	return nil
}

func pruneRefusals(s *ceph.Session) error {
	rows, err := Refusals.List(s, "", "", 0)
	for _, row := range rows {
		if err == nil && time.Since(row.Value.Time) > RefusalLifetime {
			err = Refusals.Drop(s, row)
		}
	}
	return err
}
