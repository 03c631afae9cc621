package record

import (
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
)

// ForeignClient is a user that the record does not list, with what Ceph says about it.
type ForeignClient struct {
	entity.User
	Blocklisted bool
	// Controller is set for a Palisade controller's connection, and Answers if it replied to a ping.
	Controller bool
	Answers    bool
	Mirror     bool
}

// Verdict is what to do about a ForeignClient.
type Verdict int

// The verdicts.
const (
	// Harmless clients are not users of the volume.
	Harmless Verdict = iota
	// DeadController is a controller's connection that went silent with the image open.
	DeadController
	// Leftover is one of our nodes' unregistered clients, or a blocklisted client's lock.
	Leftover
	// ThirdParty clients are never fenced unless an operator names them.
	ThirdParty
)

// ForeignClients returns the users that the record does not account for.
func (r *Record) ForeignClients(users []entity.User) []entity.User {
	return slices.DeleteFunc(slices.Clone(users), func(u entity.User) bool {
		registered := r.find(func(h Holder) bool { return h.Uses(u.Address) }) != nil
		staleWatch := !u.Locking && slices.Contains(r.Departed, u.Address)
		return registered || staleWatch
	})
}

// Judge decides about a client that the record does not list. Staging is the epoch of the holder that is about to
// map, if any. An intent of that epoch is from an earlier attempt, so its client is a leftover.
func (r *Record) Judge(c ForeignClient, staging uint64) Verdict {
	switch {
	case c.Blocklisted && !c.Locking, c.Mirror && !c.Locking, c.Controller && c.Answers:
		return Harmless
	case c.Controller:
		return DeadController
	case c.Blocklisted, slices.Contains(r.Departed, c.Address):
		return Leftover
	}
	intents := r.intentsOf(c.User)
	switch {
	case len(intents) == 0:
		return ThirdParty
	case slices.ContainsFunc(intents, func(i Intent) bool { return r.underWay(i, staging) }):
		return Harmless
	}
	return Leftover
}

// CondemnLeftover adds a leftover to the clients that must be fenced. An intent accounts for one client only.
func (r *Record) CondemnLeftover(c ForeignClient, staging uint64) {
	target := Target{Client: Client{Address: c.Address}, Reason: "it was gone or blocklisted, and still held the lock"}
	intents := slices.DeleteFunc(r.intentsOf(c.User), func(i Intent) bool { return r.underWay(i, staging) })
	if len(intents) > 0 {
		target.Node, target.Reason = intents[0].Node, "its node mapped the image and never registered"
		r.Withdraw(intents[0].Node, intents[0].Epoch)
	}
	r.Condemn(target)
}

// underWay reports whether the intent's client may yet register.
func (r *Record) underWay(intent Intent, staging uint64) bool {
	return intent.Epoch != staging && r.granted(intent.Epoch) != nil
}

func (r *Record) intentsOf(user entity.User) []Intent {
	return slices.DeleteFunc(slices.Clone(r.Intents), func(i Intent) bool {
		return !user.Kernel || i.Host != user.Address.Host()
	})
}
