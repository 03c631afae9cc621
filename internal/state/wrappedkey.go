package state

import (
	"encoding/json"

	"github.com/palisade-csi/palisade/internal/volume"
)

// WrappedKeyEntry is in the image's metadata and not in the record, so that RBD's own clones, copies and exports
// of format 2 take it along. All the image's snapshots share it.
const WrappedKeyEntry = "palisade.rbd.csi/key"

// StoredKey is a volume's wrapped key as it was read.
type StoredKey struct {
	volume.WrappedKey
	stored string
}

// Exists is false until an encrypted volume is first staged.
func (k StoredKey) Exists() bool { return k.stored != "" }

// WrappedKey reads the volume's key, which need not exist.
func (v *Volume) WrappedKey() (key StoredKey, err error) {
	if key.stored, err = v.Image().Metadata(WrappedKeyEntry); key.Exists() {
		key.WrappedKey, err = volume.DecodeWrappedKey(key.stored)
	}
	return key, err
}

// ReplaceWrappedKey stores a key unless that has changed since old was read, or returns volume.ErrConflict.
func (v *Volume) ReplaceWrappedKey(old StoredKey, key volume.WrappedKey) error {
	encoded, err := json.Marshal(key)
	if err != nil {
		return err
	}
	return v.Image().SwapMetadata(WrappedKeyEntry, old.stored, string(encoded))
}
