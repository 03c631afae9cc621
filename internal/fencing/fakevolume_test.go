package fencing_test

import (
	"cmp"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// fakeVolume is one volume in memory. It keeps what was done to Ceph, in order.
type fakeVolume struct {
	stored    string
	users     []entity.User
	blocklist map[entity.Address]record.BlocklistStatus
	// controllers are the connections of controllers, and mute the users that answer no ping.
	controllers, mute      []entity.Address
	blockErr, mdsErr, full error
	now                    time.Time
	done                   []string
}

func (v *fakeVolume) Load() (*record.Record, error) { return record.Decode(v.stored) }

func (v *fakeVolume) Save(rec *record.Record) (err error) {
	if rec.Stored() != v.stored {
		return volume.ErrConflict
	}
	v.stored, err = rec.Encode()
	return err
}

func (v *fakeVolume) Users() ([]entity.User, error) { return slices.Clone(v.users), nil }

func (v *fakeVolume) Identify(users []entity.User) (clients []record.ForeignClient, _ error) {
	for _, user := range users {
		clients = append(clients, record.ForeignClient{
			User: user, Blocklisted: v.blocklist[user.Address] != record.Unlisted,
			Controller: slices.Contains(v.controllers, user.Address), Answers: !slices.Contains(v.mute, user.Address),
		})
	}
	return clients, nil
}

func (v *fakeVolume) Ping(time.Duration) (names []string, _ error) {
	for _, user := range v.users {
		if !slices.Contains(v.mute, user.Address) {
			names = append(names, user.Name)
		}
	}
	return names, nil
}

func (v *fakeVolume) Abandoned(entity.Address) (bool, error) { return true, nil }
func (v *fakeVolume) CheckSpace() error                      { return v.full }
func (v *fakeVolume) HostEntry(string) (string, error)       { return "", nil }

func (v *fakeVolume) BlocklistStatus(address entity.Address) (record.BlocklistStatus, error) {
	return v.blocklist[address], nil
}

func (v *fakeVolume) did(step string) error {
	v.done = append(v.done, step)
	return nil
}

func (v *fakeVolume) Note(record.Target, string) error { return v.did("ledger") }
func (v *fakeVolume) AwaitLatestMap() error            { return v.did("map") }

func (v *fakeVolume) BreakLock(address entity.Address) error {
	v.users = slices.DeleteFunc(v.users, func(user entity.User) bool { return user.Address == address })
	return v.did("unlock")
}

// Block keeps an entry's first expiry, as Ceph does.
func (v *fakeVolume) Block(address entity.Address) error {
	if v.blockErr != nil {
		return v.blockErr
	}
	if v.blocklist[address] == record.Unlisted {
		v.blocklist[address] = record.ListedForYears
	}
	return v.did("block")
}

func (v *fakeVolume) Unblock(address entity.Address) error {
	delete(v.blocklist, address)
	return v.did("unblock")
}

func (v *fakeVolume) Sleep(duration time.Duration, _ string) error {
	v.now = v.now.Add(duration)
	return nil
}

// Barrier drops the sessions of blocklisted clients only after it has listed them, as an MDS that is slow would.
func (v *fakeVolume) Barrier() (sessions []entity.Address, _ error) {
	for _, user := range v.users {
		sessions = append(sessions, user.Address)
	}
	v.users = slices.DeleteFunc(v.users, func(u entity.User) bool { return v.blocklist[u.Address] != record.Unlisted })
	return sessions, cmp.Or(v.mdsErr, v.did("barrier"))
}
