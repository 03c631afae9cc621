package fencing

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/stopwatch"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A repairer sends its removal within repairWindow of recording its repair, or not at all.
	repairWindow = 3 * time.Second
	// RepairTimeout is how long a repair must be seen to stand before it counts as
	// abandoned. It covers repairWindow and the timeout of a monitor command.
	RepairTimeout = 20 * time.Second
	sessionPoll   = 200 * time.Millisecond
	repairPoll    = 200 * time.Millisecond
	maxRepairAges = 10000
)

// settle works on the fences under way. It returns nil if there are none, and errAgain after each step.
func (f *Fencer) settle(v Volume, rec *record.Record) error {
	if rec.Settled() {
		return nil
	}
	if rec.Repair != "" {
		return f.awaitRepair(v, rec)
	}
	started := f.now()
	targets := rec.Targets()
	var fenced []entity.Address
	for _, target := range targets {
		status, err := block(v, target, rec.Spec.ImagePath())
		switch {
		case err != nil:
		case status == record.ListedBriefly:
			err = f.repair(v, rec, target.Address)
		case rec.Spec.OnCephFS():
			err = endSessions(v, target.Address)
		default:
			err = cutOff(v, target.Address)
		}
		if err != nil {
			return fmt.Errorf("volume %s stays closed until client %s of node %q is fenced: %w",
				rec.Spec, target.Address, target.Node, err)
		}
		fenced = append(fenced, target.Address)
	}
	rec.Confirm(fenced)
	if err := v.Save(rec); err != nil {
		return err
	}
	for _, target := range targets {
		f.reportFence(rec.Spec, target, started)
	}
	return errAgain
}

func (f *Fencer) reportFence(spec volume.Spec, target record.Target, started time.Time) {
	f.report(Event{
		Kind: Fenced, Volume: spec, Node: target.Node, Client: target.Address, Message: target.Reason,
		Took: f.now().Sub(started),
	})
}

// block puts a client in the ledger and on the blocklist, and returns the entry as it reads back.
func block(v Fenceable, target record.Target, volumeName string) (record.BlocklistStatus, error) {
	if failpoint.Without("blocklist") {
		return record.ListedForYears, nil
	}
	if err := v.Note(target, volumeName); err != nil {
		return record.Unlisted, err
	}
	failpoint.Reach("fence.noted")
	status, err := v.BlocklistStatus(target.Address)
	if err != nil || status != record.Unlisted {
		return status, err
	}
	if err := v.Block(target.Address); err != nil {
		return record.Unlisted, err
	}
	failpoint.Reach("fence.blocklisted")
	status, err = v.BlocklistStatus(target.Address)
	if err == nil && status == record.Unlisted {
		err = volume.ErrUnavailable.Errorf("Ceph took the blocklist entry and does not list it")
	}
	return status, err
}

// cutOff finishes the fence of a client that is on the blocklist.
func cutOff(v Fenceable, address entity.Address) error {
	if err := v.AwaitLatestMap(); err != nil {
		return err
	}
	if err := v.BreakLock(address); err != nil {
		return err
	}
	failpoint.Reach("fence.unlocked")
	return nil
}

// endSessions finishes the fence of a CephFS client that is on the blocklist. The volume's other mounts are older than
// the fence, so no new client's OSD map protects them. An MDS that has the map drops the session, which frees its
// locks and raises the epoch barrier: the OSD map that a client must have to use the files which are passed on to it.
func endSessions(servers MetadataServers, address entity.Address) error {
	if failpoint.Without("mds") {
		return nil
	}
	for {
		sessions, err := servers.Barrier()
		if err != nil {
			return err
		}
		if !slices.Contains(sessions, address) {
			failpoint.Reach("fence.unlocked")
			return nil
		}
		if err := servers.Sleep(sessionPoll, "the MDS to drop the session of client "+string(address)); err != nil {
			return err
		}
	}
}

// repair replaces an entry that is too short. The client is off the blocklist
// for a moment, so the repair is noted in the record, where it holds up every grant.
func (f *Fencer) repair(v Volume, rec *record.Record, address entity.Address) error {
	began := f.now()
	token := rec.BeginRepair()
	if err := v.Save(rec); err != nil {
		return err
	}
	failpoint.Reach("repair.claimed")
	// Read the entry again: somebody else may have repaired it before this repair was recorded.
	status, err := v.BlocklistStatus(address)
	if err == nil && status == record.ListedBriefly && f.now().Sub(began) < repairWindow {
		if err = v.Unblock(address); err == nil {
			failpoint.Reach("repair.removed")
			err = v.Block(address)
		} else if !errors.Is(err, volume.ErrDenied) {
			return err // the removal may still arrive, so the repair stays in the record
		}
	}
	_, releaseErr := Apply(v, func(rec *record.Record) { rec.EndRepair(token) })
	if err = errors.Join(err, releaseErr); err != nil {
		return err
	}
	return errAgain
}

// awaitRepair waits a little for somebody else's repair, and ends that repair once it has lasted for RepairTimeout.
func (f *Fencer) awaitRepair(v Volume, rec *record.Record) error {
	if f.repairs.observe(rec.Repair, f.now()) >= RepairTimeout {
		rec.EndRepair(rec.Repair)
		return saveAndRepeat(v, rec)
	}
	awaiting := "another controller to lengthen a blocklist entry of volume " + rec.Spec.String()
	if err := v.Sleep(repairPoll, awaiting); err != nil {
		return err
	}
	return errAgain
}

// repairAges measures for how long each repair has been seen to stand, by its token.
type repairAges struct {
	mu      sync.Mutex
	watches map[string]stopwatch.Stopwatch[string]
}

func (r *repairAges) observe(token string, now time.Time) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.watches) >= maxRepairAges || r.watches == nil {
		r.watches = map[string]stopwatch.Stopwatch[string]{} // forgetting an age only lengthens the wait
	}
	watch := r.watches[token]
	age := watch.Observe(token, now)
	r.watches[token] = watch
	return age
}
