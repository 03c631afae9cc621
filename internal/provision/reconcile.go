package provision

import (
	"context"
	"errors"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// Whatever a waiting volume waits for schedules it again. This is in case somebody has done that by hand.
	lookAgainAfter = 10 * time.Minute
	// A deleted volume that has no snapshot is kept only by somebody else's, whose removal schedules nothing.
	keeperPoll = time.Minute
	// Nothing tells a volume that a mapping of its former clone has ended.
	formerClonePoll = 5 * time.Second
)

// Run does the background work until ctx ends.
func (p *Provisioner) Run(ctx context.Context) {
	go p.leases.Sweep(ctx)
	p.jobs.Run(ctx, p.Reconcile)
}

// Reconcile sweeps, flattens and purges. A mapping of a former clone can last for months, so with polling it looks
// no further while there is one.
func (p *Provisioner) Reconcile(s *ceph.Session, id volume.ID, polling bool) (time.Duration, error) {
	v, rec, err := state.Lookup(s, id)
	if rec == nil {
		return 0, err
	}
	awaitsMapping, err := p.releaseFormerClones(v)
	if err != nil || awaitsMapping && polling {
		return formerClonePoll, err
	}
	wait, err := p.advance(v, rec)
	if awaitsMapping && err == nil {
		wait = formerClonePoll
	}
	return wait, err
}

// advance does all that can be done now, and returns what Reconcile does.
func (p *Provisioner) advance(v *state.Volume, rec *record.Record) (time.Duration, error) {
	swept, err := p.sweepSnapshots(v, rec)
	var flattenErr error
	if rec.Flatten {
		flattenErr = p.leases.AsOnlyWorker(v, func(maintenance *ceph.Pool) error { return p.flatten(v, maintenance) })
	}
	// A flatten that has filled its pool must not hold up the purge that makes room.
	if err == nil && rec.Phase != record.Ready {
		var gone bool
		if gone, err = p.reap(v, rec); gone {
			return 0, err
		}
	}
	switch err = errors.Join(err, flattenErr); {
	case err != nil || rec.Phase == record.Ready && swept:
		return 0, err
	case rec.Phase == record.Ready:
		return lookAgainAfter, nil
	}
	if wait := rec.Retained(time.Now()); wait > 0 {
		return min(wait, lookAgainAfter), nil
	}
	if len(rec.Snapshots) == 0 {
		return keeperPoll, nil
	}
	return lookAgainAfter, nil
}
