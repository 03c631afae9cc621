package state

import (
	"errors"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

// The calls in this file, ledger.go and sessions.go make a Volume a fencing.Volume.

// Users returns the clients that watch the image or hold its lock. On CephFS it returns the holders' sessions.
func (v *Volume) Users() ([]entity.User, error) {
	if v.ID.OnCephFS() {
		return v.holderSessions()
	}
	if !slices.ContainsFunc(v.loaded, func(h record.Holder) bool { return h.Client != nil }) {
		if unused, err := v.Image().Clients().None(); unused || err != nil {
			return nil, err
		}
	}
	return v.Image().Clients().List()
}

// Ping returns the names of the image's watchers that answer in time.
func (v *Volume) Ping(timeout time.Duration) ([]string, error) {
	return v.Image().Clients().Ping(timeout)
}

// BreakLock breaks the image's lock if that client holds it.
func (v *Volume) BreakLock(address entity.Address) error {
	return v.Image().Clients().BreakLock(address)
}

// CheckSpace gives ErrExhausted if a pool of the volume is full.
func (v *Volume) CheckSpace() error {
	if v.ID.OnCephFS() {
		return v.Pool.Link.CheckSpace(v.Pool.Name, v.dataPool)
	}
	return v.Image().CheckSpace()
}

// Sleep pauses, unless the session ends first.
func (v *Volume) Sleep(duration time.Duration, awaiting string) error {
	return v.Session.Sleep(duration, awaiting)
}

// Identify finds out what Ceph knows about users that the record does not list.
// Those that have left meanwhile are dropped.
func (v *Volume) Identify(users []entity.User) ([]record.ForeignClient, error) {
	blocklist, err := v.Pool.Link.Blocklist()
	if err != nil {
		return nil, err
	}
	clients := make([]record.ForeignClient, len(users))
	for i, user := range users {
		connection, err := Controllers.Get(v.Session, ClientKey(v.ID.Cluster, user.Address))
		if err != nil {
			return nil, err
		}
		status := record.StatusIn(blocklist, user.Address, time.Now())
		clients[i] = record.ForeignClient{
			User: user, Controller: connection.Exists(), Blocklisted: status != record.Unlisted,
		}
	}
	var answered, mirrors []string
	var pingErr, mirrorErr error
	mayAnswer := func(c record.ForeignClient) bool { return c.Controller && !c.Blocklisted }
	if slices.ContainsFunc(clients, mayAnswer) {
		answered, pingErr = v.Ping(pingTimeout)
	}
	mayBeMirror := func(c record.ForeignClient) bool { return !c.Controller && !c.Blocklisted && !c.Kernel }
	if slices.ContainsFunc(clients, mayBeMirror) {
		mirrors, mirrorErr = rbd.MirrorDaemons(v.Pool)
	}
	remaining, err := v.Users()
	for i := range clients {
		clients[i].Answers = slices.Contains(answered, clients[i].Name)
		clients[i].Mirror = slices.Contains(mirrors, clients[i].Name)
	}
	return slices.DeleteFunc(clients, func(c record.ForeignClient) bool {
		return !slices.ContainsFunc(remaining, func(u entity.User) bool { return u.Address == c.Address })
	}), errors.Join(pingErr, mirrorErr, err)
}
