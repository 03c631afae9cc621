package record

import (
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
)

// View is a read-only CephFS volume that shows a snapshot.
type View struct {
	Volume volume.ID `json:"volume"`
	// Token is the snapshot's.
	Token string `json:"token"`
}

// NewSubvolume returns the record of a CephFS volume that is yet to be made. It is never formatted.
// Parent is the snapshot to copy or show, or nil.
func NewSubvolume(spec volume.Spec, incarnation string, parent *volume.SnapshotID) *Record {
	r := New(spec, volume.Used, incarnation)
	r.Phase, r.Parent = Creating, parent
	return r
}

// FinishCreating makes the volume ready, at that place.
func (r *Record) FinishCreating(made volume.Subvolume) error {
	if r.Phase == Creating {
		r.Phase, r.Spec.Subvolume, r.Tried = Ready, made, time.Time{}
	}
	return r.CheckReady()
}

// AbandonCreating gives up on a volume that no caller has been given, so that whatever exists of it is purged.
func (r *Record) AbandonCreating(now time.Time) {
	if r.Phase == Creating {
		r.Phase, r.Deleted, r.Trashed = Purging, now, true
	}
}

// unwantedAfter is far longer than the provisioner waits between two tries.
const unwantedAfter = 24 * time.Hour

// NoteTried notes that somebody still wants a volume that is being created.
func (r *Record) NoteTried(now time.Time) {
	if r.Phase == Creating {
		r.Tried = now
	}
}

// AbandonIfUnwanted gives up on a volume that nobody has asked for again, as when its claim has been deleted.
func (r *Record) AbandonIfUnwanted(now time.Time) {
	if !r.Tried.IsZero() && now.Sub(r.Tried) > unwantedAfter {
		r.AbandonCreating(now)
	}
}

// AddView keeps a snapshot for a view. A deleted snapshot is taken only while another view still keeps it,
// as its removal may otherwise have begun.
func (r *Record) AddView(view View) error {
	snapshot := r.Snapshot(view.Token)
	if snapshot == nil || snapshot.State != volume.SnapshotReady && !r.Viewed(view.Token) {
		return volume.ErrNotFound.Errorf("the snapshot of volume %s has been deleted", r.Spec)
	}
	if !slices.Contains(r.Views, view) {
		r.Views = append(r.Views, view)
	}
	return nil
}

// DropView is for a view whose own record is gone, or is being purged.
func (r *Record) DropView(view View) {
	r.Views = slices.DeleteFunc(r.Views, func(v View) bool { return v == view })
}

// Viewed reports whether a view keeps the snapshot of that token.
func (r *Record) Viewed(token string) bool {
	return slices.ContainsFunc(r.Views, func(v View) bool { return v.Token == token })
}
