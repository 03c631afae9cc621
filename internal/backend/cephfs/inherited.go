package cephfs

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// forgetVanished drops from the record the snapshots that another driver took and has since removed.
// They would keep a deleted volume for ever.
func forgetVanished(v *state.Volume, rec *record.Record) error {
	if !slices.ContainsFunc(rec.Snapshots, volume.Snapshot.Inherited) {
		return nil
	}
	subvolume, err := SubvolumeOf(v, rec.Spec)
	if err != nil {
		return err
	}
	names, err := subvolume.Snapshots()
	if volume.IgnoreNotFound(err) != nil {
		return err
	}
	for _, snapshot := range slices.Clone(rec.Snapshots) {
		if snapshot.Inherited() && !slices.Contains(names, snapshot.RBDName) {
			rec.ForgetSnapshot(snapshot)
		}
	}
	return nil
}
