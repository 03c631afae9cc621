package rbd

import (
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Expand grows the image.
func (b *Backend) Expand(v *state.Volume, sizes volume.SizeRange) (int64, error) {
	rec, err := v.LoadReady()
	if err != nil {
		return 0, err
	}
	size, err := sizes.Pick(rec.Spec.Size, rec.Spec.Size)
	if err != nil || size == rec.Spec.Size {
		return size, err
	}
	image, err := b.config.maintain(v)
	if err != nil {
		return 0, err
	}
	if size, err = image.GrowBehind(rec.Spec.HeaderSize(), size); err != nil {
		return 0, err
	}
	failpoint.Reach("expand.grown")
	_, err = fencing.Apply(v, func(rec *record.Record) { rec.Grow(size) })
	return size, err
}

// Modify stores the parameters and tells the holders' nodes. If a node refuses the limits, it undoes the change.
func (*Backend) Modify(v *state.Volume, parameters map[string]string) error {
	var before volume.Spec
	rec, err := fencing.Update(v, func(rec *record.Record) error {
		before = rec.Spec
		return rec.Modify(parameters)
	})
	// Tell the nodes even if the record has not changed, as an earlier try may have died before it did that.
	if err != nil || !volume.NamesLimit(parameters) {
		return err
	}
	failpoint.Reach("modify.recorded")
	refusal := announceLimits(v, rec)
	if volume.KindOf(refusal) != volume.ErrRefused {
		return refusal
	}
	after := rec.Spec
	rec, err = fencing.Apply(v, func(rec *record.Record) { rec.UndoModify(before, after) })
	if err == nil {
		err = announceLimits(v, rec)
	}
	if err != nil && !errors.Is(err, volume.ErrRefused) {
		return err
	}
	return volume.ErrInvalid.Errorf("volume %s cannot have these limits: %w", after, refusal)
}

func announceLimits(v *state.Volume, rec *record.Record) error {
	requests := limitRequests(rec)
	err := noderequest.Ask(v.Session.Context(), v.Session.Client(), requests)
	if !errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	// A mapping that has ended meanwhile needs no limits.
	if current, loadErr := v.Load(); loadErr == nil && !slices.Equal(limitRequests(current), requests) {
		return announceLimits(v, current)
	}
	return err
}

func limitRequests(rec *record.Record) (requests []noderequest.Request) {
	for _, holder := range rec.Holders {
		if holder.State == record.Granted && holder.Client != nil {
			requests = append(requests, noderequest.To(holder, noderequest.Limit, ""))
		}
	}
	return requests
}
