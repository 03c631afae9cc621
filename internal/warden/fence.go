package warden

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// A repairer sends its removal within repairWindow of its claim, or not at all.
	repairWindow = 3 * time.Second
	// RepairLease is how long a claim must be seen to stand before it counts as
	// abandoned. It covers repairWindow and the timeout of a monitor command.
	RepairLease = 20 * time.Second
	repairPoll  = 200 * time.Millisecond
)

// settle works on the fences under way. It returns nil if there are none, and errAgain after each step.
func (w *Warden) settle(v Volume, record *fence.Record) error {
	if record.Settled() {
		return nil
	}
	if record.Repair != "" {
		return w.awaitRepair(v, record)
	}
	started, targets := w.now(), record.Targets()
	var fenced []fence.Address
	for _, target := range targets {
		listing, err := block(v, target, record.Spec.String())
		switch {
		case err != nil:
		case listing == fence.ListedBriefly:
			err = w.repair(v, record, target.Address)
		default:
			err = cutOff(v, target.Address)
		}
		if err != nil {
			return fmt.Errorf("volume %s stays closed until client %s of node %q is fenced: %w", record.Spec, target.Address, target.Node, err)
		}
		fenced = append(fenced, target.Address)
	}
	record.Confirm(fenced)
	if err := v.Save(record); err != nil {
		return err
	}
	for _, target := range targets {
		w.reportFence(record.Spec, target, started)
	}
	return errAgain
}

func (w *Warden) reportFence(spec volume.Spec, target fence.Target, started time.Time) {
	w.report(Event{Kind: Fenced, Volume: spec, Node: target.Node, Client: target.Address, Message: target.Reason, Took: w.now().Sub(started)})
}

// block puts a client in the ledger and on the blocklist, and returns the entry as it reads back.
func block(v Volume, target fence.Target, volumeName string) (fence.Listing, error) {
	if failpoint.Without("blocklist") {
		return fence.ListedForYears, nil
	}
	if err := v.Note(target, volumeName); err != nil {
		return fence.Unlisted, err
	}
	failpoint.Reach("fence.noted")
	listing, err := v.Listing(target.Address)
	if err != nil || listing != fence.Unlisted {
		return listing, err
	}
	if err := v.Block(target.Address); err != nil {
		return fence.Unlisted, err
	}
	failpoint.Reach("fence.blocklisted")
	if listing, err = v.Listing(target.Address); err == nil && listing == fence.Unlisted {
		err = volume.ErrUnavailable.Errorf("Ceph took the blocklist entry and does not list it")
	}
	return listing, err
}

// cutOff finishes the fence of a client that is on the blocklist.
func cutOff(v Volume, address fence.Address) error {
	if err := v.AwaitLatestMap(); err != nil {
		return err
	}
	if err := v.BreakLock(address); err != nil {
		return err
	}
	failpoint.Reach("fence.unlocked")
	return nil
}

// repair replaces an entry that is too short. The client is off the blocklist
// for a moment, so the repair is claimed in the record, where it holds up every grant.
func (w *Warden) repair(v Volume, record *fence.Record, address fence.Address) error {
	claimed, token := w.now(), record.ClaimRepair()
	if err := v.Save(record); err != nil {
		return err
	}
	failpoint.Reach("repair.claimed")
	// What was read before the claim may have been repaired since.
	listing, err := v.Listing(address)
	if err == nil && listing == fence.ListedBriefly && w.now().Sub(claimed) < repairWindow {
		if err = v.Unblock(address); err == nil {
			failpoint.Reach("repair.removed")
			err = v.Block(address)
		} else if !errors.Is(err, volume.ErrDenied) {
			return err // the removal may still arrive, so the claim stays
		}
	}
	_, releaseErr := Update(v, func(record *fence.Record) error {
		if record.Repair == token {
			record.Repair = ""
		}
		return nil
	})
	if err = errors.Join(err, releaseErr); err != nil {
		return err
	}
	return errAgain
}

// awaitRepair waits a little for somebody else's repair, and drops its claim once that has outlasted the lease.
func (w *Warden) awaitRepair(v Volume, record *fence.Record) error {
	if w.repairs.age(record.Repair, w.now()) >= RepairLease {
		record.Repair = ""
		return saveAndRepeat(v, record)
	}
	if err := v.Sleep(repairPoll, "another controller to lengthen a blocklist entry of volume "+record.Spec.String()); err != nil {
		return err
	}
	return errAgain
}

// Evict fences a controller's connection that went silent in the middle of its work.
// A short entry will do: a controller never uses a connection again once it was blocklisted.
func (w *Warden) Evict(v Volume, spec volume.Spec, address fence.Address, reason string) error {
	started, target := w.now(), fence.Target{Client: fence.Client{Address: address}, Reason: reason}
	if _, err := block(v, target, spec.String()); err != nil {
		return err
	}
	if err := cutOff(v, address); err != nil {
		return err
	}
	w.reportFence(spec, target, started)
	return nil
}

// sightings remembers when each token was first seen.
type sightings struct {
	mu    sync.Mutex
	first map[string]time.Time
}

func (s *sightings) age(token string, now time.Time) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, seen := s.first[token]; !seen {
		if s.first == nil {
			s.first = map[string]time.Time{}
		}
		maps.DeleteFunc(s.first, func(_ string, first time.Time) bool { return now.Sub(first) > time.Hour })
		s.first[token] = now
	}
	return now.Sub(s.first[token])
}
