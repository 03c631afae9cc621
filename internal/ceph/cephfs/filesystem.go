// Package cephfs reaches a CephFS filesystem: its map at the monitors, its subvolumes through the manager, and the
// sessions of its metadata servers.
package cephfs

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Filesystem is a filesystem as the monitors showed it when it was opened.
type Filesystem struct {
	Link *ceph.Link
	Name string
	// ID is the fscid, which ceph-csi's handles have.
	ID           int64
	metadataPool int64
	// dataPools begins with the default one.
	dataPools []int64
	ranks     []int
	servers   []server
}

// server is an MDS that has a rank of the filesystem, or follows one.
type server struct {
	GID        int64
	Name       string
	Rank       int
	State      string
	LaggySince string `json:"laggy_since"`
}

// List returns the cluster's filesystems.
func List(link *ceph.Link) ([]*Filesystem, error) {
	dump, err := ceph.Query[struct {
		Filesystems []struct {
			ID     int64
			MDSMap struct {
				Name         string  `json:"fs_name"`
				MetadataPool int64   `json:"metadata_pool"`
				DataPools    []int64 `json:"data_pools"`
				In           []int
				Info         map[string]server
			}
		}
	}](link, "fs dump")
	var all []*Filesystem
	for _, listed := range dump.Filesystems {
		fs := &Filesystem{
			Link: link, Name: listed.MDSMap.Name, ID: listed.ID,
			metadataPool: listed.MDSMap.MetadataPool, dataPools: listed.MDSMap.DataPools, ranks: listed.MDSMap.In,
		}
		for _, server := range listed.MDSMap.Info {
			fs.servers = append(fs.servers, server)
		}
		all = append(all, fs)
	}
	return all, err
}

// Named opens the filesystem that field names. One that does not exist gives ErrInvalid.
func Named(link *ceph.Link, field, name string) (*Filesystem, error) {
	all, err := List(link)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, fs := range all {
		if fs.Name == name {
			return fs, nil
		}
		names = append(names, fs.Name)
	}
	allowed := "allowed are " + strings.Join(names, ", ")
	if len(names) == 0 {
		allowed = fmt.Sprintf(`it shows client.%s no filesystem; "ceph fs volume create" makes one`, link.Login().User)
	}
	return nil, volume.ErrInvalid.Errorf("%s is %q, which cluster %q does not have: %s",
		field, name, link.Cluster().ID, allowed)
}

// On opens the filesystem that has that metadata pool, whatever it is called by now.
// Finding none proves nothing: the monitors hide a filesystem from a key whose caps name another.
func On(metadata *ceph.Pool) (*Filesystem, error) {
	all, err := List(metadata.Link)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(all, func(fs *Filesystem) bool { return fs.metadataPool == metadata.Place.Pool }); i >= 0 {
		return all[i], nil
	}
	return nil, volume.ErrUnavailable.Errorf(`Ceph shows client.%s no filesystem on the metadata pool %s: `+
		`see "ceph fs ls" and the key's mon caps`, metadata.Link.Login().User, metadata.Name)
}

// RecordPool opens the part of the metadata pool in which the volumes' records are.
func (f *Filesystem) RecordPool() (*ceph.Pool, error) {
	cluster := f.Link.Cluster()
	if err := cluster.CheckCephFS(); err != nil {
		return nil, err
	}
	return f.Link.Pool(volume.Place{Cluster: cluster.ID, Pool: f.metadataPool, Namespace: cluster.CephFS.Namespace()})
}

// DataPools opens the filesystem's data pools, the default one first.
func (f *Filesystem) DataPools() (pools []*ceph.Pool, _ error) {
	for _, id := range f.dataPools {
		pool, err := f.Link.Pool(volume.Place{Cluster: f.Link.Cluster().ID, Pool: id})
		if err != nil {
			return nil, volume.ErrUnavailable.Errorf("a data pool of filesystem %s: %w", f.Name, err)
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

// DataPool opens the data pool of that name, or the default one for "".
func (f *Filesystem) DataPool(name string) (*ceph.Pool, error) {
	pools, err := f.DataPools()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, pool := range pools {
		if name == "" || pool.Name == name {
			return pool, nil
		}
		names = append(names, pool.Name)
	}
	return nil, volume.ErrInvalid.Errorf("pool is %q, which is no data pool of filesystem %s: allowed are %s",
		name, f.Name, strings.Join(names, ", "))
}

// CheckDataCaps refuses a key that may not read a data pool. A client would mount with it, and then fail all I/O.
func (f *Filesystem) CheckDataCaps(poolName string) error {
	pool, err := f.DataPool(poolName)
	if err != nil {
		return err
	}
	err = pool.Call("read pool "+pool.Name, func() error {
		_, err := pool.IO().Stat("palisade.probe")
		return ceph.Ignore(err, syscall.ENOENT)
	})
	if errors.Is(err, volume.ErrDenied) {
		return volume.ErrDenied.Errorf("client.%s may not use the data pool %s: it needs the caps osd '%s'",
			f.Link.Login().User, pool.Name, DataCaps(f.Name))
	}
	return err
}

// DataCaps are the OSD caps for a filesystem's data pools.
func DataCaps(name string) string { return "allow rw tag cephfs data=" + name }

// CheckServing refuses a filesystem that has a rank with no active server. A client or the manager would wait for it.
func (f *Filesystem) CheckServing() error {
	_, err := f.activeServers()
	return err
}

func (f *Filesystem) activeServers() (active []server, _ error) {
	ranks := f.ranks
	if len(ranks) == 0 { // no server has ever started
		ranks = []int{0}
	}
	for _, rank := range ranks {
		hasRank := func(s server) bool { return s.Rank == rank && s.State != "up:standby-replay" }
		i := slices.IndexFunc(f.servers, hasRank)
		var problem string
		switch {
		case i < 0:
			problem = "has no server"
		case f.servers[i].LaggySince != "":
			problem = fmt.Sprintf("has mds.%s, which has stopped answering", f.servers[i].Name)
		case f.servers[i].State != "up:active" && f.servers[i].State != "up:stopping":
			problem = fmt.Sprintf("has mds.%s, which is in %s", f.servers[i].Name, f.servers[i].State)
		default:
			active = append(active, f.servers[i])
			continue
		}
		return nil, volume.ErrUnavailable.Errorf(`filesystem %s has no active MDS: rank %d %s; see "ceph fs status"`,
			f.Name, rank, problem)
	}
	return active, nil
}
