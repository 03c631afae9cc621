package keys

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"sync"

	"github.com/palisade-csi/palisade/internal/volume"
)

const (
	// iterations is what OWASP advises for PBKDF2 with SHA-256. A stored count is bounded, as it may be damaged.
	iterations, mostIterations = 600_000, 20_000_000
	maxDerivedKeys             = 1024
)

var (
	// ErrNoPassphrase is for a call that needs a passphrase, and has brought none.
	ErrNoPassphrase = volume.ErrRefused.Errorf("it is encrypted, and no Secret with %s came with the call: "+
		"name one in the class as csi.storage.k8s.io/node-stage-secret-name; "+
		"if its PV has that, stop all its pods on this node, so that the kubelet stages it again",
		volume.PassphraseEntry)
	// ErrWrongPassphrase is for a key that another passphrase has wrapped.
	ErrWrongPassphrase = volume.ErrRefused.Errorf("neither %s nor %s of the Secret unwraps its key, "+
		"and nothing was changed: give the passphrase that it, or the source that it is a copy of, was encrypted with",
		volume.PassphraseEntry, volume.PreviousPassphraseEntry)
)

// derivedKeys remembers the result of each slow derivation, by a digest of all that went into it.
type derivedKeys struct {
	mu      sync.Mutex
	ciphers map[[sha256.Size]byte]cipher.AEAD
}

// cipherFor drops the line end that a passphrase has if it came from a file, so that it works either way.
func (d *derivedKeys) cipherFor(passphrase volume.Passphrase, of volume.WrappedKey) (cipher.AEAD, error) {
	text := volume.Clean(string(passphrase))
	id := sha256.Sum256(fmt.Appendf(nil, "%d %q %q", of.Iterations, of.Salt, text))
	d.mu.Lock() // many volumes are staged at once after a boot, and need only one derivation
	defer d.mu.Unlock()
	if known := d.ciphers[id]; known != nil {
		return known, nil
	}
	key, err := pbkdf2.Key(sha256.New, text, []byte(of.Salt), of.Iterations, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	if d.ciphers == nil || len(d.ciphers) >= maxDerivedKeys {
		d.ciphers = map[[sha256.Size]byte]cipher.AEAD{}
	}
	d.ciphers[id], err = cipher.NewGCMWithRandomNonce(block)
	return d.ciphers[id], err
}

func isEmpty(passphrase volume.Passphrase) bool { return volume.Clean(string(passphrase)) == "" }

func (d *derivedKeys) wrap(key, passphrase volume.Passphrase, salt string) (volume.WrappedKey, error) {
	wrapped := volume.WrappedKey{Format: volume.WrappedKeyFormat, Salt: salt, Iterations: iterations}
	if isEmpty(passphrase) {
		return wrapped, ErrNoPassphrase
	}
	sealer, err := d.cipherFor(passphrase, wrapped)
	if err == nil {
		wrapped.Ciphertext = base64.StdEncoding.EncodeToString(sealer.Seal(nil, nil, []byte(key), nil))
	}
	return wrapped, err
}

// unwrap tries each passphrase that is set.
func (d *derivedKeys) unwrap(wrapped volume.WrappedKey, passphrases ...volume.Passphrase) (volume.Passphrase, error) {
	sealed, err := base64.StdEncoding.DecodeString(wrapped.Ciphertext)
	if err != nil || wrapped.Iterations < 1 || wrapped.Iterations > mostIterations {
		return "", volume.ErrDamagedKey
	}
	refusal := ErrNoPassphrase
	for _, passphrase := range passphrases {
		if isEmpty(passphrase) {
			continue
		}
		opener, err := d.cipherFor(passphrase, wrapped)
		if err != nil {
			return "", err
		}
		if key, err := opener.Open(nil, nil, sealed, nil); err == nil {
			return volume.Passphrase(key), nil
		}
		refusal = ErrWrongPassphrase
	}
	return "", refusal
}
