package rbd

/*
#include <rbd/librbd.h>
*/
import "C"

import (
	"syscall"
	"time"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Snapshots are the snapshots of an image.
type Snapshots Image

// Snapshot is an RBD snapshot.
type Snapshot struct {
	Name    string
	Size    int64
	Created time.Time
}

// Take makes the snapshot unless it exists, and describes it.
func (s Snapshots) Take(name string) (Snapshot, error) {
	err := Image(s).changing("snapshot", func(image *librbd.Image) error {
		_, err := image.CreateSnapshot(name)
		return ceph.Ignore(err, syscall.EEXIST)
	})
	if err != nil {
		return Snapshot{}, err
	}
	return s.Get(name)
}

// Get describes one of an image's snapshots. One that is not there gives ErrNotFound.
func (s Snapshots) Get(name string) (Snapshot, error) {
	return reading(Image(s), "read snapshot "+name+" of", func(image *librbd.Image) (Snapshot, error) {
		// Nothing refreshes an image that is open read-only, so go-ceph's count and listing agree.
		all, err := image.GetSnapshotNames()
		if err != nil {
			return Snapshot{}, err
		}
		for _, each := range all {
			if each.Name == name {
				stamp, err := image.GetSnapTimestamp(each.Id)
				created := time.Unix(stamp.Sec, stamp.Nsec).UTC()
				return Snapshot{Name: name, Size: int64(each.Size), Created: created}, err
			}
		}
		return Snapshot{}, volume.ErrNotFound.Errorf("no such snapshot")
	})
}

// SnapshotEntry is a snapshot in an image's list.
type SnapshotEntry struct {
	// Name is the one that it was made with, even if it is in the trash.
	Name string
	// Trashed snapshots are in RBD's own trash. Librbd's first step in removing one is to move it there.
	Trashed bool
	// Mirroring snapshots are rbd-mirror's, and go with their image.
	Mirroring bool

	id        uint64
	protected bool
}

// List lists an image's snapshots from the oldest on.
func (s Snapshots) List() ([]SnapshotEntry, error) {
	return reading(Image(s), "list the snapshots of", func(image *librbd.Image) (entries []SnapshotEntry, _ error) {
		all, err := image.GetSnapshotNames()
		if err != nil {
			return nil, err
		}
		for _, each := range all {
			entry := SnapshotEntry{Name: each.Name, id: each.Id}
			kind, err := image.GetSnapNamespaceType(each.Id)
			switch {
			case err != nil:
			case kind == librbd.SnapNamespaceTypeUser:
				entry.protected, err = image.GetSnapshot(each.Name).IsProtected()
			case kind == librbd.SnapNamespaceTypeTrash:
				entry.Trashed = true
				entry.Name, err = image.GetSnapTrashNamespace(each.Id)
			default:
				entry.Mirroring = kind == C.RBD_SNAP_NAMESPACE_TYPE_MIRROR
			}
			if err != nil {
				return nil, err
			}
			entries = append(entries, entry)
		}
		return entries, nil
	})
}

// Remove removes a snapshot, or what an interrupted removal left of it. One that is gone is no error.
func (s Snapshots) Remove(name string) error {
	verb := "remove snapshot " + name + " of"
	found := true
	err := Image(s).changing(verb, func(image *librbd.Image) error {
		err := image.GetSnapshot(name).Remove()
		found = ceph.ErrnoOf(err) != syscall.ENOENT
		return ceph.Ignore(err, syscall.ENOENT)
	})
	if found || err != nil {
		return err
	}
	snapshots, err := s.List()
	for _, each := range snapshots {
		if err != nil || !each.Trashed || each.Name != name {
			continue
		}
		remove := func(image C.rbd_image_t) error {
			return ceph.Ignore(ceph.Result(C.rbd_snap_remove_by_id(image, C.uint64_t(each.id))), syscall.ENOENT)
		}
		err = Image(s).call(verb, func() error { return Image(s).withHandle(remove) })
	}
	return err
}
