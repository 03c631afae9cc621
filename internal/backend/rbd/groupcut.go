package rbd

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

const resumeTimeout = 10 * time.Second

// member is a volume that is about to be snapshotted with others.
type member struct {
	rbd.Member
	volume *state.Volume
	// before is the record from which it was decided how to stop the volume's writers.
	before *record.Record
	// paused are the writers that do not lend the lock, so their nodes are asked to pause them.
	paused  []record.Holder
	planned volume.Snapshot
}

// cut takes the snapshots while no member can be written to, and marks the row ready once that is proved.
// It returns the row as it last stored it.
func (g *Groups) cut(
	s *ceph.Session, row groupRow, volumes []*state.Volume, class volume.SnapshotClass,
) (groupRow, error) {
	id := idOf(row).String()
	var members []member
	for _, v := range volumes {
		wanted := volume.Snapshot{Name: id, Group: id, RBDName: volume.CephName(class.NamePrefix, row.Value.Name)}
		m, err := g.prepareMember(v, wanted)
		if err != nil {
			return row, err
		}
		members = append(members, m)
	}
	failpoint.Reach("group.planned")
	err := snapshotAtRest(s, members, row.Value.Token)
	for _, m := range members {
		err = cmp.Or(err, g.snapshots.book.ReclaimIfDeleted(m.volume, m.planned))
	}
	if err != nil {
		return row, err
	}
	for _, m := range members {
		after, err := m.volume.Load()
		if err != nil {
			return row, err
		}
		holdersChanged := after.Epoch != m.before.Epoch || !reflect.DeepEqual(after.Holders, m.before.Holders)
		if holdersChanged || after.Content != m.planned.Content {
			return row, volume.ErrBusy.Errorf("volume %s was attached, formatted or detached "+
				"during the group snapshot: try again", after.Spec)
		}
	}
	ready := row.Value
	ready.State, ready.Created = volume.SnapshotReady, time.Now().UTC()
	stored, err := state.Groups.Replace(s, row, ready)
	if err != nil {
		return row, err
	}
	failpoint.Reach("group.recorded")
	return stored, nil
}

func (g *Groups) prepareMember(v *state.Volume, wanted volume.Snapshot) (m member, err error) {
	m.volume = v
	if _, _, err := catchUp(v); err != nil {
		return m, err
	}
	var users []entity.User
	if m.before, users, err = g.config.Fencer.ClearForPause(v); err != nil {
		return m, err
	}
	if err := m.chooseStop(users); err != nil {
		return m, err
	}
	maintenance, err := v.Maintenance()
	if err != nil {
		return m, err
	}
	wanted.Source = v.Alias
	m.planned, err = g.snapshots.plan(v, wanted)
	m.Image, m.Snapshot = v.ImageOn(maintenance), m.planned.RBDName
	return m, err
}

// chooseStop finds a way to stop each writer: krbd by borrowing its lock, and fuse by asking its node.
func (m *member) chooseStop(users []entity.User) error {
	for _, holder := range m.before.Holders {
		switch {
		case holder.Client == nil || !holder.Writes():
		case !slices.ContainsFunc(users, func(u entity.User) bool { return u.Kernel && holder.Uses(u.Address) }):
			m.paused = append(m.paused, holder)
		case m.before.Spec.Shared:
			return volume.ErrRefused.Errorf("volume %s is ReadWriteMany and mapped with krbd on node %q, "+
				"so it has no lock by which to pause it: stop its pods first, or use mounter: fuse",
				m.before.Spec, holder.Node)
		default:
			m.Hold = true
		}
	}
	return nil
}

func snapshotAtRest(s *ceph.Session, members []member, token string) error {
	ctx := s.Context()
	var images []rbd.Member
	var pauses, resumes []noderequest.Request
	for _, m := range members {
		images = append(images, m.Member)
		for _, holder := range m.paused {
			pauses = append(pauses, noderequest.To(holder, noderequest.Pause, token))
			resumes = append(resumes, noderequest.To(holder, noderequest.Resume, token))
		}
	}
	err := noderequest.Ask(ctx, s.Client(), pauses)
	if err == nil {
		failpoint.Reach("group.paused")
		err = rbd.TakeSnapshotsTogether(ctx, images)
		failpoint.Reach("group.taken")
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resumeTimeout)
	defer cancel()
	return cmp.Or(err, noderequest.Ask(ctx, s.Client(), resumes))
}
