package cephdeploy

import (
	"context"
	"slices"
)

// Filesystem is the name of a CephFS filesystem.
type Filesystem string

// MetadataPool returns the name of the filesystem's metadata pool.
func (f Filesystem) MetadataPool() string { return string(f) + "-metadata" }

// DataPool returns the name of the filesystem's data pool.
func (f Filesystem) DataPool() string { return string(f) + "-data" }

// AddMDS adds the key of a metadata server.
func (k *Keyring) AddMDS(id string, keyType KeyType) {
	caps := Caps{"mon": "allow profile mds", "mgr": "allow profile mds", "osd": "allow *", "mds": "allow"}
	k.Add("mds."+id, keyType, caps)
}

// MDSCommand returns the command line that runs a metadata server in the foreground. It has no store.
func (c Cluster) MDSCommand(id string) []string {
	return c.command("ceph-mds", "--id="+id, "--foreground")
}

// CreateFilesystem makes a filesystem and its two pools.
func (h Host) CreateFilesystem(ctx context.Context, fs Filesystem) error {
	for _, pool := range []string{fs.MetadataPool(), fs.DataPool()} {
		if err := h.CreatePool(ctx, pool); err != nil {
			return err
		}
	}
	_, err := h.asAdmin(ctx, "ceph", "fs", "new", string(fs), fs.MetadataPool(), fs.DataPool())
	return err
}

// MDS is a metadata server that the monitors know.
type MDS struct {
	// ID is its name without "mds.". GID is new at each of its starts.
	ID    string `json:"name"`
	GID   int64  `json:"gid"`
	State string `json:"state"`
	// LaggySince is set for one that has stopped reporting, and that no standby could replace.
	LaggySince string `json:"laggy_since"`
}

// Active reports whether the server is serving a filesystem.
func (m MDS) Active() bool { return m.State == "up:active" && m.LaggySince == "" }

// MetadataServers lists the servers of every filesystem, and the standbys.
func (h Host) MetadataServers(ctx context.Context) ([]MDS, error) {
	dump, err := query[struct {
		Standbys    []MDS
		Filesystems []struct{ MDSMap struct{ Info map[string]MDS } }
	}](ctx, h, "fs", "dump")
	servers := slices.Clone(dump.Standbys)
	for _, fs := range dump.Filesystems {
		for _, server := range fs.MDSMap.Info {
			servers = append(servers, server)
		}
	}
	return servers, err
}

// ServesVolumes reports whether the manager's volumes module answers. It loads some seconds after the manager starts.
func (h Host) ServesVolumes(ctx context.Context) bool {
	_, err := h.asAdmin(ctx, "ceph", "fs", "volume", "ls")
	return err == nil
}
