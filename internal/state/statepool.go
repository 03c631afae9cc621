package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// markKey is beside a volume's record, and names the state pool whose ledger and heartbeats govern the volume. It is
// read and written in the same operations as the record. It is not in the record, so older drivers leave it as it is.
const markKey = "state-pool"

// ErrOtherStatePool is in the error for a volume that another state pool governs.
var ErrOtherStatePool = errors.New("a volume has one state pool")

// OwnPoolRef identifies the session's state pool.
func OwnPoolRef(s *ceph.Session) (ceph.PoolRef, error) {
	pool, err := OwnPool(s)
	if err != nil {
		return ceph.PoolRef{}, err
	}
	ref, err := pool.Ref()
	if err == nil {
		s.Client().State.Pool.Store(&ref)
	}
	return ref, err
}

// checkStatePool refuses a volume of another state pool. Here its holders would look dead, and its fences be unknown.
func (v *Volume) checkStatePool(rec *record.Record) error {
	if v.mark == "" {
		return v.checkUnmarked(rec)
	}
	marked, err := v.markedPool()
	if err != nil {
		return err
	}
	// With the cache, a volume can be read while the home cluster is down.
	if own := v.Session.Client().State.Pool.Load(); own != nil && own.Same(marked) {
		return nil
	}
	own, err := OwnPoolRef(v.Session)
	if err != nil || own.Same(marked) {
		return err
	}
	return v.refuse(rec, marked, own)
}

func (v *Volume) markedPool() (marked ceph.PoolRef, _ error) {
	if err := json.Unmarshal([]byte(v.mark), &marked); err != nil {
		return marked, volume.ErrRefused.Errorf("volume %s: %w: its key %s: %w",
			v.ID, record.ErrUnreadable, markKey, err)
	}
	return marked, nil
}

// checkUnmarked checks a volume from before there were marks, by which pool's tables list it. If none does, it passes.
func (v *Volume) checkUnmarked(rec *record.Record) error {
	cache := &v.Session.Client().State.Unmarked
	if listed, known := cache.Load(v.ID); known {
		v.listed, _ = listed.(bool)
		if v.listed || v.Alias == "" { // with an alias, look again: the tables may list it under that
			return nil
		}
	}
	own, err := OwnPool(v.Session)
	if err != nil {
		return err
	}
	if v.listed, err = v.listedIn(own, rec); err != nil {
		return err
	}
	if !v.listed {
		if err := v.checkUnlisted(rec); err != nil {
			return err
		}
	}
	cache.Store(v.ID, v.listed)
	return nil
}

// checkUnlisted refuses a volume that another state pool lists, among the pools that the Ceph key may read.
func (v *Volume) checkUnlisted(rec *record.Record) error {
	own, err := OwnPoolRef(v.Session)
	if err != nil {
		return err
	}
	others, err := OtherPools(v.Session, v.ID.Cluster)
	if err != nil {
		return err
	}
	for _, pool := range others {
		listed, err := v.listedIn(pool, rec)
		if err != nil && !errors.Is(err, volume.ErrDenied) {
			return fmt.Errorf("find the state pool of volume %s: %w", rec.Spec, err)
		}
		if !listed {
			continue
		}
		other, err := pool.Ref()
		if err != nil {
			return err
		}
		return v.refuse(rec, other, own)
	}
	return nil
}

// listedIn reports whether the tables in a pool show that their driver made the volume, attached it or deleted it.
func (v *Volume) listedIn(pool *ceph.Pool, rec *record.Record) (bool, error) {
	handles := []string{v.ID.String()}
	if v.Alias != "" {
		handles = append(handles, v.Alias)
	}
	var jobs []string
	if rec.Phase != record.Ready { // a live volume also gets jobs from whoever has a clone of it
		jobs = handles
	}
	for _, sign := range []struct {
		object string
		keys   []string
	}{
		{Volumes.object, handles},
		{Holdings.object, holdingKeys(rec.Holders)},
		{Work.object, jobs},
		{Snapshots.object, handles[1:]}, // a snapshot of ceph-csi's is an image with a record
	} {
		if len(sign.keys) == 0 {
			continue
		}
		if found, err := omap.Of(pool, sign.object).GetAll(sign.keys...); len(found) > 0 || err != nil {
			return len(found) > 0, err
		}
	}
	return false, nil
}

func holdingKeys(holders []record.Holder) (keys []string) {
	for _, holder := range holders {
		keys = append(keys, HoldingKey(holder.Node, holder.Handle))
	}
	return keys
}

// OtherPools opens each pool but the session's own that could be a state pool, in the home cluster and in that one.
func OtherPools(s *ceph.Session, cluster string) (others []*ceph.Pool, _ error) {
	own, err := OwnPool(s)
	if err != nil {
		return nil, err
	}
	links := []*ceph.Link{own.Link}
	if cluster != "" && cluster != own.Place.Cluster {
		link, err := s.Link(cluster)
		if err != nil {
			return nil, err
		}
		links = append(links, link)
	}
	for _, link := range links {
		pools, err := RBDPools(link)
		if err != nil {
			return nil, err
		}
		others = append(others, pools...)
	}
	return slices.DeleteFunc(others, func(pool *ceph.Pool) bool { return pool.Place == own.Place }), nil
}

// RBDPools opens the cluster's replicated pools that are for RBD, or not marked for anything.
func RBDPools(link *ceph.Link) (pools []*ceph.Pool, _ error) {
	infos, err := link.Pools()
	if err != nil {
		return nil, err
	}
	for _, info := range infos {
		forOthers := len(info.Applications) > 0 && !slices.Contains(info.Applications, "rbd")
		if info.Erasure || forOthers {
			continue
		}
		pool, err := link.PoolNamed("pool", info.Name, link.Cluster().Namespace)
		if volume.KindOf(err) == volume.ErrInvalid { // deleted since, or newer than this connection's map
			continue
		}
		if err != nil {
			return nil, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func (v *Volume) refuse(rec *record.Record, other, own ceph.PoolRef) error {
	if v.Session.Client().NotesRefusals {
		if err := Refusals.Put(v.Session, v.ID.String(), Refusal{Time: time.Now().UTC()}); err != nil {
			slog.Warn("could not note a refused volume", "volume", rec.Spec.ImagePath(), "error", err)
		}
	}
	where := other.String()
	if other.FSID != own.FSID {
		where += " of the Ceph cluster " + other.FSID
	}
	return volume.ErrRefused.Errorf("volume %s has its fences and heartbeats in pool %s, and this driver's state pool "+
		"is %s, but %w: set the Helm value ceph.statePool (--state-pool) back to %s, "+
		`or finish a move that is meant with "palisade move-state --from %[5]s"`,
		rec.Spec, where, own, ErrOtherStatePool, other.Name)
}

// nextMark returns the mark to store with a record. An unmarked volume gets one only if this state pool lists it.
func (v *Volume) nextMark(rec *record.Record) (string, error) {
	switch {
	case rec.Stored() == "":
		return ownMark(v.Session)
	case v.mark != "" || !v.listed:
		return v.mark, nil
	}
	// While another installation has it attached too, a mark would keep that one from ever detaching it.
	if keys := holdingKeys(v.loaded); len(keys) > 0 {
		own, err := OwnPool(v.Session)
		if err != nil {
			return "", err
		}
		if ours, err := omap.Of(own, Holdings.object).GetAll(keys...); len(ours) < len(keys) || err != nil {
			return "", err
		}
	}
	return ownMark(v.Session)
}

func ownMark(s *ceph.Session) (string, error) {
	own, err := OwnPoolRef(s)
	if err != nil {
		return "", err
	}
	mark, err := json.Marshal(own)
	return string(mark), err
}

// Unmark lets whichever driver comes next have the volume, unless its record has changed since it was loaded.
func (v *Volume) Unmark(rec *record.Record) error {
	v.Session.Client().State.Unmarked.Delete(v.ID)
	return v.table().SwapAll(
		omap.Change{Key: recordKey, Old: rec.Stored(), New: rec.Stored()}, omap.Change{Key: markKey, Old: v.mark})
}
