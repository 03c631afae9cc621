package migration

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"testing"

	fsadmin "github.com/ceph/go-ceph/cephfs/admin"
	"github.com/ceph/go-ceph/rados"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// The lab's only filesystem is the first that its Ceph has had.
const fscid = 1

var files = harness.Filesystem(harness.RWX, "")

// oldFS lays out subvolumes, snapshots and their journal as ceph-csi's CephFS driver does.
type oldFS struct {
	t       *testing.T
	admin   *fsadmin.FSAdmin
	journal *rados.IOContext
}

func openOldFS(t *testing.T) oldFS {
	journal := connect(t, lab.Filesystem+"-metadata")
	journal.SetNamespace("csi")
	return oldFS{t: t, admin: fsadmin.NewFromConn(env.Admin(t)), journal: journal}
}

// oldItem is a volume or snapshot of ceph-csi's on CephFS. Kind is volume or snap, as in the journal.
type oldItem struct{ kind, name, uuid, handle, cephName, group, path string }

func (o oldItem) object() string { return "csi." + o.kind + "." + o.uuid }

// reserve writes the journal's entry, with more keys and values in pairs.
func (f oldFS) reserve(kind string, more ...string) oldItem {
	f.t.Helper()
	var random [16]byte
	_, _ = rand.Read(random[:])
	uuid := fmt.Sprintf("%x-%x-%x-%x-%x", random[:4], random[4:6], random[6:8], random[8:10], random[10:])
	short := map[string]string{"volume": "vol", "snap": "snap"}[kind]
	o := oldItem{
		kind: kind, name: harness.Name(kind), uuid: uuid, cephName: "csi-" + short + "-" + uuid,
		handle: fmt.Sprintf("0001-0003-lab-%016x-%s", fscid, uuid),
	}
	values := map[string][]byte{"csi." + short + "name": []byte(o.name), "csi.imagename": []byte(o.cephName)}
	for pair := range slices.Chunk(more, 2) {
		values[pair[0]] = []byte(pair[1])
	}
	must(f.t, f.journal.SetOmap(o.object(), values))
	must(f.t, f.journal.SetOmap("csi."+kind+"s.default", map[string][]byte{"csi." + kind + "." + o.name: []byte(uuid)}))
	return o
}

// release takes the entry out of the journal again.
func (f oldFS) release(o oldItem) {
	f.t.Helper()
	must(f.t, f.journal.RmOmapKeys("csi."+o.kind+"s.default", []string{"csi." + o.kind + "." + o.name}))
	must(f.t, f.journal.Delete(o.object()))
}

func (f oldFS) subvolume(group, name string) (path string) {
	f.t.Helper()
	must(f.t, f.admin.CreateSubVolumeGroup(lab.Filesystem, group, nil))
	must(f.t, f.admin.CreateSubVolume(lab.Filesystem, group, name, &fsadmin.SubVolumeOptions{Size: size}))
	path, err := f.admin.SubVolumePath(lab.Filesystem, group, name)
	must(f.t, err)
	return path
}

func (f oldFS) volume(group string, more ...string) oldItem {
	f.t.Helper()
	o := f.reserve("volume", more...)
	o.group, o.path = group, f.subvolume(group, o.cephName)
	return o
}

func (f oldFS) snapshot(of oldItem) oldItem {
	f.t.Helper()
	o := f.reserve("snap", "csi.source", of.cephName)
	must(f.t, f.admin.CreateSubVolumeSnapshot(lab.Filesystem, of.group, of.cephName, o.cephName))
	return o
}

func (f oldFS) has(object string) bool {
	f.t.Helper()
	_, err := f.journal.Stat(object)
	if !errors.Is(err, rados.ErrNotFound) {
		must(f.t, err)
	}
	return err == nil
}

// records lists the records that name the subvolume.
func (f oldFS) records(o oldItem) (objects []string) {
	f.t.Helper()
	must(f.t, f.journal.ListObjects(func(object string) {
		values, _ := f.journal.GetAllOmapValues(object, "", "record", 1) // one that has just gone has none
		if bytes.Contains(values["record"], []byte(`"image":"`+o.cephName)) {
			objects = append(objects, object)
		}
	}))
	return objects
}

// awaitGone waits until nothing is left of a volume and its snapshots.
func (f oldFS) awaitGone(old oldItem, snapshots ...oldItem) {
	f.t.Helper()
	for _, o := range append(snapshots, old) {
		listed, err := f.journal.GetAllOmapValues("csi."+o.kind+"s.default", "", "csi."+o.kind+"."+o.name, 10)
		if err != nil || len(listed) > 0 || f.has(o.object()) {
			f.t.Fatalf("the journal still has %s (%v)", o.cephName, err)
		}
	}
	harness.Eventually(f.t, old.cephName+" to be purged", func() error {
		names, err := f.admin.ListSubVolumes(lab.Filesystem, old.group)
		if err == nil && (slices.Contains(names, old.cephName) || len(f.records(old)) > 0) {
			return errors.New("the subvolume or its record is still there")
		}
		return err
	})
}

func (o oldItem) attributes() map[string]string {
	return map[string]string{
		"clusterID": "lab", "fsName": lab.Filesystem, "subvolumeName": o.cephName, "subvolumePath": o.path,
	}
}

func (o oldItem) pv(t *testing.T, capability *csi.VolumeCapability) *harness.Volume {
	return env.Existing(t, &csi.Volume{VolumeId: o.handle, VolumeContext: o.attributes()}, capability)
}

func folderAttributes(rootPath string) map[string]string {
	return map[string]string{"staticVolume": "true", "clusterID": "lab", "fsName": lab.Filesystem, "rootPath": rootPath}
}

func folderPV(t *testing.T, rootPath string, capability *csi.VolumeCapability) *harness.Volume {
	described := &csi.Volume{VolumeId: harness.Name("any handle/at all"), VolumeContext: folderAttributes(rootPath)}
	return env.Existing(t, described, capability)
}

// copyOf repeats the call while the manager is at work, as the provisioner would.
func copyOf(t *testing.T, claim harness.Claim) (v *harness.Volume) {
	t.Helper()
	claim.Name = harness.Name("pvc")
	harness.Eventually(t, "the copy", func() (err error) {
		if v, err = env.TryCreate(t, claim.OnCephFS()); status.Code(err) != codes.Aborted {
			must(t, err)
		}
		return err
	})
	return v
}
