package state

import (
	"log/slog"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

const recordKey = "record"

// Volume is one image or subvolume and its record, for the length of a session.
type Volume struct {
	Session *ceph.Session
	ID      volume.ID
	Pool    *ceph.Pool
	// Alias is the handle that the volume was found by, where that is not its id.
	Alias string

	// loaded are the holders as last read.
	loaded []record.Holder
	// dataPool is that of a CephFS volume, as last read.
	dataPool string
	// mark is the value of markKey as last read. If it is empty, listed says whether the state pool lists the volume.
	mark   string
	listed bool
	// draft, where set, is what Load returns for as long as the stored record is draftOver.
	draft, draftOver string
}

// Open returns the volume of an id. ErrNotFound means that its pool is gone.
func Open(s *ceph.Session, id volume.ID) (*Volume, error) {
	pool, err := s.Pool(id.Place)
	if err != nil {
		return nil, err
	}
	return At(s, pool, id.Image), nil
}

// Lookup opens a volume in any phase, and loads its record. It returns nil for one that does not exist.
func Lookup(s *ceph.Session, id volume.ID) (*Volume, *record.Record, error) {
	v, err := Open(s, id)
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
	if v.draft != "" && stored == v.draftOver {
		return record.Decode(v.draft)
	}
	if stored == "" {
		return nil, volume.ErrNotFound.Errorf("volume %s does not exist", v.ID)
	}
	rec, err := record.Decode(stored)
	if err != nil {
		return nil, volume.ErrRefused.Errorf("volume %s: %w", v.ID, err)
	}
	if rec.Spec.OnCephFS() != v.ID.OnCephFS() { // an id that was written by hand
		return nil, volume.ErrRefused.Errorf("volume %s is of another kind than its id, %s, says", rec.Spec, v.ID)
	}
	if err := v.checkStatePool(rec); err != nil {
		return nil, err
	}
	v.loaded, v.dataPool = slices.Clone(rec.Holders), rec.Spec.Subvolume.DataPool
	return rec, nil
}

// LoadReady is Load for a volume that must not have been deleted.
func (v *Volume) LoadReady() (*record.Record, error) {
	rec, err := v.Load()
	if err != nil {
		return nil, err
	}
	return rec, rec.CheckReady()
}

// ReadAs has Load return a record that is not stored, until somebody stores one. It is for callers that only read.
func (v *Volume) ReadAs(draft *record.Record) (err error) {
	v.draftOver = draft.Stored()
	v.draft, err = draft.Encode()
	return err
}

// Save stores a changed record if nobody else has since it was loaded, or
// returns volume.ErrConflict. A record can be saved once: load it again for more.
func (v *Volume) Save(rec *record.Record) error {
	encoded, err := rec.Encode()
	if err != nil || encoded == rec.Stored() {
		return err
	}
	if v.draft != "" && rec.Stored() == v.draft {
		return volume.ErrRefused.Errorf("volume %s has no record yet, and was opened only to be read", rec.Spec)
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
			slog.Warn("could not unlist a holding", "node", holder.Node, "volume", rec.Spec.ImagePath(), "error", err)
		}
	}
	return nil
}

// Erase removes the record, unless it has changed since it was loaded.
func (v *Volume) Erase(rec *record.Record) error {
	return v.table().Destroy(recordKey, rec.Stored())
}
