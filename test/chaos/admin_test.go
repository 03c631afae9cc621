package chaos

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ceph/go-ceph/rados"
	"github.com/ceph/go-ceph/rbd"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/test/harness"
)

const pool = "rbd"

// admin looks at Ceph with a client of its own, not through the driver's code.
type admin struct {
	conn *rados.Conn
	io   *rados.IOContext
}

func connectAdmin(t *testing.T, env *harness.Env) *admin {
	a := &admin{}
	harness.Must(t, env.Do(func() (err error) {
		if a.conn, err = rados.NewConn(); err != nil {
			return err
		}
		err = errors.Join(a.conn.ReadConfigFile(env.CephConf()), a.conn.SetConfigOption("ms_max_backoff", "1"),
			a.conn.SetConfigOption("rados_osd_op_timeout", "120"), a.conn.SetConfigOption("rados_mon_op_timeout", "120"))
		if err = errors.Join(err, a.conn.Connect()); err != nil {
			return err
		}
		a.io, err = a.conn.OpenIOContext(pool)
		return err
	}))
	return a
}

func (a *admin) command(prefix string, arguments map[string]string) ([]byte, error) {
	arguments["prefix"], arguments["format"] = prefix, "json"
	request, err := json.Marshal(arguments)
	if err != nil {
		return nil, err
	}
	output, status, err := a.conn.MonCommand(request)
	if err != nil {
		return nil, fmt.Errorf("ceph %s: %s: %w", prefix, status, err)
	}
	return output, nil
}

func query[T any](a *admin, prefix string) (value T, err error) {
	output, err := a.command(prefix, map[string]string{})
	if err == nil {
		err = json.NewDecoder(strings.NewReader(string(output))).Decode(&value)
	}
	return value, err
}

// blocklist returns the expiry of each entry.
func (a *admin) blocklist() (map[entity.Address]string, error) {
	osdMap, err := query[struct{ Blocklist map[entity.Address]string }](a, "osd dump")
	return osdMap.Blocklist, err
}

// setFull puts the pool over its quota, or lifts that. The pool's flag follows a little later.
func (a *admin) setFull(full bool) error {
	limit := map[bool]string{true: "1", false: "0"}[full]
	_, err := a.command("osd pool set-quota", map[string]string{"pool": pool, "field": "max_objects", "val": limit})
	return err
}

func (a *admin) isFull() (bool, error) {
	type entry struct {
		Name  string `json:"pool_name"`
		Flags string `json:"flags_names"`
	}
	osdMap, err := query[struct{ Pools []entry }](a, "osd dump")
	return slices.ContainsFunc(osdMap.Pools, func(p entry) bool { return p.Name == pool && strings.Contains(p.Flags, "full") }), err
}

func (a *admin) table(object string) (map[string][]byte, error) {
	return a.io.GetAllOmapValues(object, "", "", 1000)
}

func (a *admin) recordOf(imageID string) (*record.Record, error) {
	entries, err := a.table("palisade.volume." + imageID)
	if err != nil {
		return nil, err
	}
	return record.Decode(string(entries["record"]))
}

// unfencedWatchers returns the clients that have the image open and are not blocklisted.
func (a *admin) unfencedWatchers(imageID string) (addresses []entity.Address, err error) {
	image, err := rbd.OpenImageByIdReadOnly(a.io, imageID, rbd.NoSnapshot)
	if err != nil {
		return nil, err
	}
	watchers, err := image.ListWatchers()
	blocklist, listErr := a.blocklist()
	for _, watcher := range watchers {
		address, parseErr := entity.ParseAddress(watcher.Addr)
		if err = errors.Join(err, parseErr); blocklist[address] == "" {
			addresses = append(addresses, address)
		}
	}
	return addresses, errors.Join(err, listErr, image.Close())
}

func (a *admin) objects() (names []string, err error) {
	err = a.io.ListObjects(func(name string) { names = append(names, name) })
	return names, err
}
