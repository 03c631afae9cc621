package cephcsi

import (
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"encoding/json"
	"strings"

	"golang.org/x/crypto/scrypt"

	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// Ceph-csi's entries in an image's metadata. Its older releases put a dot before each.
const encryptedEntry, keyEntry = "rbd.csi.ceph.com/encrypted", "rbd.csi.ceph.com/dek"

func eitherEntry(metadata map[string]string, name string) string {
	return cmp.Or(metadata[name], metadata["."+name])
}

// wrappedKey is the keyEntry of the KMS type metadata.
type wrappedKey struct {
	Sealed []byte `json:"dek"`
	Nonce  []byte `json:"nonce"`
}

// parseWrappedKey reports false for the entries of other types of KMS, which are no JSON or have more fields.
func parseWrappedKey(stored string) (key wrappedKey, ok bool) {
	const nonceSize = 12
	decoder := json.NewDecoder(strings.NewReader(stored))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&key)
	return key, err == nil && len(key.Nonce) == nonceSize
}

// encryptionOf says how an image with that metadata is encrypted, or refuses a kind that Palisade cannot open.
func (v *Volume) encryptionOf(image string, metadata map[string]string) (volume.Encryption, error) {
	var journaled entry
	if v.entry != nil {
		journaled = *v.entry
	}
	encryption, stored := volume.Encryption{Format: volume.LUKS2}, eitherEntry(metadata, keyEntry)
	_, isMetadataType := parseWrappedKey(stored)
	switch byCephCSI := journaled.KMS != "" || eitherEntry(metadata, encryptedEntry) != ""; {
	case !byCephCSI && metadata[state.WrappedKeyEntry] == "":
		return volume.Encryption{}, nil
	case !byCephCSI: // a copy that somebody has made of one of Palisade's images
	case journaled.Fscrypt:
		return encryption, refuseFscrypt(image)
	case isMetadataType && metadata[keyEntry] == "":
		return encryption, volume.ErrRefused.Errorf("an old ceph-csi has stored the key of %s as .%[2]s, which a "+
			`copy would lose: copy it to %[2]s with "rbd image-meta"`, image, keyEntry)
	case isMetadataType && v.entry == nil:
		return encryption, volume.ErrRefused.Errorf("ceph-csi has wrapped the key of %s for the handle that it "+
			"gave the volume, which a static PV lacks: adopt the volume's own PV", image)
	case isMetadataType:
		encryption.CephCSI = volume.CephCSIKey{Type: volume.KeyInMetadata, Salt: v.entry.Handle.String()}
	case stored == "" && isDefaultKMS(journaled.KMS):
		encryption.CephCSI.Type = volume.KeyIsPassphrase
	default:
		return encryption, refuseKMS(image, journaled.KMS)
	}
	return encryption, nil
}

func isDefaultKMS(id string) bool { return id == "" || id == volume.DefaultKMS }

const leaveEncrypted = "leave it with ceph-csi, or copy its data to a new claim"

func refuseKMS(name, id string) error {
	return volume.ErrRefused.Errorf("ceph-csi encrypts %.256s with the KMS %.64q, and only a plain Secret or the "+
		"type metadata can move, not Vault, KMIP or a cloud's KMS: %s", name, id, leaveEncrypted)
}

func refuseFscrypt(name string) error {
	return volume.ErrRefused.Errorf("ceph-csi encrypts %.256s with fscrypt, and Palisade has only LUKS2 for images: %s",
		name, leaveEncrypted)
}

// checkEncryption refuses a PV that says that its volume is encrypted otherwise than the volume is.
func (a Attributes) checkEncryption(spec volume.Spec) error {
	encrypted, err := a.flag("encrypted")
	switch id := volume.Clean(a["encryptionKMSID"]); {
	case !encrypted:
		return err
	case !spec.Encrypted():
		return volume.ErrRefused.Errorf(`the PV has encrypted: "true", and image %s is not marked as encrypted, `+
			`so nothing would decrypt it: restore its metadata with "rbd image-meta set" if it is a copy of an `+
			"encrypted image, and otherwise take that attribute out", spec)
	case spec.Encryption.CephCSI.Type == volume.KeyIsPassphrase && !isDefaultKMS(id):
		return refuseKMS("image "+spec.String(), id)
	}
	return nil
}

// checkEncryptedAs stores nothing, so an image that it refuses can still be given its metadata.
func (v *Volume) checkEncryptedAs(attributes Attributes) error {
	if encrypted, err := attributes.flag("encrypted"); !encrypted {
		return err
	}
	rec, err := v.draft()
	if rec == nil && err == nil {
		rec, err = v.Load()
	}
	if err != nil {
		return err
	}
	return attributes.checkEncryption(rec.Spec)
}

// ReadWrappedKey returns the key that ceph-csi has stored in an image's metadata, or "".
func ReadWrappedKey(v *state.Volume) (string, error) { return v.Image().Metadata(keyEntry) }

// UnwrapKey returns the LUKS passphrase of a volume that ceph-csi encrypted. Ceph-csi takes a Secret's passphrase with
// any line end that it has. Where the passphrase is the key, only the header can tell whether it is right.
func UnwrapKey(
	kind volume.CephCSIKey, stored string, passphrase, previous volume.Passphrase,
) (volume.Passphrase, error) {
	if kind.Type == volume.KeyIsPassphrase {
		return passphrase, nil
	}
	wrapped, ok := parseWrappedKey(stored)
	if !ok {
		return "", volume.ErrDamagedKey
	}
	for _, each := range []volume.Passphrase{passphrase, previous} {
		if each == "" {
			continue
		}
		opener, err := cipherFor(each, kind.Salt)
		if err != nil {
			return "", err
		}
		if key, err := opener.Open(nil, wrapped.Nonce, wrapped.Sealed, nil); err == nil {
			return volume.Passphrase(key), nil
		}
	}
	return "", volume.ErrRefused.Errorf("the Secret's %s does not unwrap the key that ceph-csi stored, and nothing "+
		"was changed: it must be the very same, line end included", volume.PassphraseEntry)
}

func cipherFor(passphrase volume.Passphrase, salt string) (cipher.AEAD, error) {
	key, err := scrypt.Key([]byte(passphrase), []byte(salt), 32768, 8, 1, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}
