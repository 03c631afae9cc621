package node

import (
	"cmp"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/cephfs"
	"github.com/palisade-csi/palisade/internal/datapath/discover"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/host/blockdev"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/volume"
)

// recoverLost looks for a mapping that the state folder does not know, as after that folder was lost with no reboot.
// It leaves o.attached nil if there is none, and otherwise with enough to tear it down. Record may be nil.
// With trustPath, any mapping of Palisade's at the staging path is taken for this volume's.
func (o *operation) recoverLost(rec *record.Record, stagingPath string, trustPath bool) error {
	mounts, err := filesystem.ReadMounts()
	if err != nil {
		return err
	}
	a := &attachment{Handle: o.handle, Phase: phaseUnstaging, StagingPath: stagingPath}
	if holder := o.holderInThisBoot(rec); holder != nil {
		a.Mapping, a.Address, a.Ticket = holder.Client.Mapping, holder.Client.Address, holder.Ticket()
		a.Access, a.Replay = holder.Access, holder.Replaying
	}
	if mounted := mounts.At(stagingPath); cephfs.MounterOf(mounted) != "" && (rec == nil || rec.Spec.OnCephFS()) {
		return o.recoverLostMount(a, mounts, trustPath && o.mayBeOnCephFS(rec))
	}
	// The record has no name for a mapping that was fenced, or that an older plugin made.
	if name := discover.NameOf(mounts.DeviceAt(stagingPath)); trustPath && name != "" && name != a.Mapping {
		a = &attachment{Handle: o.handle, Phase: phaseUnstaging, StagingPath: stagingPath, Mapping: name}
	}
	if a.Mapping == "" || o.state.knows(a.Mapping) {
		return nil
	}
	found, exists := discover.Find(a.Mapping, mounts)
	// The loop device of a mapping that was removed by force lingers while somebody has it open.
	lingers := found.Mounter == volume.FUSE && found.Dir == "" && mounts.DeviceAt(stagingPath) != found.Device
	if !exists || lingers {
		return nil
	}
	a.Mounter, a.Device = found.Mounter, found.Device
	if found.Dir != "" {
		a.Folder = filepath.Dir(found.Dir)
	}
	if mounts.DeviceAt(stagingPath) != a.Device && mounts.Has(stagingPath) {
		return errForeignMount("staging_target_path", stagingPath)
	}
	target := a.findTarget(mounts)
	if target != "" {
		return o.errStillMounted(target)
	}
	o.adoptLost(a)
	return nil
}

// recoverLostMount is recoverLost for the mount of CephFS that is at the staging path. A ceph-fuse ends with its mount,
// and as its folder is lost, it counts as not closed cleanly.
func (o *operation) recoverLostMount(a *attachment, mounts filesystem.Mounts, trustPath bool) error {
	if a.Mapping == "" && !trustPath || o.state.publishes(a.StagingPath, o.handle) {
		return nil
	}
	a.Mapping = cmp.Or(a.Mapping, datapath.NewName())
	a.CephFS = &cephFSMount{Mounted: mounts.At(a.StagingPath)}
	a.Mounter = cephfs.MounterOf(a.CephFS.Mounted)
	for _, path := range mounts.Paths(a.CephFS.Mounted) {
		if filepath.Base(path) != filepath.Base(a.StagingPath) {
			return o.errStillMounted(path)
		}
	}
	o.adoptLost(a)
	return nil
}

// mayBeOnCephFS goes by the id where the record cannot be read.
func (o *operation) mayBeOnCephFS(rec *record.Record) bool {
	id, _ := volume.ParseID(o.handle)
	return rec != nil || id.OnCephFS()
}

func (o *operation) errStillMounted(path string) error {
	return volume.ErrRefused.Errorf("node %q has lost its state of volume %s, which is still mounted at %s: "+
		"stop the pods that use it there", o.config.NodeID, o.handle, path)
}

func (o *operation) adoptLost(a *attachment) {
	slog.Warn("found a mapping that the state folder does not have", "volume", o.handle, "mapping", a.Mapping)
	o.attached = a
	o.state.saveIfPossible(a) // once it is unmounted, the staging path no longer leads to it
}

// knows reports whether the state folder has a mapping of that name.
func (d *stateDir) knows(mapping string) bool {
	return slices.ContainsFunc(d.attachments(), func(a *attachment) bool { return a.Mapping == mapping })
}

// hasUnknownMapping reports whether a device that this plugin could have made is missing from the state folder.
func (d *stateDir) hasUnknownMapping() bool {
	return slices.ContainsFunc(discover.Names(), func(name string) bool { return !d.knows(name) })
}

func (o *operation) holderInThisBoot(rec *record.Record) *record.Holder {
	if rec == nil {
		return nil
	}
	holder := rec.Holder(o.config.NodeID, o.handle)
	if holder != nil && holder.Client != nil && holder.Client.Boot.ID == o.state.boot.ID {
		return holder
	}
	return nil
}

// findTarget returns a path at which a pod may have the device, or "". It notes the folder of a read-only view.
func (a *attachment) findTarget(mounts filesystem.Mounts) string {
	if a.Device == "" {
		return ""
	}
	uses := append(mounts.Of(a.Device), mounts.OfNode(a.Device)...)
	if view := blockdev.FindLoop(a.viewName()); view != "" {
		uses = append(uses, mounts.OfNode(view)...)
	}
	for _, mount := range uses {
		// By the last name alone: a folder that is mounted twice shows what is in it under two paths.
		switch filepath.Base(mount.Mountpoint) {
		case filepath.Base(a.StagingPath):
		case a.viewName():
			a.Folder = filepath.Dir(mount.Mountpoint)
		default:
			return mount.Mountpoint
		}
	}
	return ""
}
