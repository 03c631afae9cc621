package state

import (
	"encoding/json"
	"fmt"

	"github.com/palisade-csi/palisade/internal/volume"
)

// These keys are beside the record, so that an older driver leaves them as they are.
const formerClonePrefix = "former-clone "

// FormerClone keeps a snapshot for a clone that is being flattened, or has been. RBD no longer ties the two together
// then, but a mapping that has not seen the flatten still reads from the snapshot.
type FormerClone struct {
	Clone volume.ID `json:"clone"`
	// Token is the snapshot's.
	Token string `json:"token"`
	// FlatFromEpoch is the clone's first epoch whose holder cannot have seen the parent, or 0 while that is unknown.
	FlatFromEpoch uint64 `json:"flatFromEpoch,omitempty"`

	stored string
}

func (f FormerClone) key() string { return formerClonePrefix + f.Clone.String() }

// FormerClones returns the former clones of all the volume's snapshots.
func (v *Volume) FormerClones() ([]FormerClone, error) {
	entries, err := v.table().List(formerClonePrefix, "", 0)
	clones := make([]FormerClone, len(entries))
	for i, entry := range entries {
		clones[i].stored = entry.Value
		if err := json.Unmarshal([]byte(entry.Value), &clones[i]); err != nil {
			return nil, volume.ErrRefused.Errorf("entry %q beside the record of volume %s is unreadable: %w",
				entry.Key, v.ID, err)
		}
	}
	return clones, err
}

// PutFormerClone adds or replaces an entry.
func (v *Volume) PutFormerClone(clone FormerClone) error {
	encoded, err := json.Marshal(clone)
	if err != nil {
		return fmt.Errorf("a former clone of volume %s: %w", v.ID, err)
	}
	if clone.stored == "" {
		return v.table().Put(clone.key(), string(encoded))
	}
	// Swap, not Put: the entry may have been dropped since it was read, along with the whole record.
	return volume.IgnoreConflict(v.table().Swap(clone.key(), clone.stored, string(encoded)))
}

// DropFormerClone removes an entry, unless it has changed since it was read.
func (v *Volume) DropFormerClone(clone FormerClone) error {
	return volume.IgnoreConflict(v.table().Swap(clone.key(), clone.stored, ""))
}
