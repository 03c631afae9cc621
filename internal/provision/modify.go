package provision

import (
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Modify applies a VolumeAttributesClass, and returns once each mapping of the volume enforces its limits.
func (p *Provisioner) Modify(s *ceph.Session, handle string, parameters map[string]string) error {
	v, err := state.Open(s, handle)
	if err != nil {
		return err
	}
	var before volume.Spec
	rec, err := fencing.Update(v, func(rec *record.Record) error {
		before = rec.Spec
		return rec.Modify(parameters)
	})
	// Not only on a change: an earlier try may have got no further than the record.
	if err != nil || !volume.NamesLimit(parameters) {
		return err
	}
	failpoint.Reach("modify.recorded")
	refusal := p.announceLimits(v, rec)
	if volume.KindOf(refusal) != volume.ErrRefused {
		return refusal
	}
	after := rec.Spec
	rec, err = fencing.Apply(v, func(rec *record.Record) { rec.UndoModify(before, after) })
	if err == nil {
		err = p.announceLimits(v, rec)
	}
	if err != nil && !errors.Is(err, volume.ErrRefused) {
		return err
	}
	return volume.ErrInvalid.Errorf("volume %s cannot have these limits: %w", after, refusal)
}

func (p *Provisioner) announceLimits(v *state.Volume, rec *record.Record) error {
	requests := limitRequests(rec)
	err := noderequest.Ask(v.Session.Context(), p.client, requests)
	if !errors.Is(err, volume.ErrUnavailable) {
		return err
	}
	// A mapping that has ended meanwhile needs no limits.
	if current, loadErr := v.Load(); loadErr == nil && !slices.Equal(limitRequests(current), requests) {
		return p.announceLimits(v, current)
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
