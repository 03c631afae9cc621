package catalog

import (
	"errors"
	"log/slog"
	"strings"
	"sync"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Page is a part of a listing: what follows the id After, and at most Size entries unless that is 0.
type Page struct {
	After string
	Size  int
}

// walk calls visit with the table's keys on a page, and returns the token of the next page, if there is one.
func walk(
	s *ceph.Session, table state.Table[state.Listed], prefix string, page Page,
	visit func(key string) (listed bool, err error),
) (string, error) {
	for count := 0; ; {
		limit := 0
		if page.Size > 0 {
			limit = page.Size - count + 1 // the extra row shows whether there is a next page
		}
		rows, err := table.List(s, prefix, page.After, limit)
		if err != nil {
			return "", err
		}
		for _, row := range rows {
			if page.Size > 0 && count == page.Size {
				return page.After, nil
			}
			listed, err := visit(row.Key)
			if err = volume.IgnoreNotFound(err); err != nil {
				return "", err
			}
			page.After = row.Key
			if listed {
				count++
			}
		}
		if limit == 0 || len(rows) < limit {
			return "", nil
		}
	}
}

// Entry is one volume in a listing. Err is set in place of Record where that cannot be read.
type Entry struct {
	Handle string
	Volume *state.Volume
	Record *record.Record
	Err    error
	// Nodes is set only with Err. It lists the volume's holders according to the table Holdings.
	Nodes []string
}

// EachVolume calls visit with the volumes on a page, and returns the token of the next page.
func EachVolume(s *ceph.Session, page Page, visit func(Entry) error) (string, error) {
	survey := NewSurvey(s)
	holdings := sync.OnceValues(func() (map[string][]string, error) { return holdersByHandle(s) })
	return walk(s, state.Volumes, "", page, func(handle string) (bool, error) {
		entry := Entry{Handle: handle}
		problem, err := survey.Try(handle, func() (err error) {
			entry.Volume, entry.Record, err = Read(s, handle)
			return err
		})
		switch {
		case err != nil:
			return false, err
		case errors.Is(problem, ceph.ErrUnknownCluster):
			slog.Debug("not listing a volume of a cluster that is not in the cluster file", "volume", handle)
			return false, nil
		case problem != nil:
			slog.Warn("a listed volume cannot be read", "volume", handle, "error", problem)
			nodes, err := holdings()
			if err != nil {
				return false, err
			}
			return true, visit(Entry{Handle: handle, Err: problem, Nodes: nodes[handle]})
		}
		return true, visit(entry)
	})
}

func holdersByHandle(s *ceph.Session) (map[string][]string, error) {
	rows, err := state.Holdings.List(s, "", "", 0)
	nodes := map[string][]string{}
	for _, row := range rows {
		node, handle, _ := strings.Cut(row.Key, "/")
		nodes[handle] = append(nodes[handle], node)
	}
	return nodes, err
}

// Snapshots returns the snapshots on a page, of one volume if source is set, and the token of the next page.
func Snapshots(s *ceph.Session, source string, page Page) (snapshots []backend.Snapshot, next string, err error) {
	var prefix string
	if source != "" {
		id, err := volume.ParseID(source)
		if err != nil {
			return inheritedSnapshots(s, source, page)
		}
		prefix = volume.SnapshotID{Volume: id}.String()
	}
	survey := NewSurvey(s)
	next, err = walk(s, state.Snapshots, prefix, page, func(id string) (bool, error) {
		var snapshot backend.Snapshot
		problem, err := survey.Try(id, func() (err error) {
			snapshot, err = ReadSnapshot(s, id)
			return err
		})
		switch {
		case err != nil, errors.Is(problem, ceph.ErrUnknownCluster):
			return false, err
		case problem != nil && source != "": // an empty list would say that the volume has none
			return false, problem
		case problem != nil:
			slog.Warn("not listing a snapshot that cannot be read", "snapshot", id, "error", problem)
			return false, nil
		}
		snapshots = append(snapshots, snapshot)
		return true, nil
	})
	return snapshots, next, err
}

// inheritedSnapshots is Snapshots for a handle that is not Palisade's. Those that ceph-csi took come first.
func inheritedSnapshots(
	s *ceph.Session, source string, page Page,
) (snapshots []backend.Snapshot, next string, err error) {
	v, err := cephcsi.Find(s, source, nil)
	if err != nil {
		return nil, "", volume.IgnoreNotFound(err)
	}
	ids, err := v.SnapshotHandles()
	if err != nil {
		return nil, "", err
	}
	rows, err := state.Snapshots.List(s, volume.SnapshotID{Volume: v.ID}.String(), "", 0)
	if err != nil {
		return nil, "", err
	}
	for _, row := range rows {
		ids = append(ids, row.Key)
	}
	for _, id := range ids {
		if id <= page.After {
			continue
		}
		if page.Size > 0 && len(snapshots) == page.Size {
			return snapshots, page.After, nil
		}
		snapshot, err := ReadSnapshot(s, id)
		if err == nil && snapshot.Alias != "" {
			// Add it to the table, so that the listing of all snapshots shows whatever a listing by source has shown.
			err = state.Snapshots.Put(s, id, state.Listed{})
		}
		if err == nil {
			snapshot.Source = source
			snapshots = append(snapshots, snapshot)
		} else if !errors.Is(err, volume.ErrNotFound) {
			return nil, "", err
		}
		page.After = id
	}
	return snapshots, "", nil
}
