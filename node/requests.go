package node

import (
	"context"

	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

// carryOut does what a controller asks for a mapping.
func (s *Service) carryOut(ctx context.Context, request noderequest.Request) error {
	if request.Verb == noderequest.Limit {
		if a, _ := s.state.load(request.Handle); a != nil && a.Address == request.Client && a.Phase == unstaging {
			return nil // no pod has it, and its limits are lifted for good
		}
		return s.operate(ctx, request.Handle, nil, func(o *operation) error {
			if err := checkMapped(o.attached, request); err != nil {
				return err
			}
			return o.applyLimits(true)
		})
	}
	// Not in turn with the volume's other operations, which may be waiting for the pause to end.
	a, err := s.state.load(request.Handle)
	if err == nil {
		err = checkMapped(a, request)
	}
	switch {
	case err != nil:
		return err
	case request.Verb == noderequest.Pause && a.Mounter == volume.FUSE:
		return s.fuse.Pause(a.Mapping, request.Token)
	case request.Verb == noderequest.Resume && a.Mounter == volume.FUSE:
		return s.fuse.Resume(a.Mapping, request.Token)
	}
	return volume.ErrRefused.Errorf("its plugin cannot %.32s a %s mapping", request.Verb, a.Mounter)
}

func checkMapped(a *attachment, request noderequest.Request) error {
	if a == nil || a.Address != request.Client || a.Device == "" {
		return volume.ErrUnavailable.Errorf("it has no mapping with client %s just now: try again", request.Client)
	}
	return nil
}

// applyLimits gives the mapping the limits in the record. It reads them after the client was
// registered: whoever changes them later sees that client, and tells this node.
func (o *operation) applyLimits(mayHaveSome bool) error {
	rec, err := o.reload()
	if err != nil || !mayHaveSome && rec.Spec.Tuning.Limits == (volume.Limits{}) {
		return err
	}
	a := o.attached
	return o.mapperOf(a).Limit(a.Mapping, a.Device, rec.Spec.Tuning.Limits)
}
