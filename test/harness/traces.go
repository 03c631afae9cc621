package harness

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/ceph/go-ceph/rados"
)

// Traces returns what would show in Ceph if anything of these volumes were left: their images' ids and names.
func Traces(volumes ...*Volume) []string {
	var all []string
	for _, v := range volumes {
		all = append(all, v.ID()[strings.LastIndexByte(v.ID(), ':')+1:], path.Base(v.Image()))
	}
	return all
}

// WantGone waits until no object, and no entry of RBD's or Palisade's tables, has any of the traces.
func (e *Env) WantGone(t testing.TB, traces ...string) {
	t.Helper()
	conn, started := e.Admin(t), time.Now()
	Eventually(t, "every trace to go", func() error {
		contents, err := inventory(conn)
		if time.Since(started) > Patience/4 {
			err = errors.Join(err, e.ClearCephsLeftovers(conn))
		}
		if e.Options.CephFS {
			contents = append(contents, e.Subvolumes(t)...)
		}
		for _, item := range contents {
			for _, trace := range traces {
				if mentions(item, trace) {
					return errors.Join(fmt.Errorf("there is still %q", item), err)
				}
			}
		}
		return err
	})
}

// ClearCephsLeftovers has the OSDs drop two things that Ceph itself leaves, and that look like leaks of the driver:
//   - A write that still names a deleted snapshot makes a copy of the object for it. The object is listed until the
//     daily sweep, even after its image is gone.
//   - On Ceph 16, a client that dies as it opens an image can leave a watch with no timeout, which holds off the purge
//     for as long as the OSD has the header in its cache. A live client's watch stays.
func (e *Env) ClearCephsLeftovers(conn *rados.Conn) (err error) {
	for osd := range e.OSDNames() {
		for _, command := range []string{`{"prefix":"scrub_purged_snaps"}`, `{"prefix":"cache drop"}`} {
			_, _, commandErr := conn.OsdCommand(osd, [][]byte{[]byte(command)})
			err = errors.Join(err, commandErr)
		}
	}
	return err
}

// mentions does not take one image id for the start of a longer one.
func mentions(item, trace string) bool {
	_, after, found := strings.Cut(item, trace)
	return found && (after == "" || !strings.ContainsRune("0123456789abcdef", rune(after[0])))
}

// Admin returns a connection with the admin key, for the length of the test.
func (e *Env) Admin(t testing.TB) *rados.Conn {
	t.Helper()
	var conn *rados.Conn
	Must(t, e.Do(func() (err error) {
		if conn, err = rados.NewConn(); err != nil {
			return err
		}
		return errors.Join(conn.ReadConfigFile(e.CephConf()), conn.Connect())
	}))
	t.Cleanup(conn.Shutdown)
	return conn
}

func inventory(conn *rados.Conn) ([]string, error) {
	pools, err := conn.ListPools()
	var items []string
	for _, pool := range pools {
		found, poolErr := poolInventory(conn, pool)
		items, err = append(items, found...), errors.Join(err, poolErr)
	}
	return items, err
}

func poolInventory(conn *rados.Conn, pool string) (items []string, err error) {
	io, err := conn.OpenIOContext(pool)
	if err != nil {
		return nil, err
	}
	defer io.Destroy()
	io.SetNamespace(rados.AllNamespaces)
	objects, err := io.Iter()
	if err != nil {
		return nil, err
	}
	defer objects.Close()
	for objects.Next() {
		object := objects.Value()
		items = append(items, pool+" "+object)
		// The ledger outlives volumes by design, and another volume's record is that volume's.
		if object == "rbd_directory" || object == "rbd_trash" ||
			strings.HasPrefix(object, "palisade.") && object != "palisade.fences" && !strings.HasPrefix(object, "palisade.volume.") {
			io.SetNamespace(objects.Namespace())
			err = errors.Join(err, io.ListOmapValues(object, "", "", 1<<16, func(key string, value []byte) {
				items = append(items, fmt.Sprint(pool, " ", object, " ", key, " ", string(value)))
			}))
		}
	}
	return items, errors.Join(err, objects.Err())
}
