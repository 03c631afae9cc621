package rbd

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// CheckGrant refuses a read-only holder while a flatten may take away the snapshot that it would read from.
func (*Backend) CheckGrant(v *state.Volume, rec *record.Record, access volume.Access) error {
	if !access.ReadOnly || !rec.Flatten {
		return nil
	}
	parent, _, hasParent, err := keepableParent(v)
	if err == nil && hasParent && parent == nil {
		return volume.ErrBusy.Errorf("volume %s is being flattened, "+
			"and can be attached read-only after that: try again", rec.Spec)
	}
	return err
}

// PrepareGrant turns exclusive-lock on for a single-node volume, and off for a shared volume that was inherited.
func (b *Backend) PrepareGrant(v *state.Volume, holder record.Holder) error {
	if v.Alias != "" {
		if err := b.unlockIfShared(v); err != nil {
			return err
		}
	}
	if holder.Client != nil {
		return nil
	}
	return b.lockUnlessShared(v)
}

func (b *Backend) unlockIfShared(v *state.Volume) error {
	rec, info, err := catchUp(v)
	if err != nil || !rec.Spec.Shared || !slices.Contains(info.Features, volume.ExclusiveLock) {
		return err
	}
	image, err := b.config.maintain(v)
	if err != nil {
		return err
	}
	return image.DisableLock()
}

func (b *Backend) lockUnlessShared(v *state.Volume) error {
	header, err := v.Image().Header()
	if err != nil || header.HasLock {
		return err
	}
	rec, err := v.Load()
	if err != nil || rec.Spec.Shared {
		return err
	}
	image, err := b.config.maintain(v)
	if err != nil {
		return err
	}
	return image.EnableLock()
}
