package node

import (
	"errors"

	"github.com/palisade-csi/palisade/internal/datapath"
	"github.com/palisade-csi/palisade/internal/datapath/luks"
	"github.com/palisade-csi/palisade/internal/host/filesystem"
	"github.com/palisade-csi/palisade/internal/keys"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// cipher implements staging.Cipher.
type cipher machine

// FetchKey keeps the key in memory until the volume is unstaged. So a pod can have it staged afresh after a fence,
// though its call brings no Secret, or Vault is down.
func (c cipher) FetchKey() error {
	o := c.o
	if o.keys.volumeKey(o.handle) != (volumeKey{}) {
		return nil
	}
	key, err := c.unwrapOrMake()
	if errors.Is(err, volume.ErrConflict) { // another node has made one meanwhile
		key, err = c.unwrapOrMake()
	}
	if err == nil {
		o.keys.keepVolumeKey(o.handle, key)
	}
	return err
}

// unwrapOrMake asks Vault outside of Ceph's sessions, so that neither is blamed for the other's silence.
func (c cipher) unwrapOrMake() (volumeKey, error) {
	o := c.o
	locked, err := inCeph(o.ctx, o.ceph, keys.Read)
	if err != nil {
		return volumeKey{}, err
	}
	key := volumeKey{guessable: locked.Encryption.CephCSI.Type == volume.KeyIsPassphrase}
	if key.guessable {
		key.previous = o.secret.Previous
	}
	if !locked.NeedsKey() {
		key.text, err = o.wrapper.Unlock(o.ctx, locked, o.secret)
		return key, err
	}
	key.text = keys.New()
	wrapped, err := o.wrapper.Wrap(o.ctx, key.text, locked.Encryption.KMS, locked.Salt, o.secret)
	if err != nil {
		return key, err
	}
	return inCeph(o.ctx, o.ceph, func(v *state.Volume) (volumeKey, error) {
		return key, v.ReplaceWrappedKey(locked.Key, wrapped)
	})
}

// volumeKey is a volume's LUKS passphrase. It is guessable if a person chose it.
type volumeKey struct {
	text      volume.Passphrase
	guessable bool
	// previous is tried next. No rotation reaches a header that has a Secret's passphrase as its key.
	previous volume.Passphrase
}

func (c cipher) ciphertext() string { return c.o.paths.mapperOf(c.a).Ciphertext(c.a.Mapping) }

func (c cipher) StartsBlank() (bool, error) { return filesystem.StartsBlank(c.ciphertext()) }

func (c cipher) WriteHeader() error {
	key := c.o.keys.volumeKey(c.o.handle)
	return luks.Format(c.ciphertext(), key.text, key.guessable)
}

func (c cipher) Decrypt() error {
	o, a := c.o, c.a
	sectorSize, err := luks.SectorSize(c.ciphertext())
	if err != nil {
		return err
	}
	key := o.keys.volumeKey(o.handle)
	decryption := datapath.Decryption{Key: key.text, SectorSize: sectorSize, ReadOnly: a.mapsReadOnly()}
	device, err := o.paths.mapperOf(a).Decrypt(a.Mapping, decryption)
	if errors.Is(err, volume.ErrRefused) && key.previous != "" {
		decryption.Key = key.previous
		device, err = o.paths.mapperOf(a).Decrypt(a.Mapping, decryption)
	}
	if err != nil {
		o.keys.keepVolumeKey(o.handle, volumeKey{}) // the next call may bring the right one
		return err
	}
	a.Device = device
	return o.state.save(a)
}
