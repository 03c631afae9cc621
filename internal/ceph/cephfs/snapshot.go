package cephfs

import (
	"errors"
	"syscall"
	"time"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshots lists the names of the subvolume's snapshots.
func (s Subvolume) Snapshots() ([]string, error) {
	names, err := ask(s.Manager, "list the snapshots of "+s.String(), func(admin *fsadmin.FSAdmin) ([]string, error) {
		return admin.ListSubVolumeSnapshots(s.fs.Name, s.Group, s.Name)
	})
	return names, asNotFound(err)
}

// TakeSnapshot takes a snapshot, unless one has that name.
func (s Subvolume) TakeSnapshot(name string) error {
	err := s.do("snapshot "+s.String(), func(admin *fsadmin.FSAdmin) error {
		return admin.CreateSubVolumeSnapshot(s.fs.Name, s.Group, s.Name, name)
	})
	switch ceph.ErrnoOf(err) {
	case syscall.EEXIST:
		return nil
	case syscall.EMLINK:
		return volume.ErrExhausted.Errorf("%s has as many snapshots as Ceph's mds_max_snaps_per_dir allows: "+
			"delete some", s)
	case syscall.EPERM: // a key without caps gets EACCES
		return volume.ErrRefused.Errorf(
			`filesystem %[1]s takes no snapshots: run "ceph fs set %[1]s allow_new_snaps true"`, s.fs.Name)
	default:
		return asNotFound(err)
	}
}

// SnapshotTime returns when a snapshot was taken.
func (s Subvolume) SnapshotTime(name string) (time.Time, error) {
	info, err := ask(s.Manager, "read a snapshot of "+s.String(),
		func(admin *fsadmin.FSAdmin) (*fsadmin.SubVolumeSnapshotInfo, error) {
			return admin.SubVolumeSnapshotInfo(s.fs.Name, s.Group, s.Name, name)
		})
	if err != nil {
		return time.Time{}, asNotFound(err)
	}
	return info.CreatedAt.Time, nil
}

// RemoveSnapshot removes a snapshot if it exists. It gives ErrBusy while the manager copies from it.
func (s Subvolume) RemoveSnapshot(name string) error {
	err := s.do("remove a snapshot of "+s.String(), func(admin *fsadmin.FSAdmin) error {
		return admin.RemoveSubVolumeSnapshot(s.fs.Name, s.Group, s.Name, name)
	})
	if errors.Is(err, syscall.EAGAIN) {
		return volume.ErrBusy.Errorf("%w", err)
	}
	return ceph.Ignore(err, syscall.ENOENT)
}

// StartCopy has the manager copy a snapshot into a new subvolume, unless that exists.
// The copy is in the source's group, as go-ceph v0.30 sends that group whichever it is given.
func (s Subvolume) StartCopy(snapshot, target, dataPool string) error {
	err := s.do("copy a snapshot of "+s.String(), func(admin *fsadmin.FSAdmin) error {
		options := &fsadmin.CloneOptions{TargetGroup: s.Group, PoolLayout: dataPool}
		return admin.CloneSubVolumeSnapshot(s.fs.Name, s.Group, s.Name, snapshot, target, options)
	})
	if errors.Is(err, syscall.EAGAIN) { // from Ceph 18 on, it queues no copy while all its copiers are at work
		return volume.ErrBusy.Errorf("%w", err)
	}
	return asNotFound(ceph.Ignore(err, syscall.EEXIST))
}
