package node

import (
	"context"

	"github.com/palisade-csi/palisade/internal/state/noderequest"
	"github.com/palisade-csi/palisade/internal/volume"
)

// handleRequest does what a controller asks for a mapping.
func (s *Service) handleRequest(ctx context.Context, request noderequest.Request) error {
	if request.Verb == noderequest.Limit {
		a, _ := s.state.load(request.Handle)
		if a != nil && a.Address == request.Client && a.Phase == phaseUnstaging {
			return nil // no pod has it, and its limits are lifted for good
		}
		return s.operate(ctx, request.Handle, nil, func(o *operation) error {
			if err := checkMapped(o.attached, request); err != nil {
				return err
			}
			return ioLimits{o, o.attached}.update()
		})
	}
	// This takes no lock: the operation that has it may be waiting for the pause to end.
	a, err := s.state.load(request.Handle)
	if err == nil {
		err = checkMapped(a, request)
	}
	switch {
	case err != nil:
		return err
	case request.Verb == noderequest.Pause && a.Mounter == volume.FUSE:
		return s.paths.fuse().Pause(a.Mapping, request.Token)
	case request.Verb == noderequest.Resume && a.Mounter == volume.FUSE:
		return s.paths.fuse().Resume(a.Mapping, request.Token)
	}
	return volume.ErrRefused.Errorf("its plugin cannot %.32s a %s mapping", request.Verb, a.Mounter)
}

func checkMapped(a *attachment, request noderequest.Request) error {
	if a == nil || a.Address != request.Client || a.Device == "" {
		return volume.ErrUnavailable.Errorf("it has no mapping with client %s just now: try again", request.Client)
	}
	return nil
}
