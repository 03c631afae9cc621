package ceph

import (
	"maps"
	"strconv"
)

// safetySettings are librbd's settings that the promises rest on.
var safetySettings = map[string]string{
	// A cache serves old data to the other nodes of a shared volume.
	// A persistent one also keeps fsynced data on the node.
	"rbd_cache":                 "false",
	"rbd_plugins":               "",
	"rbd_persistent_cache_mode": "disabled",
	// A replica may not yet know of a fence.
	"rbd_read_from_replica_policy": "default",
	"rbd_blocklist_on_break_lock":  "true",
	"rbd_blocklist_expire_seconds": strconv.Itoa(int(BlocklistDuration.Seconds())),
}

// SafetySettings returns the settings that every connection has, and that an image must not override.
func SafetySettings() map[string]string { return maps.Clone(safetySettings) }

// CurrentOptions returns the values that a new connection has for those options. A client gets some options from the
// monitors only as it connects, so this link's may be out of date.
func (l *Link) CurrentOptions(names ...string) (map[string]string, error) {
	fresh := &conn{login: l.login}
	if err := fresh.connect(control, nil); err != nil {
		return nil, err
	}
	defer fresh.rados.Shutdown()
	values := map[string]string{}
	for _, name := range names {
		value, err := fresh.rados.GetConfigOption(name)
		if err != nil {
			return nil, fresh.explain(err, "read the Ceph option "+name)
		}
		values[name] = value
	}
	return values, nil
}
