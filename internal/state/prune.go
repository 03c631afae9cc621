package state

import (
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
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
	claims, err := Claims.List(s, "", "", 0)
	if err != nil {
		return err
	}
	slices.SortFunc(rows, func(a, b Row[Connection]) int { return b.Value.Since.Compare(a.Value.Since) })
	for _, row := range rows[keptConnections:] {
		// The next owner of a claim needs the row, to recognise what this one left half made.
		claimed := slices.ContainsFunc(claims, func(claim Row[Connection]) bool { return claim.Value.Address == row.Value.Address })
		if claimed || time.Since(row.Value.Since) < connectionLifetime {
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
