package cephcsi

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/volume"
)

// journal is one of ceph-csi's two journals. Each has a directory from CSI names to uuids, and an object for each uuid.
type journal struct{ directory, prefix, nameKey, imagePrefix string }

// The journals of a ceph-csi that runs with its default --instanceid.
var (
	volumeJournal   = journal{"csi.volumes.default", "csi.volume.", "csi.volname", "csi-vol-"}
	snapshotJournal = journal{"csi.snaps.default", "csi.snap.", "csi.snapname", "csi-snap-"}
)

// entry is what a journal says about one handle.
type entry struct {
	Handle Handle
	// Pool holds the entry's object, and for RBD the image.
	Pool *ceph.Pool
	// Name is the CSI name. It is empty if the journal has no such entry.
	Name string
	// Image is the image's name. A snapshot is an image too, with one RBD snapshot of that same name.
	// On CephFS it is the name of the subvolume or of its snapshot.
	Image   string
	ImageID string
	// Source is the name of the image that a snapshot was taken of.
	Source string
	// KMS is the encryptionKMSID of a volume that is encrypted: with fscrypt if Fscrypt is set, and else with LUKS.
	KMS              string
	Fscrypt, Grouped bool
	// BackingSnapshot is the handle of the snapshot that a CephFS volume shows, with no subvolume of its own.
	BackingSnapshot string

	journal journal
	// directoryPool is set, in hex, where the directory is in another pool.
	directoryPool string
}

// read returns the entry of a handle. Where there is none the image has its default name, as it has for ceph-csi.
func (j journal) read(pool *ceph.Pool, handle Handle) (*entry, error) {
	rows, err := omap.Of(pool, j.prefix+handle.UUID).List("csi.", "", 0)
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for _, row := range rows {
		values[row.Key] = row.Value
	}
	return j.entryOf(handle, pool, values), nil
}

func (j journal) entryOf(handle Handle, pool *ceph.Pool, values map[string]string) *entry {
	return &entry{
		Handle: handle, Pool: pool, Name: values[j.nameKey],
		Image: cmp.Or(values["csi.imagename"], j.imagePrefix+handle.UUID), ImageID: values["csi.imageid"],
		Source: values["csi.source"],
		KMS:    values["csi.volume.encryptKMS"], Fscrypt: values["csi.volume.encryptionType"] == "file",
		Grouped:         values["csi.groupid"] != "",
		BackingSnapshot: values["csi.volume.backingsnapshotid"],
		journal:         j, directoryPool: values["csi.journalpool"],
	}
}

func (e *entry) onCephFS() bool { return e.Pool.Place.OnCephFS() }

// sourceHandle returns the handle of the volume that a snapshot was taken of.
func (e *entry) sourceHandle() string {
	source := e.Handle
	source.UUID = finalUUID.FindString(e.Source)
	if source.UUID == "" {
		return e.Source
	}
	return source.String()
}

// helper returns the name of the image that ceph-csi puts between a cloned volume and its source.
func (e *entry) helper() string { return e.Image + "-temp" }

// directory opens the pool that has the entry's directory. ErrNotFound means that the pool is gone.
func (e *entry) directory() (*ceph.Pool, error) {
	if e.directoryPool == "" {
		return e.Pool, nil
	}
	id, err := strconv.ParseUint(e.directoryPool, 16, 31)
	if err != nil {
		return nil, volume.ErrRefused.Errorf(
			"ceph-csi's journal entry of %s has csi.journalpool %.32q, which is no pool id",
			e.Handle, e.directoryPool)
	}
	place := e.Pool.Place
	place.Pool = int64(id)
	return e.Pool.Link.Pool(place)
}

// remove takes the entry out of the journal. Its object goes last, because a retry reads the entry from it.
func (e *entry) remove() error {
	object := e.journal.prefix + e.Handle.UUID
	pool, err := e.directory()
	if err == nil {
		err = e.unlist(omap.Of(pool, e.journal.directory))
	}
	if err == nil && pool != e.Pool {
		err = pool.RemoveObject(object) // ceph-csi notes some image ids there
	}
	if volume.IgnoreNotFound(err) != nil {
		return err
	}
	return e.Pool.RemoveObject(object)
}

// unlist frees the entry's name, unless a later volume has taken it.
func (e *entry) unlist(directory omap.Table) error {
	key := e.journal.prefix + e.Name
	listed, err := directory.Get(key)
	if err != nil || !strings.HasSuffix(listed, e.Handle.UUID) {
		return err
	}
	return volume.IgnoreConflict(directory.Swap(key, listed, ""))
}

// snapshots returns, in order, the handles of the snapshots that ceph-csi took of a volume.
func (e *entry) snapshots() ([]string, error) {
	pools := []*ceph.Pool{e.Pool}
	other, err := e.directory()
	if volume.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if other != nil && other != e.Pool {
		pools = append(pools, other)
	}
	var handles []string
	for _, pool := range pools {
		rows, err := omap.Of(pool, snapshotJournal.directory).List(snapshotJournal.prefix, "", 0)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			handle := Handle{Cluster: e.Handle.Cluster, Pool: e.Handle.Pool, UUID: finalUUID.FindString(row.Value)}
			snapshot, err := snapshotJournal.read(e.Pool, handle)
			if err != nil {
				return nil, err
			}
			if snapshot.Source == e.Image {
				handles = append(handles, handle.String())
			}
		}
	}
	slices.Sort(handles)
	return slices.Compact(handles), nil
}
