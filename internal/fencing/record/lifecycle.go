package record

import (
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
)

// NewClone returns the record of a clone of the parent snapshot. With flatten, the clone is marked to be flattened.
func NewClone(
	spec volume.Spec, content volume.Content, incarnation string, parent volume.SnapshotID, flatten bool,
) *Record {
	r := New(spec, content, incarnation)
	r.Parent, r.Flatten = &parent, flatten
	return r
}

// Grow notes a new size. A late call never lowers it.
func (r *Record) Grow(size int64) { r.Spec.Size = max(r.Spec.Size, size) }

// Modify applies the parameters of a VolumeAttributesClass.
func (r *Record) Modify(parameters map[string]string) error {
	if err := r.CheckReady(); err != nil {
		return err
	}
	return r.Spec.Modify(parameters)
}

// UndoModify takes back the change from before to after, unless another has been made since.
func (r *Record) UndoModify(before, after volume.Spec) {
	if r.Spec.Tuning != after.Tuning || r.Spec.RetainFor != after.RetainFor {
		return
	}
	r.Spec.Tuning, r.Spec.RetainFor = before.Tuning, before.RetainFor
	if before.Tuning.Limits == after.Tuning.Limits {
		// An earlier try of the same change stored these limits, and no node enforces them.
		r.Spec.Tuning.Limits = volume.Limits{}
	}
}

// Share makes an inherited volume ReadWriteMany, if nobody holds it. Ceph does not store that mode: only the PV does.
func (r *Record) Share() {
	if r.Spec.Inherited() && len(r.Holders) == 0 && !r.Spec.OnCephFS() {
		r.Spec.Shared = true
	}
}

// Mapped reports whether one of Palisade's nodes has a client on the volume.
func (r *Record) Mapped() bool { return r.find(func(h Holder) bool { return h.Client != nil }) != nil }

// NoteOutsideUse records the image's size and data, after somebody else may have grown it or written to it.
// Data makes the volume used even after an interrupted format, as the data may be theirs.
func (r *Record) NoteOutsideUse(size int64, hasData bool) {
	r.Spec.Size = size - r.Spec.HeaderSize()
	if hasData {
		r.Content = volume.Used
	}
}

// Disown drops the intents of a volume that nobody holds and that another driver is to have.
// That driver's kernel client on the same host would otherwise pass for one of ours, and be fenced.
func (r *Record) Disown() {
	if len(r.Holders) == 0 {
		r.Intents = nil
	}
}

// AskToFlatten marks the volume to be flattened, if it is still a clone of that snapshot.
func (r *Record) AskToFlatten(parent volume.SnapshotID) {
	if r.Parent != nil && *r.Parent == parent {
		r.Flatten = true
	}
}

// EndFlatten ends a flatten that was done, or called off.
func (r *Record) EndFlatten(done bool) {
	r.Flatten = false
	if done {
		r.Parent = nil
	}
}

// NoteTrashed notes that the image is in the trash, unless the volume has been brought back meanwhile.
func (r *Record) NoteTrashed() { r.Trashed = r.Phase != Ready }

// Retained returns how much longer a deleted volume is to be kept.
func (r *Record) Retained(now time.Time) time.Duration {
	if r.Spec.RetainFor == 0 {
		return 0 // even if the controller that deleted it had a clock that runs ahead
	}
	return max(0, r.Deleted.Add(r.Spec.RetainFor).Sub(now))
}

// Purgeable reports whether the record allows a deleted volume's data to be removed.
func (r *Record) Purgeable(now time.Time) bool {
	return r.Phase == Deleting && r.Trashed && len(r.Snapshots) == 0 && r.Retained(now) == 0
}

// BeginPurge makes a purgeable volume one that can no longer be brought back.
func (r *Record) BeginPurge(now time.Time) {
	if r.Purgeable(now) {
		r.Phase = Purging
	}
}

// CheckRestorable refuses a volume whose purge has begun.
func (r *Record) CheckRestorable() error {
	if r.Phase == Creating {
		return r.CheckReady()
	}
	if r.Phase == Purging {
		return volume.ErrRefused.Errorf("volume %s is past its retention and its data is being removed, "+
			"so it cannot be brought back", r.Spec)
	}
	return nil
}

// Undelete brings a deleted volume back, as the image of that name.
func (r *Record) Undelete(image string) error {
	if err := r.CheckRestorable(); err != nil {
		return err
	}
	r.Phase, r.Deleted, r.Trashed = Ready, time.Time{}, false
	r.Spec.Image = image
	return nil
}
