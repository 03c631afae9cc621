package cephdeploy

import (
	"context"
	"maps"
	"slices"
)

// Filesystem is the name of a CephFS filesystem.
type Filesystem string

// MetadataPool returns the name of the filesystem's metadata pool.
func (f Filesystem) MetadataPool() string { return string(f) + "-metadata" }

// DataPool returns the name of the filesystem's data pool.
func (f Filesystem) DataPool() string { return string(f) + "-data" }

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
	return h.Ceph(ctx, fs.CreateCommand()...)
}

// CreateCommand returns the arguments of ceph that make the filesystem, once its pools exist.
func (f Filesystem) CreateCommand() []string {
	return []string{"fs", "new", string(f), f.MetadataPool(), f.DataPool()}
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

// FilesystemMap is the answer to "ceph fs dump".
type FilesystemMap struct {
	Standbys    []MDS
	Filesystems []struct {
		MDSMap struct {
			Name Filesystem `json:"fs_name"`
			Info map[string]MDS
		}
	}
}

// Servers lists the servers of every filesystem, and the standbys.
func (m FilesystemMap) Servers() []MDS {
	servers := slices.Clone(m.Standbys)
	for _, fs := range m.Filesystems {
		servers = slices.AppendSeq(servers, maps.Values(fs.MDSMap.Info))
	}
	return servers
}

// Has reports whether the filesystem exists.
func (m FilesystemMap) Has(name Filesystem) bool {
	for _, fs := range m.Filesystems {
		if fs.MDSMap.Name == name {
			return true
		}
	}
	return false
}

// MetadataServers asks the monitors for the FilesystemMap's servers.
func (h Host) MetadataServers(ctx context.Context) ([]MDS, error) {
	dump, err := query[FilesystemMap](ctx, h, "fs", "dump")
	return dump.Servers(), err
}

// ServesVolumes reports whether the manager's volumes module answers. It loads some seconds after the manager starts.
func (h Host) ServesVolumes(ctx context.Context) bool {
	_, err := h.asAdmin(ctx, "ceph", "fs", "volume", "ls")
	return err == nil
}
