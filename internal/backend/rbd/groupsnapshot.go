package rbd

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/keyed"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

var errMemberGone = errors.New("one of its volumes was deleted meanwhile")

// Groups takes and removes group snapshots.
type Groups struct {
	config    Config
	snapshots *snapshotter
	names     keyed.Mutex
}

// Group is a group snapshot that is ready.
type Group struct {
	ID        volume.GroupID
	Created   time.Time
	Snapshots []backend.Snapshot
}

type groupRow = state.Row[state.Group]

func idOf(row groupRow) volume.GroupID { return volume.GroupID{Key: row.Key, Token: row.Value.Token} }

// Create snapshots volumes as they were at one moment, or returns the group that the same call made before.
// An interrupted attempt is discarded and never resumed, as its remaining snapshots would be of a later moment.
func (g *Groups) Create(
	s *ceph.Session, name string, volumes []*state.Volume, class volume.SnapshotClass,
) (Group, error) {
	wanted, err := planGroup(name, volumes, class)
	if err != nil {
		return Group{}, err
	}
	unlock, err := g.names.Lock(s.Context(), name)
	if err != nil {
		return Group{}, err
	}
	defer unlock()
	row, err := state.Groups.Get(s, volume.Digest(name))
	switch {
	case err != nil:
		return Group{}, err
	case row.Value.State == volume.SnapshotReady && !slices.Equal(row.Value.Volumes, wanted.Volumes):
		return Group{}, volume.ErrExists.Errorf("group snapshot %q already exists, of other volumes", name)
	case row.Value.State != volume.SnapshotReady:
		if err := g.discard(s, row); err != nil {
			return Group{}, err
		}
		if row, err = state.Groups.Replace(s, groupRow{Key: row.Key}, wanted); err != nil {
			return Group{}, err
		}
		failpoint.Reach("group.listed")
		row, err = g.cut(s, row, volumes, class)
	}
	if err == nil {
		err = finishGroup(s, row)
	}
	// The caller may already know of a group that is ready, so keep that unless one of its members is gone for good.
	if err != nil && (row.Value.State != volume.SnapshotReady || errors.Is(err, errMemberGone)) {
		discard := func(s *ceph.Session) error { return g.discard(s, row) }
		err = errors.Join(err, s.Regardless(backend.CleanUpTimeout, discard))
	}
	if err != nil {
		return Group{}, err
	}
	return readGroup(s, row)
}

func planGroup(name string, volumes []*state.Volume, class volume.SnapshotClass) (state.Group, error) {
	group := state.Group{Name: name, Token: volume.NewToken(), State: volume.SnapshotCreating}
	for _, v := range volumes {
		if err := class.Allows(v.ID); err != nil {
			return group, err
		}
		if slices.Contains(group.Volumes, v.ID.String()) {
			return group, volume.ErrInvalid.Errorf("source_volume_ids has the image of %s twice",
				cmp.Or(v.Alias, v.ID.String()))
		}
		group.Volumes = append(group.Volumes, v.ID.String())
	}
	slices.Sort(group.Volumes)
	return group, nil
}

// eachMember visits the group's snapshots that have not been deleted, and reports whether each volume had one.
func eachMember(
	s *ceph.Session, row groupRow, visit func(*state.Volume, volume.Snapshot) error,
) (whole bool, err error) {
	whole = true
	for _, text := range row.Value.Volumes {
		id, err := volume.ParseID(text)
		if err != nil {
			return false, err
		}
		v, rec, err := state.Lookup(s, id)
		var snapshot *volume.Snapshot
		if rec != nil {
			snapshot = rec.SnapshotNamed(idOf(row).String(), false)
		}
		if snapshot == nil {
			whole = false
		} else {
			err = visit(v, *snapshot)
		}
		if err != nil {
			return false, err
		}
	}
	return whole, nil
}

// finishGroup makes usable the members of a group that is known to be consistent.
func finishGroup(s *ceph.Session, row groupRow) error {
	whole, err := eachMember(s, row, func(v *state.Volume, snapshot volume.Snapshot) error {
		if snapshot.State == volume.SnapshotCreating {
			taken, err := v.Image().Snapshots().Get(snapshot.RBDName)
			if err == nil {
				_, err = recordSnapshot(v, snapshot.Token, taken)
			}
			if err != nil {
				return err
			}
			failpoint.Reach("group.member")
		}
		return state.Snapshots.Put(s, snapshotID(v, snapshot).String(), state.Listed{})
	})
	if err == nil && !whole {
		return volume.ErrNotFound.Errorf("group snapshot %q: %w", row.Value.Name, errMemberGone)
	}
	return err
}

func findGroup(s *ceph.Session, text string) (groupRow, error) {
	id, err := volume.ParseGroupID(text)
	if err != nil {
		return groupRow{}, err
	}
	row, err := state.Groups.Get(s, id.Key)
	if err == nil && row.Value.Token != id.Token {
		err = noSuchGroup(text)
	}
	return row, err
}

func noSuchGroup(id string) error {
	return volume.ErrNotFound.Errorf("group snapshot %s does not exist", id)
}

// Get returns the group snapshot of that id.
func (*Groups) Get(s *ceph.Session, id string) (Group, error) {
	row, err := findGroup(s, id)
	if err != nil {
		return Group{}, err
	}
	return readGroup(s, row)
}

func readGroup(s *ceph.Session, row groupRow) (Group, error) {
	group := Group{ID: idOf(row), Created: row.Value.Created}
	ready := row.Value.State == volume.SnapshotReady
	whole, err := eachMember(s, row, func(v *state.Volume, snapshot volume.Snapshot) error {
		group.Snapshots = append(group.Snapshots, backend.Snapshot{Snapshot: snapshot, Volume: v})
		ready = ready && snapshot.State == volume.SnapshotReady
		return nil
	})
	if err == nil && (!whole || !ready) {
		err = noSuchGroup(group.ID.String())
	}
	return group, err
}

// CheckMembers refuses a list of snapshot ids that is neither empty nor the group's.
func (g Group) CheckMembers(ids []string) error {
	var own []string
	for _, snapshot := range g.Snapshots {
		own = append(own, snapshot.Handle())
	}
	slices.Sort(own)
	if len(ids) > 0 && !slices.Equal(own, slices.Sorted(slices.Values(ids))) {
		return volume.ErrInvalid.Errorf("snapshot_ids are not those of group snapshot %s: allowed are exactly %v",
			g.ID, own)
	}
	return nil
}

// Delete deletes a group snapshot and its members.
func (g *Groups) Delete(s *ceph.Session, id string, members []string) error {
	row, err := findGroup(s, id)
	if err != nil {
		return volume.IgnoreNotFound(err)
	}
	group, err := readGroup(s, row)
	if err == nil {
		err = group.CheckMembers(members)
	}
	if err := volume.IgnoreNotFound(err); err != nil {
		return err
	}
	return g.discard(s, row)
}

// discard deletes all that an attempt has made, unless another call has completed it meanwhile.
func (g *Groups) discard(s *ceph.Session, row groupRow) error {
	if !row.Exists() {
		return nil
	}
	deleted := row.Value
	deleted.State = volume.SnapshotDeleted
	closed, err := state.Groups.Replace(s, row, deleted)
	if errors.Is(err, volume.ErrConflict) {
		// Another call has completed the attempt, or has discarded it and may have missed members that came later.
		var current groupRow
		current, err = state.Groups.Get(s, row.Key)
		if current.Value.Token == deleted.Token && current.Value.State != volume.SnapshotDeleted {
			return volume.ErrConflict
		}
	}
	if err != nil {
		return err
	}
	_, err = eachMember(s, row, func(v *state.Volume, snapshot volume.Snapshot) error {
		defer failpoint.Reach("deletegroup.member")
		if _, err := backend.MarkSnapshotDeleted(v, snapshot.Token); volume.IgnoreNotFound(err) != nil {
			return err
		}
		g.config.Jobs.Wake()
		return nil
	})
	if err != nil {
		return err
	}
	return state.Groups.Drop(s, closed)
}
