// Package migration runs Palisade on volumes and snapshots that are laid out as ceph-csi lays them out.
package migration

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"
	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

const (
	node1, node2 = "node-1", "node-2"
	size         = 16 * harness.MiB
	uuidLength   = 36

	// The image features of Rook's class, and of ODF's.
	rook = "layering"
	odf  = "layering,deep-flatten,exclusive-lock,object-map,fast-diff"
)

var (
	env *harness.Env

	must  = harness.Must
	block = harness.Block(harness.RWO)
	ext4  = harness.Filesystem(harness.RWO, "ext4")
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // the tests mostly wait for Ceph; the command line can override this
	os.Exit(harness.Main(m, &env, func(options *lab.Options) { options.Nodes, options.CephFS = 2, true }))
}

// made is a volume or snapshot of ceph-csi's.
type made struct{ pool, journalPool, name, handle, image string }

func (m made) uuid() string { return m.handle[len(m.handle)-uuidLength:] }
func (m made) spec() string { return m.pool + "/" + m.image }

// layOut runs testdata/lay-out.sh in the pools of where.
func layOut(t *testing.T, where made, verb, argument string, contents []byte) made {
	t.Helper()
	script, err := filepath.Abs("testdata/lay-out.sh")
	must(t, err)
	m := made{pool: cmp.Or(where.pool, "rbd"), name: harness.Name(verb)}
	if m.journalPool = cmp.Or(where.journalPool, m.pool); verb == "snapshot" {
		m.journalPool = m.pool // a snapshot is listed beside its image
	}
	cmd := env.Command(harness.Context(t), "env", "JOURNAL_POOL="+m.journalPool, "bash", script, "lab", m.pool, verb, m.name, argument)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(contents), t.Output()
	output, err := cmd.Output()
	must(t, err)
	m.handle = strings.TrimSpace(string(output))
	if m.image = "csi-vol-" + m.uuid(); verb == "snapshot" {
		m.image = "csi-snap-" + m.uuid()
	}
	return m
}

func oldVolume(t *testing.T, features string, contents []byte) made {
	t.Helper()
	return layOut(t, made{}, "volume", features, contents)
}

// derive makes a snapshot, restore or clone of m.
func (m made) derive(t *testing.T, verb string) made {
	t.Helper()
	return layOut(t, m, verb, m.image, nil)
}

// pv is the volume as ceph-csi's PV describes it.
func (m made) pv(t *testing.T, capability *csi.VolumeCapability) *harness.Volume {
	return env.Existing(t, &csi.Volume{VolumeId: m.handle, VolumeContext: map[string]string{
		"clusterID": "lab", "pool": m.pool, "journalPool": m.journalPool, "imageName": m.image, "imageFeatures": rook, "imageFormat": "2",
		"storage.kubernetes.io/csiProvisionerIdentity": "1729000000000-8081-rbd.csi.ceph.com",
	}}, capability)
}

func staticPV(t *testing.T, pool, image string, capability *csi.VolumeCapability) *harness.Volume {
	return env.Existing(t, &csi.Volume{VolumeId: image, VolumeContext: map[string]string{
		"clusterID": "lab", "pool": pool, "staticVolume": "true", "imageFeatures": rook,
	}}, capability)
}

// handMade makes an image that no journal knows.
func handMade(t *testing.T, spec string, contents []byte) {
	t.Helper()
	cmd := env.Command(harness.Context(t), "rbd", "import", "--no-progress", "--image-feature", rook, "-", spec)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(contents), t.Output()
	must(t, cmd.Run())
}

// rawDisk returns the contents of a block volume, and the data in one of its slots.
func rawDisk(slot int) (contents, data []byte) {
	contents, data = make([]byte, size), harness.Random(64<<10)
	copy(contents[slot*harness.SlotSize:], data)
	return contents, data
}

// ext4Disk returns the contents of a filesystem volume, and the data in its slot 0.
func ext4Disk(t *testing.T) (contents, data []byte) {
	t.Helper()
	files, disk := t.TempDir(), filepath.Join(t.TempDir(), "disk")
	data = harness.Random(64 << 10)
	must(t, os.WriteFile(filepath.Join(files, "slot-0"), data, 0o644))
	env.Run(t, "mkfs.ext4", "-q", "-b", "4096", "-d", files, disk, fmt.Sprint(size/harness.MiB, "M"))
	contents, err := os.ReadFile(disk)
	must(t, err)
	return contents, data
}

// connect returns a Ceph client of the test's own, on a pool.
func connect(t *testing.T, pool string) *rados.IOContext {
	t.Helper()
	var io *rados.IOContext
	must(t, env.Do(func() error {
		conn, err := rados.NewConn()
		if err == nil {
			err = conn.ReadConfigFile(env.CephConf())
		}
		if err == nil {
			err = conn.Connect()
		}
		if err == nil {
			io, err = conn.OpenIOContext(pool)
		}
		if err == nil {
			t.Cleanup(func() { io.Destroy(); conn.Shutdown() })
		}
		return err
	}))
	return io
}

// open has the image open and writes to its slot 1, as a node of ceph-csi's would. It returns the client's address too.
func (m made) open(t *testing.T, data []byte) (*rbd.Image, string) {
	t.Helper()
	image, err := rbd.OpenImage(connect(t, m.pool), m.image, rbd.NoSnapshot)
	must(t, err)
	_, err = image.WriteAt(data, harness.SlotSize)
	must(t, cmp.Or(err, image.Flush()))
	watchers, err := image.ListWatchers()
	must(t, err)
	return image, watchers[0].Addr
}

// journal returns what the journals still say about m.
func (m made) journal(t *testing.T) (found []string) {
	t.Helper()
	images, directories := connect(t, m.pool), connect(t, m.journalPool)
	for _, kind := range []string{"csi.volume", "csi.snap"} {
		if _, err := images.Stat(kind + "." + m.uuid()); err == nil {
			found = append(found, kind+"."+m.uuid())
		}
		listed, _ := directories.GetAllOmapValues(kind+"s.default", "", kind+"."+m.name, 100) // one that is missing lists nothing
		for key := range listed {
			found = append(found, key)
		}
	}
	return found
}

// awaitGone waits until the pool has no trace of these: no image, in the trash or out of it, and nothing in a journal.
func awaitGone(t *testing.T, all ...made) {
	t.Helper()
	io := connect(t, all[0].pool)
	for _, m := range all {
		if left := m.journal(t); len(left) > 0 {
			t.Fatalf("the journal still has %q", left)
		}
		harness.Eventually(t, m.image+" to be purged", func() error {
			names, namesErr := rbd.GetImageNames(io)
			trash, trashErr := rbd.GetTrashList(io)
			for _, each := range trash {
				names = append(names, each.Name)
			}
			if i := slices.IndexFunc(names, func(name string) bool { return strings.HasPrefix(name, m.image) }); i >= 0 {
				return fmt.Errorf("%s is still there", names[i])
			}
			return cmp.Or(namesErr, trashErr)
		})
	}
}

func deleteSnapshot(t *testing.T, id string) error {
	_, err := env.Controller().DeleteSnapshot(harness.Context(t), &csi.DeleteSnapshotRequest{SnapshotId: id})
	return err
}
