package cephcsi

import (
	"cmp"
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// tokenOf returns the token of what is known by that uuid or path. It is longer than Palisade's own tokens, and short
// enough for a snapshot's id.
func tokenOf(identity string) string { return volume.Digest(identity)[:16] }

// subvolumeOf returns the CephFS volume of an entry. The handle alone gives its id, so a record is found even if the
// entry has gone, and with no manager.
func subvolumeOf(s *ceph.Session, entry *entry) *Volume {
	return inherit(state.At(s, entry.Pool, tokenOf(entry.Handle.UUID)), entry.Handle.String(), entry)
}

// cephFSSpec describes a CephFS volume for its first record, or refuses one that Palisade cannot take on.
func (v *Volume) cephFSSpec() (volume.Spec, error) {
	switch {
	case v.folder != nil:
		return *v.folder, nil
	case v.entry == nil:
		return volume.Spec{}, volume.ErrNotFound.Errorf("the volume of the static handle %q has been deleted", v.Alias)
	case v.entry.Name == "":
		return volume.Spec{}, volume.ErrNotFound.Errorf(
			"%s does not exist: ceph-csi's journal in pool %s, RADOS namespace %s (cephFS.radosNamespace), lacks it",
			v.Alias, v.Pool.Name, v.ID.Namespace)
	}
	spec, err := v.entry.describeSubvolume()
	if err == nil && spec.Subvolume.Path == "" {
		err = volume.ErrNotFound.Errorf("subvolume %s was removed, and only its snapshots are left", spec)
	}
	return spec, err
}

// describeSubvolume asks the manager about the entry's subvolume. It has no path if only its snapshots are left.
func (e *entry) describeSubvolume() (volume.Spec, error) {
	fs, err := cephfs.On(e.Pool)
	if err != nil {
		return volume.Spec{}, err
	}
	spec := inheritedSpec(fs.Name, e.Image)
	spec.Claim.PV = e.Name
	switch {
	case e.KMS != "":
		return spec, refuseFscrypt("subvolume " + spec.String())
	case e.BackingSnapshot != "":
		return spec, volume.ErrRefused.Errorf("volume %s only shows ceph-csi's snapshot %.128s, and ceph-csi counts "+
			"who does: leave it with ceph-csi, or restore that snapshot to a new claim", spec, e.BackingSnapshot)
	}
	manager, err := fs.Manager()
	if err := cmp.Or(err, volume.CheckWord("the name of the subvolume", e.Image)); err != nil {
		return spec, err
	}
	subvolume, err := manager.Find(fs.Link.Cluster().CephFS.Group(), e.Image)
	if err != nil {
		return spec, err
	}
	info, err := subvolume.Info()
	spec.Size = info.Quota
	spec.Subvolume = volume.Subvolume{Group: subvolume.Group, Path: info.Path, DataPool: info.DataPool}
	return spec, volume.IgnoreNotFound(err)
}

// enrolOnCephFS gives a CephFS volume its record, and binds its handle unless the volume has been deleted.
// The record may be older than the binding: a static PV or a restore can have created it.
func (v *Volume) enrolOnCephFS() error {
	if err := v.enrol(); err != nil {
		return err
	}
	if _, err := v.LoadReady(); err != nil {
		return err
	}
	return v.Bind()
}

// noteQuota brings the record up to date with a subvolume that ceph-csi may have grown since.
func (v *Volume) noteQuota() error {
	if v.entry == nil {
		return nil
	}
	spec, err := v.cephFSSpec()
	if err == nil {
		_, err = fencing.Apply(v, func(rec *record.Record) { rec.Grow(spec.Size) })
	}
	return err
}

// deleteSubvolume deletes one of ceph-csi's CephFS volumes. Its snapshots keep the subvolume until the last has gone.
// The binding stays, so that a repeated call need not guess what kind of volume the handle was.
func (d Deleter) deleteSubvolume(s *ceph.Session, entry *entry) error {
	v := subvolumeOf(s, entry)
	err := v.enrol()
	if volume.IgnoreNotFound(err) != nil {
		return err
	}
	if entry.Name != "" {
		if err := v.bindHandle(); err != nil {
			return err
		}
	}
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return d.Backends.CephFS.Delete(v.Volume)
}
