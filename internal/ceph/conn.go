package ceph

/*
#cgo LDFLAGS: -lrados
#include <stdlib.h>
#include <rados/librados.h>
*/
import "C"

import (
	"fmt"
	"maps"
	"os"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ceph/go-ceph/rados"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/volume"
)

// BlocklistDuration is how long a blocklist entry lasts. A fenced client can write again when it ends.
const BlocklistDuration = 10 * 365 * 24 * time.Hour

type purpose int

const (
	// control connections read, and write records. They never take an RBD lock.
	control purpose = iota
	// maintenance connections change images. They take RBD locks, so others may blocklist them.
	maintenance
	// data connections carry one volume's I/O.
	data
	// filesystem connections are control connections for CephFS volumes, which need other caps.
	filesystem
	// manager connections only command the manager.
	manager
)

var commonOptions = map[string]string{
	"log_file":                    "",
	"log_to_stderr":               "false",
	"err_to_stderr":               "false",
	"log_max_recent":              "1",
	"debug_auth":                  "0/0", // higher levels log keys
	"debug_rbd":                   "0/0",
	"debug_rados":                 "0/0",
	"debug_monc":                  "0/0",
	"debug_objecter":              "0/0",
	"admin_socket":                "",
	"client_mount_timeout":        "10",
	"ms_max_backoff":              "2",
	"mon_client_ping_interval":    "3",
	"mon_client_ping_timeout":     "9",
	"rbd_move_to_trash_on_remove": "false",
	// With two threads, librbd can free a clone's parent while the other thread still uses it.
	"librados_thread_count": "1",
	"rbd_op_threads":        "1",
}

// replicaReadsOption, from Ceph 20 on, sends any read to a replica, which may not yet know of a fence.
const replicaReadsOption = "rados_replica_read_policy"

// Only a control connection gives up on an OSD: a write that timed out might still land. The zeroes override
// what the monitors may have in their own configuration.
var purposeOptions = map[purpose]map[string]string{
	control:     {"rados_osd_op_timeout": "15", "rados_mon_op_timeout": "15"},
	maintenance: {"rados_osd_op_timeout": "0", "rados_mon_op_timeout": "30"},
	data:        {"rados_osd_op_timeout": "0"},
	filesystem:  {"rados_osd_op_timeout": "15", "rados_mon_op_timeout": "15"},
	// After a timeout, librados would write the manager's late answer to memory that it has given up.
	manager: {"rados_mon_op_timeout": "0"},
}

// conn is one Ceph client.
type conn struct {
	rados   *rados.Conn
	login   Login
	address entity.Address
	use     purpose

	blocklisted atomic.Bool
	suspect     atomic.Bool
}

func (c *conn) connect(use purpose, extra map[string]string) error {
	handle, err := c.newHandle(use, extra)
	if err != nil {
		return err
	}
	if use == data {
		err = handle.Connect() // a control connection has just used the same key
	} else {
		err = c.connectOrLearnRefusal(handle)
	}
	if err != nil {
		return c.explainConnect(err)
	}
	c.rados = handle
	if c.address, err = addressOf(handle); err != nil {
		handle.Shutdown()
		return c.explain(err, "connect to Ceph")
	}
	return nil
}

// newHandle returns a client that has its key and options, and is not yet connected.
func (c *conn) newHandle(use purpose, extra map[string]string) (*rados.Conn, error) {
	doing := "connect to Ceph"
	// Not every login has been through Secrets: a mapper gets its own over a pipe.
	if err := c.login.Key.check(); err != nil {
		return nil, volume.ErrRefused.Errorf("%s as client.%s: %w", doing, c.login.User, err)
	}
	handle, err := rados.NewConnWithUser(c.login.User)
	if err != nil {
		return nil, c.explain(err, doing)
	}
	// These go first. Several other options have librados load a keyring, and print any key that it cannot decode.
	if err := handle.SetConfigOption("key", c.login.Key.unwrapped()); err != nil {
		return nil, c.explain(err, "set the Ceph option key")
	}
	if err := handle.SetConfigOption("keyring", os.DevNull); err != nil {
		return nil, c.explain(err, "set the Ceph option keyring")
	}
	options := map[string]string{"mon_host": strings.Join(c.login.Cluster.Monitors, ",")}
	if _, err := handle.GetConfigOption(replicaReadsOption); err == nil {
		options[replicaReadsOption] = "default"
	}
	maps.Copy(options, commonOptions)
	maps.Copy(options, safetySettings)
	maps.Copy(options, purposeOptions[use])
	maps.Copy(options, extra)
	for name, value := range options {
		if err := handle.SetConfigOption(name, value); err != nil {
			return nil, c.explain(err, "set the Ceph option "+name)
		}
	}
	return handle, nil
}

// addressOf fills a gap in go-ceph v0.30.
func addressOf(handle *rados.Conn) (entity.Address, error) {
	var text *C.char
	if err := Result(C.rados_getaddrs(C.rados_t(handle.Cluster()), &text)); err != nil {
		return "", err
	}
	defer C.free(unsafe.Pointer(text))
	address, err := entity.ParseAddress(C.GoString(text))
	if err != nil {
		return "", fmt.Errorf("own address: %w", err)
	}
	return address, address.CheckSingle()
}
