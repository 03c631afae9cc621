package store

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fence"
	"github.com/palisade-csi/palisade/internal/volume"
)

const recordKey = "record"

// Volume is one image and its record, for the length of a session.
type Volume struct {
	Session *ceph.Session
	ID      volume.ID
	Pool    *ceph.Pool

	// loaded are the holders as last read.
	loaded []fence.Holder
	// handle is set where the volume was found by another than its id.
	handle string
	// mark is the value of markKey as last read. Where it is empty, listed says whether the state pool lists the volume.
	mark   string
	listed bool
}

// Open finds the volume that a CSI handle names. ErrNotFound means that there is none.
// An image that Palisade did not create gets its record here, when it is first used.
func Open(s *ceph.Session, handle string) (*Volume, error) {
	id, err := volume.ParseID(handle)
	if err != nil {
		return openInherited(s, handle)
	}
	return OpenID(s, id)
}

// OpenID is Open for an id.
func OpenID(s *ceph.Session, id volume.ID) (*Volume, error) {
	link, err := s.Link(id.Cluster)
	if err != nil {
		return nil, err
	}
	pool, err := link.Pool(id.Place)
	if err != nil {
		return nil, err
	}
	return At(s, pool, id.Image), nil
}

// At returns the volume of an image in a pool that is open.
func At(s *ceph.Session, pool *ceph.Pool, imageID string) *Volume {
	return &Volume{Session: s, ID: volume.ID{Place: pool.Place, Image: imageID}, Pool: pool}
}

// Read opens a volume that has not been deleted, and loads its record.
func Read(s *ceph.Session, handle string) (*Volume, *fence.Record, error) {
	v, err := Open(s, handle)
	if err != nil {
		return nil, nil, err
	}
	record, err := v.Load()
	if err != nil {
		return nil, nil, err
	}
	return v, record, record.CheckReady()
}

func (v *Volume) table() ceph.Table { return v.Pool.Table("palisade.volume." + v.ID.Image) }

// Load reads the record. ErrNotFound means that there is none. A volume of another state pool is refused.
func (v *Volume) Load() (*fence.Record, error) {
	values, err := v.table().GetAll(recordKey, markKey)
	if err != nil {
		return nil, err
	}
	stored := values[recordKey]
	v.mark = values[markKey]
	if stored == "" {
		return nil, volume.ErrNotFound.Errorf("volume %s does not exist", v.ID)
	}
	record, err := fence.Decode(stored)
	if err != nil {
		return nil, volume.ErrRefused.Errorf("volume %s: %w", v.ID, err)
	}
	if err := v.checkStatePool(record); err != nil {
		return nil, err
	}
	v.loaded = slices.Clone(record.Holders)
	return record, nil
}

// Save stores a changed record if nobody else has since it was loaded, or
// returns fence.ErrConflict. A record can be saved once: load it again for more.
func (v *Volume) Save(record *fence.Record) error {
	encoded, err := record.Encode()
	if err != nil || encoded == record.Stored() {
		return err
	}
	mark, err := v.nextMark(record)
	if err != nil {
		return err
	}
	err = v.table().SwapAll(
		ceph.Change{Key: recordKey, Old: record.Stored(), New: encoded},
		ceph.Change{Key: markKey, Old: v.mark, New: mark})
	if err != nil {
		return err
	}
	v.mark = mark
	for _, holder := range v.loaded {
		if record.Holder(holder.Node, holder.Handle) != nil {
			continue
		}
		failpoint.Reach("holder.removed")
		// A holding that stays behind is found out by the next unpublish, or when its node reaches the limit.
		if err := Holdings.Remove(v.Session, HoldingKey(holder.Node, holder.Handle)); err != nil {
			slog.Warn("could not unlist a holding", "node", holder.Node, "volume", record.Spec.String(), "error", err)
		}
	}
	return nil
}

// Erase removes the record, unless it has changed since it was loaded.
func (v *Volume) Erase(record *fence.Record) error {
	return v.table().Destroy(recordKey, record.Stored())
}

// Users returns the clients that watch the image or hold its lock.
func (v *Volume) Users() ([]fence.User, error) {
	if !slices.ContainsFunc(v.loaded, func(h fence.Holder) bool { return h.Client != nil }) {
		if unused, err := v.Pool.Unused(v.ID.Image); unused || err != nil {
			return nil, err
		}
	}
	return v.Pool.Users(v.ID.Image)
}

// Ping returns the names of the image's watchers that answer in time.
func (v *Volume) Ping(timeout time.Duration) ([]string, error) {
	return v.Pool.Ping(v.ID.Image, timeout)
}

// BreakLock breaks the image's lock if that client holds it.
func (v *Volume) BreakLock(address fence.Address) error { return v.Pool.BreakLock(v.ID.Image, address) }

// CheckSpace gives ErrExhausted if a pool of the volume is full.
func (v *Volume) CheckSpace() error { return v.Pool.CheckSpace(v.ID.Image) }

// Sleep pauses, unless the session ends first.
func (v *Volume) Sleep(duration time.Duration, awaiting string) error {
	return v.Session.Sleep(duration, awaiting)
}

// Identify finds out what Ceph knows about users that the record does not list. Those that have left meanwhile are dropped.
func (v *Volume) Identify(users []fence.User) ([]fence.Stranger, error) {
	blocklist, err := v.Pool.Blocklist()
	if err != nil {
		return nil, err
	}
	strangers := make([]fence.Stranger, len(users))
	for i, user := range users {
		connection, err := Controllers.Get(v.Session, ClientKey(v.ID.Cluster, user.Address))
		if err != nil {
			return nil, err
		}
		strangers[i] = fence.Stranger{User: user, Controller: connection.Exists(), Blocklisted: blocklist.Listing(user.Address) != fence.Unlisted}
	}
	var answered, mirrors []string
	var pingErr, mirrorErr error
	if slices.ContainsFunc(strangers, func(s fence.Stranger) bool { return s.Controller && !s.Blocklisted }) {
		answered, pingErr = v.Ping(pingTimeout)
	}
	if slices.ContainsFunc(strangers, func(s fence.Stranger) bool { return !s.Controller && !s.Blocklisted && !s.Kernel }) {
		mirrors, mirrorErr = v.Pool.MirrorDaemons()
	}
	remaining, err := v.Users()
	for i := range strangers {
		strangers[i].Answers = slices.Contains(answered, strangers[i].Name)
		strangers[i].Mirror = slices.Contains(mirrors, strangers[i].Name)
	}
	return slices.DeleteFunc(strangers, func(s fence.Stranger) bool {
		return !slices.ContainsFunc(remaining, func(u fence.User) bool { return u.Address == s.Address })
	}), errors.Join(pingErr, mirrorErr, err)
}
