package fencing

import (
	"cmp"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const holderPingTimeout = 5 * time.Second

// vet clears away what our own dead clients left, and refuses if a foreign client has the image.
func (f *Fencer) vet(v Volume, rec *record.Record, users []entity.User, asker string, staging uint64) error {
	foreign, err := f.sweep(v, rec, users, staging)
	if err != nil || len(foreign) == 0 {
		return err
	}
	return f.refuseForeign(rec, foreign[0], asker)
}

// sweep fences our own dead clients among the users, and returns the foreign ones.
func (f *Fencer) sweep(
	v Volume, rec *record.Record, users []entity.User, staging uint64,
) (foreign []entity.User, err error) {
	clients, err := identify(v, rec, users)
	if err != nil {
		return nil, err
	}
	for _, client := range clients {
		switch rec.Judge(client, staging) {
		case record.Harmless:
		case record.ThirdParty:
			foreign = append(foreign, client.User)
		case record.Leftover:
			rec.CondemnLeftover(client, staging)
			return nil, saveAndRepeat(v, rec)
		case record.DeadController:
			image := openImage{volume: v, spec: rec.Spec, blocklisted: client.Blocklisted}
			_, err := f.EvictIfAbandoned(image, Lease{Owner: client.Address})
			return nil, cmp.Or(err, errAgain)
		}
	}
	return foreign, nil
}

// identify returns the users that the record does not list.
func identify(v Volume, rec *record.Record, users []entity.User) ([]record.ForeignClient, error) {
	unlisted := rec.ForeignClients(users)
	if len(unlisted) == 0 {
		return nil, nil
	}
	clients, err := v.Identify(unlisted)
	if err != nil {
		return nil, err
	}
	// A client that registered after the record was read is not foreign, so start over if the record has changed.
	current, err := v.Load()
	if err == nil && current.Stored() != rec.Stored() {
		err = errAgain
	}
	return clients, err
}

// ClearForMaintenance returns once the image can be changed without harm to
// its holders. Librbd blocklists a lock holder that does not answer, so each must answer first.
func (f *Fencer) ClearForMaintenance(v Volume) (*record.Record, error) {
	rec, _, _, err := f.clear(v)
	return rec, err
}

// ClearForPause is ClearForMaintenance for a caller that has to stop every writer, so it refuses any foreign client.
// It also returns the image's users.
func (f *Fencer) ClearForPause(v Volume) (*record.Record, []entity.User, error) {
	rec, users, foreign, err := f.clear(v)
	if err == nil && len(foreign) > 0 {
		err = rec.InForeignUse(foreign[0])
	}
	return rec, users, err
}

func (f *Fencer) clear(v Volume) (rec *record.Record, users, foreign []entity.User, err error) {
	rec, err = Update(v, func(rec *record.Record) (err error) {
		if err := f.settle(v, rec); err != nil {
			return err
		}
		if users, err = v.Users(); err != nil {
			return err
		}
		if foreign, err = f.sweep(v, rec, users, 0); err != nil {
			return err
		}
		return f.checkAnswering(v, rec, users, foreign)
	})
	return rec, users, foreign, err
}

func (f *Fencer) checkAnswering(v Volume, rec *record.Record, users, foreign []entity.User) error {
	writers := slices.DeleteFunc(slices.Clone(rec.Holders), func(h record.Holder) bool {
		return h.Client == nil || !h.Writes()
	})
	var answered []string
	if len(foreign) > 0 || slices.ContainsFunc(writers, func(h record.Holder) bool { return h.Watching(users) }) {
		var err error
		if answered, err = v.Ping(holderPingTimeout); err != nil {
			return err
		}
	}
	for _, writer := range writers {
		answers := func(u entity.User) bool { return writer.Uses(u.Address) && slices.Contains(answered, u.Name) }
		if !slices.ContainsFunc(users, answers) {
			return volume.ErrUnavailable.Errorf(`volume %s is held by node %q (%s), whose client does not answer: `+
				`try again when it is back, or fence it with "%s"`,
				rec.Spec, writer.Node, writer.Describe(f.heartbeatOf(writer.Node)),
				record.ReleaseCommand(rec.Spec.Image, writer.Node, len(rec.Holders)))
		}
	}
	for _, user := range foreign {
		if user.Locking && !slices.Contains(answered, user.Name) {
			return rec.InForeignUse(user)
		}
	}
	return nil
}
