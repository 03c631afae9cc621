package cephfs

import (
	"cmp"

	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// wholeQuota rounds a size up so that df shows all of it, where the range allows that.
func wholeQuota(size int64, sizes volume.SizeRange) int64 {
	if whole := (size + volume.QuotaUnit - 1) / volume.QuotaUnit * volume.QuotaUnit; sizes.Holds(whole) {
		return whole
	}
	return size
}

// Expand raises the quota. The mounts follow by themselves.
func (*Backend) Expand(v *state.Volume, sizes volume.SizeRange) (int64, error) {
	rec, err := v.LoadReady()
	if err != nil {
		return 0, err
	}
	size, err := sizes.Pick(rec.Spec.Size, rec.Spec.Size)
	if err := cmp.Or(err, checkOwnsSubvolume(rec.Spec, "grow")); err != nil {
		return 0, err
	}
	subvolume, err := SubvolumeOf(v, rec.Spec)
	if err != nil {
		return 0, err
	}
	size = wholeQuota(size, sizes)
	if _, err := fencing.Apply(v, func(rec *record.Record) { rec.Grow(size) }); err != nil {
		return 0, err
	}
	failpoint.Reach("expand.grown")
	return size, mendQuota(v, subvolume, 0)
}

// mendQuota sets the quota to the record's size, unless that is what was just set.
// A slow call may have set an older size after a later call's, so it goes on until the record stands still.
func mendQuota(v *state.Volume, subvolume cephfs.Subvolume, set int64) error {
	for {
		rec, err := v.Load()
		if err != nil || rec.Spec.Size == set {
			return err
		}
		set = rec.Spec.Size
		if err := subvolume.SetQuota(set); err != nil {
			return err
		}
	}
}
