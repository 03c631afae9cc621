package state

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const recordKey = "record"

// Volume is one image and its record, for the length of a session.
type Volume struct {
	Session *ceph.Session
	ID      volume.ID
	Pool    *ceph.Pool

	// loaded are the holders as last read.
	loaded []record.Holder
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
	pool, err := s.Pool(id.Place)
	if err != nil {
		return nil, err
	}
	return At(s, pool, id.Image), nil
}

// Lookup opens a volume in any phase, and loads its record. It returns nil for one that does not exist.
func Lookup(s *ceph.Session, id volume.ID) (*Volume, *record.Record, error) {
	v, err := OpenID(s, id)
	if err != nil {
		return nil, nil, volume.IgnoreNotFound(err)
	}
	rec, err := v.Load()
	if err != nil {
		return nil, nil, volume.IgnoreNotFound(err)
	}
	return v, rec, nil
}

// At returns the volume of an image in a pool that is open.
func At(s *ceph.Session, pool *ceph.Pool, imageID string) *Volume {
	return &Volume{Session: s, ID: volume.ID{Place: pool.Place, Image: imageID}, Pool: pool}
}

// Read opens a volume that has not been deleted, and loads its record.
func Read(s *ceph.Session, handle string) (*Volume, *record.Record, error) {
	v, err := Open(s, handle)
	if err != nil {
		return nil, nil, err
	}
	rec, err := v.Load()
	if err != nil {
		return nil, nil, err
	}
	return v, rec, rec.CheckReady()
}

// Image returns the volume's image, for reading.
func (v *Volume) Image() rbd.Image { return v.ImageOn(v.Pool) }

// ImageOn returns the volume's image as another connection to its pool reaches it.
func (v *Volume) ImageOn(pool *ceph.Pool) rbd.Image { return rbd.Image{Pool: pool, ID: v.ID.Image} }

func (v *Volume) table() omap.Table { return omap.Of(v.Pool, "palisade.volume."+v.ID.Image) }

// Load reads the record. ErrNotFound means that there is none. A volume of another state pool is refused.
func (v *Volume) Load() (*record.Record, error) {
	values, err := v.table().GetAll(recordKey, markKey)
	if err != nil {
		return nil, err
	}
	stored := values[recordKey]
	v.mark = values[markKey]
	if stored == "" {
		return nil, volume.ErrNotFound.Errorf("volume %s does not exist", v.ID)
	}
	rec, err := record.Decode(stored)
	if err != nil {
		return nil, volume.ErrRefused.Errorf("volume %s: %w", v.ID, err)
	}
	if err := v.checkStatePool(rec); err != nil {
		return nil, err
	}
	v.loaded = slices.Clone(rec.Holders)
	return rec, nil
}

// Save stores a changed record if nobody else has since it was loaded, or
// returns volume.ErrConflict. A record can be saved once: load it again for more.
func (v *Volume) Save(rec *record.Record) error {
	encoded, err := rec.Encode()
	if err != nil || encoded == rec.Stored() {
		return err
	}
	mark, err := v.nextMark(rec)
	if err != nil {
		return err
	}
	err = v.table().SwapAll(
		omap.Change{Key: recordKey, Old: rec.Stored(), New: encoded},
		omap.Change{Key: markKey, Old: v.mark, New: mark})
	if err != nil {
		return err
	}
	v.mark = mark
	for _, holder := range v.loaded {
		if rec.Holder(holder.Node, holder.Handle) != nil {
			continue
		}
		failpoint.Reach("holder.removed")
		// A holding that stays behind is found out by the next unpublish, or when its node reaches the limit.
		if err := Holdings.Remove(v.Session, HoldingKey(holder.Node, holder.Handle)); err != nil {
			slog.Warn("could not unlist a holding", "node", holder.Node, "volume", rec.Spec.String(), "error", err)
		}
	}
	return nil
}

// Erase removes the record, unless it has changed since it was loaded.
func (v *Volume) Erase(rec *record.Record) error {
	return v.table().Destroy(recordKey, rec.Stored())
}

// Users returns the clients that watch the image or hold its lock.
func (v *Volume) Users() ([]entity.User, error) {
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
func (v *Volume) CheckSpace() error { return v.Image().CheckSpace() }

// Sleep pauses, unless the session ends first.
func (v *Volume) Sleep(duration time.Duration, awaiting string) error {
	return v.Session.Sleep(duration, awaiting)
}

// Identify finds out what Ceph knows about users that the record does not list. Those that have left meanwhile are dropped.
func (v *Volume) Identify(users []entity.User) ([]record.ForeignClient, error) {
	blocklist, err := v.Pool.Link.Blocklist()
	if err != nil {
		return nil, err
	}
	strangers := make([]record.ForeignClient, len(users))
	for i, user := range users {
		connection, err := Controllers.Get(v.Session, ClientKey(v.ID.Cluster, user.Address))
		if err != nil {
			return nil, err
		}
		strangers[i] = record.ForeignClient{User: user, Controller: connection.Exists(), Blocklisted: record.StatusIn(blocklist, user.Address, time.Now()) != record.Unlisted}
	}
	var answered, mirrors []string
	var pingErr, mirrorErr error
	if slices.ContainsFunc(strangers, func(s record.ForeignClient) bool { return s.Controller && !s.Blocklisted }) {
		answered, pingErr = v.Ping(pingTimeout)
	}
	if slices.ContainsFunc(strangers, func(s record.ForeignClient) bool { return !s.Controller && !s.Blocklisted && !s.Kernel }) {
		mirrors, mirrorErr = rbd.MirrorDaemons(v.Pool)
	}
	remaining, err := v.Users()
	for i := range strangers {
		strangers[i].Answers = slices.Contains(answered, strangers[i].Name)
		strangers[i].Mirror = slices.Contains(mirrors, strangers[i].Name)
	}
	return slices.DeleteFunc(strangers, func(s record.ForeignClient) bool {
		return !slices.ContainsFunc(remaining, func(u entity.User) bool { return u.Address == s.Address })
	}), errors.Join(pingErr, mirrorErr, err)
}
