package cephfs

import (
	"errors"
	"fmt"
	"syscall"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Manager makes and changes a filesystem's subvolumes, through the manager's module volumes.
type Manager struct{ fs *Filesystem }

// Manager refuses at once if a daemon is missing for which its calls would wait.
func (f *Filesystem) Manager() (Manager, error) {
	if err := f.CheckServing(); err != nil {
		return Manager{}, err
	}
	status, err := ceph.Query[struct{ Available bool }](f.Link, "mgr stat")
	if err == nil && !status.Available {
		err = volume.ErrUnavailable.Errorf(`%s has no active manager, which CephFS volumes need: see "ceph status"`,
			f.Link.Cluster())
	}
	return Manager{f}, err
}

func ask[T any](m Manager, doing string, call func(*fsadmin.FSAdmin) (T, error)) (T, error) {
	return ceph.AskManager(m.fs.Link, doing, func(conn *rados.Conn) (T, error) {
		return call(fsadmin.NewFromConn(conn))
	})
}

func (m Manager) do(doing string, call func(*fsadmin.FSAdmin) error) error {
	_, err := ask(m, doing, func(admin *fsadmin.FSAdmin) (struct{}, error) { return struct{}{}, call(admin) })
	return err
}

// Subvolumes lists the names of a group's subvolumes. A group that does not exist has none.
func (m Manager) Subvolumes(group string) ([]string, error) {
	names, err := ask(m, "list the subvolumes of group "+group, func(admin *fsadmin.FSAdmin) ([]string, error) {
		return admin.ListSubVolumes(m.fs.Name, group)
	})
	return names, ceph.Ignore(err, syscall.ENOENT)
}

// Probe returns why the manager does not serve this key, or nil.
func (m Manager) Probe() error {
	return m.do("list the subvolume groups", func(admin *fsadmin.FSAdmin) error {
		_, err := admin.ListSubVolumeGroups(m.fs.Name)
		return err
	})
}

// Subvolume is one subvolume, which need not exist. ErrNotFound means that it, or the snapshot asked for, does not.
type Subvolume struct {
	Manager
	Group, Name string
}

// Subvolume returns the subvolume of that name.
func (m Manager) Subvolume(group, name string) Subvolume { return Subvolume{m, group, name} }

func (s Subvolume) String() string { return "subvolume " + s.fs.Name + "/" + s.Name }

func asNotFound(err error) error {
	if errors.Is(err, syscall.ENOENT) {
		return volume.ErrNotFound.Errorf("%w", err)
	}
	return err
}

// Create makes the subvolume, and its group if that is missing. For one that exists it sets the size and mode anew.
func (s Subvolume) Create(size int64, dataPool string) error {
	create := func(admin *fsadmin.FSAdmin) error {
		options := &fsadmin.SubVolumeOptions{Size: fsadmin.ByteCount(size), PoolLayout: dataPool}
		return admin.CreateSubVolume(s.fs.Name, s.Group, s.Name, options)
	}
	err := s.do("create "+s.String(), create)
	if !errors.Is(err, syscall.ENOENT) {
		return err
	}
	// Only now: creating a group that exists would reset its mode and data pool.
	err = s.do("create subvolume group "+s.Group, func(admin *fsadmin.FSAdmin) error {
		return admin.CreateSubVolumeGroup(s.fs.Name, s.Group, nil)
	})
	if err != nil {
		return err
	}
	return s.do("create "+s.String(), create)
}

// Path returns the folder that has the subvolume's files.
func (s Subvolume) Path() (string, error) {
	path, err := ask(s.Manager, "find "+s.String(), func(admin *fsadmin.FSAdmin) (string, error) {
		return admin.SubVolumePath(s.fs.Name, s.Group, s.Name)
	})
	return path, asNotFound(err)
}

// Info describes a subvolume.
type Info struct {
	Path, DataPool string
	// Quota is 0 where there is none.
	Quota, Used int64
}

// Info may have to wait for the subvolume's clients, which Path never does.
func (s Subvolume) Info() (Info, error) {
	found, err := ask(s.Manager, "read "+s.String(), func(admin *fsadmin.FSAdmin) (*fsadmin.SubVolumeInfo, error) {
		return admin.SubVolumeInfo(s.fs.Name, s.Group, s.Name)
	})
	if err != nil {
		return Info{}, asNotFound(err)
	}
	if found.State == fsadmin.StateSnapRetained {
		return Info{}, volume.ErrNotFound.Errorf("%s was removed, and only its snapshots are left", s)
	}
	quota, _ := found.BytesQuota.(fsadmin.ByteCount)
	return Info{Path: found.Path, DataPool: found.DataPool, Quota: int64(quota), Used: int64(found.BytesUsed)}, nil
}

// SetQuota sets the most bytes that the subvolume may hold.
func (s Subvolume) SetQuota(size int64) error {
	return asNotFound(s.do("set the quota of "+s.String(), func(admin *fsadmin.FSAdmin) error {
		_, err := admin.ResizeSubVolume(s.fs.Name, s.Group, s.Name, fsadmin.ByteCount(size), false)
		return err
	}))
}

// Remove moves the subvolume to the manager's trash, which frees its space in the background.
// One that is gone is no error. One that has snapshots is refused, and one that is being copied into is busy.
func (s Subvolume) Remove() error {
	err := s.do("remove "+s.String(), func(admin *fsadmin.FSAdmin) error {
		return admin.ForceRemoveSubVolume(s.fs.Name, s.Group, s.Name) // a failed clone needs the force
	})
	switch ceph.ErrnoOf(err) {
	case syscall.ENOENT:
		return nil
	case syscall.ENOTEMPTY:
		return volume.ErrRefused.Errorf("%w", err)
	case syscall.EAGAIN:
		return volume.ErrBusy.Errorf("%w", err)
	default:
		return err
	}
}

// ErrCopyFailed is in the error for a clone that has failed, or that somebody has cancelled.
var ErrCopyFailed = errors.New("the manager's copy has failed")

// Copied reports whether a clone has all its data. The manager goes on copying across its own restarts.
func (s Subvolume) Copied() (bool, error) {
	status, err := ask(s.Manager, "follow the copy into "+s.String(),
		func(admin *fsadmin.FSAdmin) (*fsadmin.CloneStatus, error) {
			return admin.CloneStatus(s.fs.Name, s.Group, s.Name)
		})
	if err != nil {
		return false, asNotFound(err)
	}
	switch status.State {
	case fsadmin.CloneComplete:
		return true, nil
	case fsadmin.ClonePending, fsadmin.CloneInProgress:
		return false, nil
	default:
		return false, fmt.Errorf("%w: %s is %s: see the manager's log, and how full the pool is",
			ErrCopyFailed, s, status.State)
	}
}

// CancelCopy stops the copy into a clone.
func (s Subvolume) CancelCopy() error {
	return asNotFound(s.do("cancel the copy into "+s.String(), func(admin *fsadmin.FSAdmin) error {
		return admin.CancelClone(s.fs.Name, s.Group, s.Name)
	}))
}
