package volume

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"strings"
)

const (
	// LUKS2 is the only Encryption.Format.
	LUKS2 = "luks2"
	// LUKSHeaderSize is how much larger than its volume an encrypted image is. The volume's data follows the header.
	LUKSHeaderSize = 16 * MiB
	// DefaultKMS is ceph-csi's encryptionKMSID for a passphrase in a Secret. Here that is stored as no id.
	DefaultKMS = "default"
)

// The entries of a Secret that are about encryption.
const (
	PassphraseEntry         = "encryptionPassphrase"
	PreviousPassphraseEntry = "previousEncryptionPassphrase"
	VaultTokenEntry         = "vaultToken"
)

// Encryption says how a volume is encrypted. It is zero for a plain one.
type Encryption struct {
	Format string `json:"format"`
	// KMS is the entry of the KMS file that is to wrap a new key. From then on the WrappedKey says who has.
	KMS string `json:"kms,omitempty"`
	// CephCSI is set for a volume that ceph-csi encrypted, and for its copies. They have no WrappedKey.
	CephCSI CephCSIKey `json:"cephCSI,omitzero"`
}

// CephCSIKey says how ceph-csi gets a volume's key from the passphrase in a Secret.
type CephCSIKey struct {
	Type CephCSIKeyType `json:"type"`
	// Salt is the handle of the volume or snapshot that ceph-csi wrapped the key for.
	Salt string `json:"salt,omitempty"`
}

// CephCSIKeyType is one of ceph-csi's types of KMS.
type CephCSIKeyType string

// With KeyIsPassphrase the Secret's passphrase is the key. With KeyInMetadata it unwraps one in the image's metadata.
const (
	KeyIsPassphrase CephCSIKeyType = "default"
	KeyInMetadata   CephCSIKeyType = "metadata"
)

// Encrypted reports whether the volume's image is in the LUKS2 format.
func (s Spec) Encrypted() bool { return s.Encryption.Format != "" }

// HeaderSize returns how much larger than the volume its image is.
func (s Spec) HeaderSize() int64 {
	if s.Encrypted() {
		return LUKSHeaderSize
	}
	return 0
}

// Passphrase is a Secret's passphrase or token, or a volume's key, which is its LUKS passphrase.
// It prints and logs as a placeholder.
type Passphrase string

func (Passphrase) String() string { return "(hidden)" }

// GoString hides it from %#v.
func (p Passphrase) GoString() string { return p.String() }

// LogValue hides it from slog.
func (p Passphrase) LogValue() slog.Value { return slog.StringValue(p.String()) }

// WrappedKey is a volume's key as its image's metadata has it.
type WrappedKey struct {
	Format int `json:"format"`
	// KMS and VaultKey name the entry of the KMS file, and its transit key. Both are empty for a passphrase.
	KMS      string `json:"kms,omitempty"`
	VaultKey string `json:"vaultKey,omitempty"`
	// Salt and Iterations are for PBKDF2 with SHA-256, which turns the passphrase into a key for AES-256-GCM.
	Salt       string `json:"salt,omitempty"`
	Iterations int    `json:"iterations,omitempty"`
	// Ciphertext is Vault's, or else the nonce and the sealed key in base64.
	Ciphertext string `json:"ciphertext"`
}

// WrappedKeyFormat is the only version of a WrappedKey.
const WrappedKeyFormat = 1

// ErrDamagedKey is for a stored key that cannot be read.
var ErrDamagedKey = ErrRefused.Errorf("the wrapped key in its image's metadata is damaged: restore that from a backup")

// DecodeWrappedKey reads a stored key.
func DecodeWrappedKey(stored string) (key WrappedKey, _ error) {
	switch err := json.Unmarshal([]byte(stored), &key); {
	case key.Format > WrappedKeyFormat:
		return key, ErrRefused.Errorf("its key has format %d, and this Palisade reads up to %d, so upgrade it",
			key.Format, WrappedKeyFormat)
	case err != nil || key.Format < 1 || key.Ciphertext == "":
		return key, ErrDamagedKey
	}
	return key, nil
}

// DescribeKMS names in a message what wraps the keys of that KMS id.
func DescribeKMS(id string) string {
	if id == "" {
		return "a Secret's passphrase"
	}
	return "the KMS " + id
}

// encryptionSetters rely on the order of the names, in which encrypted comes first.
func (c *Class) encryptionSetters() map[string]setter {
	ifEncrypted := func(set setter) setter {
		return func(name, value string) error {
			if c.Encryption.Format == "" { // as for ceph-csi
				return ignoredBecause("the volume is not encrypted")
			}
			return set(name, value)
		}
	}
	return map[string]setter{
		"encrypted": func(name, value string) error {
			on, err := ParseBool(name, value)
			if on {
				c.Encryption.Format = LUKS2
			}
			return err
		},
		"encryptionKMSID": ifEncrypted(word(&c.Encryption.KMS)),
		"encryptionType":  ifEncrypted(checkEncryptionType),
	}
}

// checkEncryptionType refuses any encryptionType but block.
func checkEncryptionType(name, value string) error {
	if strings.EqualFold(value, "file") {
		return notSupported(name+": file", "Palisade encrypts whole images with LUKS2, and has no fscrypt")
	}
	return oneOf(new(string), "block")(name, value)
}

// checkForLUKS refuses a layout in which the header does not end with a set of objects. Librbd would not open it.
func (s Striping) checkForLUKS() error {
	if period := cmp.Or(s.ObjectSize, DefaultObjectSize) * cmp.Or(s.Count, 1); LUKSHeaderSize%period != 0 {
		return ErrInvalid.Errorf("objectSize times stripeCount is %d: with encrypted, allowed are powers of two up to %d",
			period, LUKSHeaderSize)
	}
	return nil
}
