package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	cephfspath "github.com/palisade-csi/palisade/internal/datapath/cephfs"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// filesystemUse is a sign that the driver uses a filesystem: a name that field has, or the place of a volume's record.
type filesystemUse struct {
	cluster, field, name string
	records              volume.Place
}

// filesystem is one that the driver uses, as the doctor has found it.
type filesystem struct {
	filesystemCaps
	records volume.Place
	group   string
	// pools are the metadata pool and the data pools.
	pools []string
	// down says why no MDS is active.
	down error
}

// checkFilesystems says nothing unless CephFS is in use. It never ends the examination, as block volumes go on.
func checkFilesystems(ctx context.Context, d *Doctor) error {
	entries, _ := d.allVolumes(ctx) // checkCaps has reported the error
	uses := filesystemUses(d.Filesystem, d.ownClasses(ctx), entries)
	for _, use := range uses {
		cluster, err := d.Ceph.Cluster(use.cluster)
		if err != nil && use.name == "" || slices.Contains(d.unreachable, cluster.ID) {
			continue // other checks report these
		}
		fs, err := ask(ctx, d.Admin, use.open)
		switch {
		case volume.KeyRefused(err):
			d.reportBlindKey(cluster, use.name)
		case err != nil:
			d.report(Failure, err.Error(), "")
		case !slices.ContainsFunc(d.filesystems, fs.same):
			d.filesystems = append(d.filesystems, fs)
			d.checkFilesystem(ctx, fs, entries)
		}
	}
	for _, account := range d.accounts {
		if len(uses) == 0 && isOnlyForCephFS(account.Account) && slices.Contains(d.Users, account.User) {
			d.report(Warning, "client."+account.User+" is for CephFS, so it was not tried", "give --filesystem")
		}
	}
	if len(uses) > 0 && d.ThisNode {
		d.add(judgeCephFSClients(cephfspath.ProbeKernel(), cephfspath.ProbeFuse()))
	}
	return nil
}

func filesystemUses(shared string, classes []kube.Class, entries []entry) (uses []filesystemUse) {
	add := func(use filesystemUse) {
		if !slices.Contains(uses, use) {
			uses = append(uses, use)
		}
	}
	// Volumes come first: they know their RADOS namespace, which a ceph.conf does not.
	for _, e := range entries {
		if e.at.OnCephFS() {
			add(filesystemUse{cluster: e.at.Cluster, records: identityOf(e.at).Place})
		}
	}
	if shared != "" {
		add(filesystemUse{field: "the shared filesystem", name: shared})
	}
	for _, class := range classes {
		if parsed, onCephFS := parseCephFSClass(class); onCephFS {
			add(filesystemUse{cluster: parsed.ClusterID, field: "fsName of " + class.String(), name: parsed.FSName})
		}
	}
	return uses
}

// parseCephFSClass returns false for a class that is refused too, which checkClasses reports.
func parseCephFSClass(class kube.Class) (_ volume.Class, onCephFS bool) {
	parsed, err := volume.ParseClass(class.Parameters)
	return parsed, class.Kind == kube.StorageClass && err == nil && parsed.FSName != ""
}

func (u filesystemUse) find(s *ceph.Session) (fs *cephfs.Filesystem, records *ceph.Pool, err error) {
	if u.name == "" {
		if records, err = s.Pool(u.records); err == nil {
			fs, err = cephfs.On(records)
		}
		return fs, records, err
	}
	link, err := s.LinkFor(volume.CephFS, u.cluster)
	if err == nil {
		fs, err = cephfs.Named(link, u.field, u.name)
	}
	if err == nil {
		records, err = fs.RecordPool()
	}
	return fs, records, err
}

func (u filesystemUse) open(s *ceph.Session) (filesystem, error) {
	fs, records, err := u.find(s)
	if err != nil {
		return filesystem{}, err
	}
	found := filesystem{
		filesystemCaps: capsFor(fs, records), records: records.Place, group: fs.Link.Cluster().CephFS.Group(),
		pools: []string{records.Name}, down: fs.CheckServing(),
	}
	dataPools, err := fs.DataPools()
	for _, pool := range dataPools {
		found.pools = append(found.pools, pool.Name)
	}
	return found, err
}

func (fs filesystem) same(other filesystem) bool {
	return fs.name == other.name && fs.records.Cluster == other.records.Cluster
}

func (d *Doctor) checkFilesystem(ctx context.Context, fs filesystem, entries []entry) {
	if fs.down != nil {
		d.report(Failure, fs.down.Error(), "start an MDS for it")
	} else {
		d.report(OK, "filesystem "+fs.name+" has an active MDS", "")
	}
	pools, err := fromCluster(ctx, d.Admin, fs.records.Cluster, (*ceph.Link).Pools)
	if err != nil {
		d.report(Failure, err.Error(), "")
	}
	for _, pool := range pools {
		if slices.Contains(fs.pools, pool.Name) {
			d.add(judgeFilesystemPool(pool)...)
		}
	}
	// The manager cannot serve a filesystem that has no MDS.
	managerServes := fs.down == nil && d.checkManager(ctx, fs, entries)
	d.checkFilesystemKeys(ctx, fs, managerServes)
}

// checkManager returns false if it has reported a failure. A refused key is for checkFilesystemKeys.
func (d *Doctor) checkManager(ctx context.Context, fs filesystem, entries []entry) bool {
	switch err := d.askManager(ctx, nil, fs.records); {
	case volume.KeyRefused(err):
		return true
	case err != nil:
		d.report(Failure, fmt.Sprintf("no subvolume of filesystem %s can be made or changed: %v", fs.name, err), "")
		return false
	}
	d.report(OK, "the manager's module volumes serves filesystem "+fs.name, "")
	for _, group := range fs.groupsIn(entries) {
		orphans, err := ask(ctx, d.Admin, func(s *ceph.Session) ([]string, error) {
			return fs.orphans(s, group, entries)
		})
		if err != nil {
			d.report(Warning, "could not look for subvolumes that have no record: "+err.Error(), "")
		}
		for _, name := range orphans {
			d.report(Warning, fmt.Sprintf("subvolume %s/%s is named like Palisade's, and no record accounts for it",
				fs.name, name), fmt.Sprintf(
				`if no PV of any cluster has it, "ceph fs subvolume rm %s %s %s" deletes its files`,
				fs.name, name, group))
		}
	}
	return true
}

// groupsIn returns the group of new subvolumes, and those of the volumes that exist.
func (fs filesystem) groupsIn(entries []entry) []string {
	groups := []string{fs.group}
	for _, e := range entries {
		if e.rec != nil && identityOf(e.at).Place == fs.records && e.rec.Spec.Subvolume.Group != "" {
			groups = append(groups, e.rec.Spec.Subvolume.Group)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(groups)))
}

// orphans returns the subvolumes that have a token in their name, and no record of any installation.
func (fs filesystem) orphans(s *ceph.Session, group string, entries []entry) (orphans []string, _ error) {
	records, err := s.Pool(fs.records)
	if err != nil {
		return nil, err
	}
	manager, err := managerOn(records)
	if err != nil {
		return nil, err
	}
	names, err := manager.Subvolumes(group)
	known := map[string]bool{}
	for _, e := range entries {
		known[e.Image] = true
	}
	for _, name := range names {
		token := tokenIn(name)
		if token == "" || known[name] || !volume.IsWord(name) {
			continue
		}
		if _, err := state.At(s, records, token).Load(); !errors.Is(err, volume.ErrNotFound) {
			continue
		}
		// A purge removes the subvolume and then the record, and may have done both since the listing.
		if _, err := manager.Subvolume(group, name).Path(); !errors.Is(err, volume.ErrNotFound) {
			orphans = append(orphans, name)
		}
	}
	return orphans, err
}

func judgeFilesystemPool(pool ceph.PoolInfo) []Finding {
	switch {
	case pool.Full:
		return []Finding{fullPool(pool.Name)}
	case pool.Replicas < 2:
		return []Finding{singleCopy(pool.Name)}
	}
	return nil
}

func judgeCephFSClients(kernelErr, fuseErr error) Finding {
	switch {
	case kernelErr == nil:
		return finding(OK, "this machine can use the kernel's CephFS client", "")
	case fuseErr == nil:
		return finding(Warning, fmt.Sprintf("this machine can only use ceph-fuse, the slower client: %v", kernelErr),
			"use Linux 5.11 or later, with its ceph module and debugfs")
	}
	return finding(Failure, fmt.Sprintf("no CephFS client works on this machine: %v; %v", kernelErr, fuseErr),
		"run it privileged, on a kernel with the ceph module, or with FUSE and the package ceph-fuse")
}
