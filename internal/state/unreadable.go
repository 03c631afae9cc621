package state

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Unreadable is the health of a volume that cannot be read for that reason.
func Unreadable(problem error) volume.Health {
	reason := volume.CephUnreachable
	switch {
	case errors.Is(problem, record.ErrUnreadable):
		reason = volume.RecordUnreadable
	case errors.Is(problem, ErrOtherStatePool):
		reason = volume.OtherStatePool
	case errors.Is(problem, ceph.ErrHostBlocklisted):
		reason = volume.HostBlocklisted
	case volume.KeyRefused(problem):
		reason = volume.AccessDenied
	}
	return volume.Health{{Severity: volume.Inaccessible, Reason: reason, Message: problem.Error()}}
}
