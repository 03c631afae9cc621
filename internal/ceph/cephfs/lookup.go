package cephfs

import (
	"errors"
	"slices"
	"strings"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// WithID opens the filesystem of that fscid. ErrNotFound means that the monitors show this key none.
func WithID(link *ceph.Link, id int64) (*Filesystem, error) {
	all, err := List(link)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(all, func(fs *Filesystem) bool { return fs.ID == id }); i >= 0 {
		return all[i], nil
	}
	return nil, volume.ErrNotFound.Errorf("cluster %q shows client.%s no filesystem with the id %d",
		link.Cluster().ID, link.Login().User, id)
}

// Default opens the filesystem that a client gets if it names none.
func Default(link *ceph.Link) (*Filesystem, error) {
	dump, err := ceph.Query[struct {
		ID int64 `json:"default_fscid"`
	}](link, "fs dump")
	if err != nil {
		return nil, err
	}
	fs, err := WithID(link, dump.ID)
	if errors.Is(err, volume.ErrNotFound) {
		return nil, volume.ErrInvalid.Errorf("fsName is required: cluster %q shows client.%s no default filesystem",
			link.Cluster().ID, link.Login().User)
	}
	return fs, err
}

// Find returns the subvolume of that name, from the likely group or else from any other.
// It also finds one of which only snapshots are left.
func (m Manager) Find(likely, name string) (Subvolume, error) {
	subvolume := m.Subvolume(likely, name)
	_, missing := subvolume.Snapshots()
	if !errors.Is(missing, volume.ErrNotFound) {
		return subvolume, missing
	}
	groups, err := ask(m, "list the subvolume groups", func(admin *fsadmin.FSAdmin) ([]string, error) {
		return admin.ListSubVolumeGroups(m.fs.Name)
	})
	if err != nil {
		return subvolume, err
	}
	for _, group := range groups {
		if group == likely || strings.HasPrefix(group, "_") { // those are the manager's own folders
			continue
		}
		other := m.Subvolume(group, name)
		if _, err := other.Snapshots(); !errors.Is(err, volume.ErrNotFound) {
			return other, err
		}
	}
	return subvolume, volume.ErrNotFound.Errorf("%s is in no subvolume group", subvolume)
}
