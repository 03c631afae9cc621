package staging

import (
	"github.com/palisade-csi/palisade/internal/failpoint"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Cipher is the encryption of the mapping's image.
type Cipher interface {
	// FetchKey unwraps the volume's key, or makes one for a volume that has never been used.
	FetchKey() error
	// StartsBlank reports whether the start of the image is all zeroes.
	StartsBlank() (bool, error)
	// WriteHeader gives the image a new LUKS header.
	WriteHeader() error
	// Decrypt makes the device that has the volume's plain text.
	Decrypt() error
}

// keyLayer is below the mapping, so that a volume whose key cannot be had is not touched.
type keyLayer struct{ *Volume }

func (l keyLayer) Up() error {
	l.State.Step("fetching its key")
	if err := l.Cipher.FetchKey(); err != nil {
		return l.named(err)
	}
	failpoint.Reach("stage.keyed")
	return nil
}

func (keyLayer) Down(bool) error { return nil }

func (keyLayer) Health() volume.Health { return nil }

// decryptLayer writes the LUKS header of a volume that has never been used, and decrypts the volume.
// It leaves the record at "formatting", so a staging that ends before the layer above is done starts over.
type decryptLayer struct{ *Volume }

func (l decryptLayer) Up() error { return l.named(l.decrypt()) }

func (l decryptLayer) decrypt() error {
	unused, err := l.isUnused(l.Cipher.StartsBlank)
	if unused {
		err = l.writeHeader()
	}
	if err != nil {
		return err
	}
	l.State.Step("opening its encryption")
	if err := l.Cipher.Decrypt(); err != nil {
		return err
	}
	failpoint.Reach("stage.decrypted")
	return nil
}

func (l decryptLayer) writeHeader() error {
	if l.Access.ReadOnly {
		return volume.ErrRefused.Errorf(
			"it has no LUKS header yet, and is published read-only: attach it for writing once")
	}
	if err := l.advance(volume.Formatting); err != nil {
		return err
	}
	failpoint.Reach("stage.encrypting")
	l.State.Step("writing its LUKS header")
	defer failpoint.Reach("stage.encrypted")
	return l.Cipher.WriteHeader()
}

// Down has nothing to undo: the decryption ends with the mapping, which a forced teardown removes first.
func (decryptLayer) Down(bool) error { return nil }

func (decryptLayer) Health() volume.Health { return nil }
