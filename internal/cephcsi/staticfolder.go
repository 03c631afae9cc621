package cephcsi

import (
	"cmp"
	"errors"
	"regexp"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// subvolumePath matches the folder of a subvolume whose name ends in ceph-csi's uuid, or else in Palisade's token.
var subvolumePath = regexp.MustCompile(
	`^/volumes/[^/]+/[^/]*?(?:(` + uuidPattern + `)|-([0-9a-f]{12}))/` + uuidPattern + `$`)

// findFolder resolves a static PV on CephFS. All PVs of one folder get one record, which is the volume's own where
// the folder is a subvolume of ceph-csi's or of Palisade's.
func findFolder(s *ceph.Session, static Static) (*Volume, error) {
	fs, err := openFilesystem(s, static)
	if err != nil {
		return nil, err
	}
	pool, err := fs.RecordPool()
	if err != nil {
		return nil, err
	}
	if v, err := findSubvolumeAt(pool, static); v != nil || err != nil {
		return v, err
	}
	spec := inheritedSpec(fs.Name, cmp.Or(strings.TrimPrefix(static.Path, "/"), "."))
	spec.Subvolume.Path = static.Path
	return &Volume{Volume: aliased(pool, tokenOf(static.Path), static.Handle), folder: &spec}, nil
}

func openFilesystem(s *ceph.Session, static Static) (*cephfs.Filesystem, error) {
	link, err := s.LinkFor(volume.CephFS, static.Cluster)
	switch {
	case err != nil:
		return nil, err
	case static.Filesystem == "":
		return cephfs.Default(link)
	}
	return cephfs.Named(link, "fsName", static.Filesystem)
}

func aliased(pool *ceph.Pool, token, handle string) *state.Volume {
	v := state.At(pool.Link.Session(), pool, token)
	v.Alias = handle
	return v
}

// findSubvolumeAt returns the provisioned volume whose folder the static PV names, or nil.
func findSubvolumeAt(pool *ceph.Pool, static Static) (*Volume, error) {
	parts := subvolumePath.FindStringSubmatch(static.Path)
	if parts == nil {
		return nil, nil
	}
	uuid, ownToken := parts[1], parts[2]
	v := &Volume{Volume: aliased(pool, cmp.Or(ownToken, tokenOf(uuid)), static.Handle)}
	rec, err := v.Load()
	switch {
	case err == nil && rec.Spec.Subvolume.Path == static.Path:
		return v, nil
	case !errors.Is(err, volume.ErrNotFound) || uuid == "":
		return nil, volume.IgnoreNotFound(err)
	}
	entry, err := volumeJournal.read(pool, Handle{UUID: uuid})
	if err != nil || entry.Name == "" {
		return nil, err
	}
	spec, err := entry.describeSubvolume()
	if err != nil || spec.Subvolume.Path != static.Path {
		return nil, volume.IgnoreNotFound(err)
	}
	v.folder = &spec
	return v, nil
}
