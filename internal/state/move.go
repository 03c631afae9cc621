package state

import (
	"errors"
	"slices"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/omap"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Move takes state from another pool into the session's state pool. Each step can be repeated.
// The ledger goes first, so that no volume arrives without its fences.
type Move struct {
	Session *ceph.Session
	From    *ceph.Pool
}

// CopyLedger copies the fences, and the controllers' connections, which would otherwise be taken for foreign clients.
func (m Move) CopyLedger() error {
	_, ledgerErr := m.copyTable(Ledger.object)
	_, controllersErr := m.copyTable(Controllers.object)
	return errors.Join(ledgerErr, controllersErr)
}

// copyTable keeps the entries that the state pool already has, and returns those of the old table.
func (m Move) copyTable(object string) ([]omap.Entry, error) {
	own, err := OwnPool(m.Session)
	if err != nil {
		return nil, err
	}
	entries, err := omap.Of(m.From, object).List("", "", 0)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if err := volume.IgnoreConflict(omap.Of(own, object).Swap(entry.Key, "", entry.Value)); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

// Marked reports whether a volume's mark names that state pool.
func (v *Volume) Marked(pool ceph.PoolRef) (bool, error) {
	var err error
	v.mark, err = v.table().Get(markKey)
	if v.mark == "" || err != nil {
		return false, err
	}
	marked, err := v.markedPool()
	return err == nil && marked.Same(pool), err
}

// ChangeMark marks a volume with the new state pool if its mark names the old one. An unmarked volume needs no change,
// as it belongs to the pool whose tables list it.
func (m Move) ChangeMark(v *Volume) error {
	from, fromErr := m.From.Ref()
	mark, markErr := ownMark(m.Session)
	if err := errors.Join(fromErr, markErr); err != nil {
		return err
	}
	if marked, err := v.Marked(from); !marked {
		return err
	}
	return v.table().Swap(markKey, v.mark, mark)
}

// Tables moves every table, and leaves the old pool with no state.
func (m Move) Tables() error {
	for _, object := range slices.Concat(tableObjects, []string{AdoptionsObject}) {
		entries, err := m.copyTable(object)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if err := omap.Of(m.From, object).Swap(entry.Key, entry.Value, ""); err != nil {
				return m.stillInUse(err)
			}
		}
	}
	// HasTables goes by this object.
	return omap.Of(m.From, Nodes.object).Destroy("no such node", "")
}

func (m Move) stillInUse(err error) error {
	if errors.Is(err, volume.ErrConflict) {
		return volume.ErrBusy.Errorf("a driver still writes to pool %s: stop it, and run this again", m.From.Name)
	}
	return err
}

// Volume moves one volume, unless its record has changed since the old state pool's driver loaded it.
func (m Move) Volume(v *Volume, handle string, rec *record.Record) error {
	mark, err := ownMark(m.Session)
	if err != nil {
		return err
	}
	if v.mark, err = v.table().Get(markKey); err != nil {
		return err
	}
	err = v.table().SwapAll(
		omap.Change{Key: recordKey, Old: rec.Stored(), New: rec.Stored()},
		omap.Change{Key: markKey, Old: v.mark, New: mark})
	if errors.Is(err, volume.ErrConflict) {
		return volume.ErrBusy.Errorf("volume %s changed after the plan was made: look again", rec.Spec)
	}
	if err != nil {
		return err
	}
	return m.VolumeRows(v.ID, handle)
}

// VolumeRows moves one volume's rows in the tables Work, Bindings and Volumes.
func (m Move) VolumeRows(id volume.ID, handle string) error {
	own, err := OwnPool(m.Session)
	if err != nil {
		return err
	}
	// The table of volumes goes last, as it leads a retry to what is left.
	for _, row := range [][2]string{{Work.object, id.String()}, {Bindings.object, handle}, {Volumes.object, handle}} {
		object, key := row[0], row[1]
		value, err := omap.Of(m.From, object).Get(key)
		if err != nil {
			return err
		}
		if value == "" {
			continue
		}
		if err := volume.IgnoreConflict(omap.Of(own, object).Swap(key, "", value)); err != nil {
			return err
		}
		if err := omap.Of(m.From, object).Remove(key); err != nil {
			return err
		}
	}
	return nil
}
