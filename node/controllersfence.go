package node

import (
	"errors"
	"fmt"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/state/jobs"
	"github.com/palisade-csi/palisade/internal/volume"
)

var errControllersFence = errors.New("a controller must fence it")

// asNodeHasIt returns a volume that gives errControllersFence at a fence which a node's key cannot finish.
func asNodeHasIt(v *state.Volume) fencing.Volume {
	if v.ID.OnCephFS() {
		return withoutFencing{v}
	}
	return withoutRepairs{v}
}

// withoutFencing is a CephFS volume as a node has it. Only controllers fence there, so that a node's key need not
// command the MDS. A fence begins with its note in the ledger, so that is where this stops it.
type withoutFencing struct{ *state.Volume }

func (withoutFencing) Note(record.Target, string) error { return errControllersFence }

// withoutRepairs is an image as a node has it. The node fences by itself, unless Ceph has listed the client too
// briefly: that entry must be removed first, which only the controllers' key may do.
type withoutRepairs struct{ *state.Volume }

func (v withoutRepairs) Unblock(address entity.Address) error {
	err := v.Volume.Unblock(address)
	if errors.Is(err, volume.ErrDenied) {
		// It must stay a denial, by which the repair knows that no removal is on its way.
		return fmt.Errorf("%w: %w", errControllersFence, err)
	}
	return err
}

// awaitControllersFence has a controller finish the fences that the record asks for.
func awaitControllersFence(v *state.Volume) error {
	const poll = 200 * time.Millisecond
	if err := jobs.Add(v.Session, v.ID); err != nil {
		return err
	}
	for {
		rec, err := v.Load()
		if err != nil || rec.Settled() {
			return err
		}
		awaiting := "a controller to fence an earlier mount of volume " + rec.Spec.String() + ": see its log"
		if err := v.Sleep(poll, awaiting); err != nil {
			return err
		}
	}
}
