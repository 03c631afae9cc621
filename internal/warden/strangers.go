package warden

import (
	"cmp"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/volume"
)

const holderPingTimeout = 5 * time.Second

// vet clears away what our own dead clients left, and refuses if a foreign client has the image.
func (w *Warden) vet(v Volume, record *fence.Record, users []fence.User, asker string, staging uint64) error {
	foreign, err := w.sweep(v, record, users, staging)
	if err != nil || len(foreign) == 0 {
		return err
	}
	return w.refuseForeign(record, foreign[0], asker)
}

// sweep fences our own dead clients among the users, and returns the foreign ones.
func (w *Warden) sweep(v Volume, record *fence.Record, users []fence.User, staging uint64) (foreign []fence.User, err error) {
	strangers, err := identify(v, record, users)
	if err != nil {
		return nil, err
	}
	for _, stranger := range strangers {
		switch record.Judge(stranger, staging) {
		case fence.Harmless:
		case fence.Foreign:
			foreign = append(foreign, stranger.User)
		case fence.Leftover:
			record.CondemnLeftover(stranger, staging)
			return nil, saveAndRepeat(v, record)
		case fence.DeadController:
			return nil, cmp.Or(w.evictIfAbandoned(v, record, stranger), errAgain)
		}
	}
	return foreign, nil
}

func (w *Warden) evictIfAbandoned(v Volume, record *fence.Record, controller fence.Stranger) error {
	if !controller.Blocklisted {
		if abandoned, err := v.Abandoned(controller.Address); !abandoned {
			return err
		}
	}
	return w.Evict(v, record.Spec, controller.Address, "a controller went silent with the image open")
}

// identify returns the users that the record does not list.
func identify(v Volume, record *fence.Record, users []fence.User) ([]fence.Stranger, error) {
	unlisted := record.Strangers(users)
	if len(unlisted) == 0 {
		return nil, nil
	}
	strangers, err := v.Identify(unlisted)
	if err != nil {
		return nil, err
	}
	// A client that registered after the record was read is no stranger.
	current, err := v.Load()
	if err == nil && current.Stored() != record.Stored() {
		err = errAgain
	}
	return strangers, err
}

// ClearForMaintenance returns once the image can be changed without harm to
// its holders. Librbd blocklists a lock holder that does not answer, so each must answer first.
func (w *Warden) ClearForMaintenance(v Volume) (*fence.Record, error) {
	record, _, _, err := w.clear(v)
	return record, err
}

// ClearForPause is ClearForMaintenance for a caller that has to stop every writer, so it refuses any foreign client.
// It also returns the image's users.
func (w *Warden) ClearForPause(v Volume) (*fence.Record, []fence.User, error) {
	record, users, foreign, err := w.clear(v)
	if err == nil && len(foreign) > 0 {
		err = record.InForeignUse(foreign[0])
	}
	return record, users, err
}

func (w *Warden) clear(v Volume) (record *fence.Record, users, foreign []fence.User, err error) {
	record, err = Update(v, func(record *fence.Record) (err error) {
		if err := w.settle(v, record); err != nil {
			return err
		}
		if users, err = v.Users(); err != nil {
			return err
		}
		if foreign, err = w.sweep(v, record, users, 0); err != nil {
			return err
		}
		return w.checkAnswering(v, record, users, foreign)
	})
	return record, users, foreign, err
}

func (w *Warden) checkAnswering(v Volume, record *fence.Record, users, foreign []fence.User) error {
	writers := slices.DeleteFunc(slices.Clone(record.Holders), func(h fence.Holder) bool { return h.Client == nil || !h.Writes() })
	var answered []string
	if len(foreign) > 0 || slices.ContainsFunc(writers, func(h fence.Holder) bool { return h.Watching(users) }) {
		var err error
		if answered, err = v.Ping(holderPingTimeout); err != nil {
			return err
		}
	}
	for _, writer := range writers {
		if !slices.ContainsFunc(users, func(u fence.User) bool { return writer.Uses(u.Address) && slices.Contains(answered, u.Name) }) {
			return volume.ErrUnavailable.Errorf(`volume %s is held by node %q (%s), whose client does not answer: `+
				`try again when it is back, or fence it with "%s"`,
				record.Spec, writer.Node, writer.Describe(w.pulse(writer.Node)),
				fence.ReleaseCommand(record.Spec.Image, writer.Node, len(record.Holders)))
		}
	}
	for _, user := range foreign {
		if user.Locking && !slices.Contains(answered, user.Name) {
			return record.InForeignUse(user)
		}
	}
	return nil
}
