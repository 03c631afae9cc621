// Package keys makes the keys of encrypted volumes, and wraps them with a passphrase or through Vault.
package keys

import (
	"context"
	"crypto/rand"
	"fmt"

	"github.com/palisade-csi/palisade/internal/cephcsi"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

// New returns a key of 260 random bits. It is text, so that a person can hand it to cryptsetup.
func New() volume.Passphrase { return volume.Passphrase(rand.Text() + rand.Text()) }

// Secret is what a Kubernetes Secret has for encryption, as it was written. Each field may be empty.
type Secret struct {
	// Previous still unwraps keys while they are being rotated.
	Passphrase, Previous volume.Passphrase
	VaultToken           volume.Passphrase
}

// SecretIn picks the entries for encryption.
func SecretIn(entries map[string]string) Secret {
	return Secret{
		Passphrase: volume.Passphrase(entries[volume.PassphraseEntry]),
		Previous:   volume.Passphrase(entries[volume.PreviousPassphraseEntry]),
		VaultToken: volume.Passphrase(entries[volume.VaultTokenEntry]),
	}
}

// Locked is all that Ceph has about a volume's key.
type Locked struct {
	Encryption volume.Encryption
	Key        state.StoredKey
	// Salt is the one for a key that is wrapped now.
	Salt string

	used bool
	// ofCephCSI is the key that ceph-csi has wrapped, if any.
	ofCephCSI string
}

// Read reads about the key of an encrypted volume.
func Read(v *state.Volume) (Locked, error) {
	// The record comes first: once it says that the volume is used, the key is there.
	rec, err := v.Load()
	if err != nil {
		return Locked{}, err
	}
	locked := Locked{Encryption: rec.Spec.Encryption, used: rec.Content == volume.Used}
	switch {
	case !rec.Spec.Encrypted():
		return locked, volume.ErrRefused.Errorf("it is not encrypted")
	case locked.IsCephCSIs():
		locked.ofCephCSI, err = cephcsi.ReadWrappedKey(v)
		return locked, err
	}
	if locked.Key, err = v.WrappedKey(); err != nil {
		return locked, err
	}
	// All of a cluster's volumes share the salt, so that a node derives a passphrase's key once and not at each attach.
	pool, err := v.Pool.Ref()
	locked.Salt = "palisade " + pool.FSID
	return locked, err
}

// IsCephCSIs reports whether the key is kept in the way of ceph-csi.
func (l Locked) IsCephCSIs() bool { return l.Encryption.CephCSI.Type != "" }

// NeedsKey reports whether the volume has no key yet, and no data that a missing one would have encrypted.
func (l Locked) NeedsKey() bool { return !l.IsCephCSIs() && !l.Key.Exists() && !l.used }

// Wrapper wraps and unwraps keys. The zero value has no KMS. It keeps derived keys and Vault's tokens in memory.
type Wrapper struct {
	KMSFile KMSFile

	derived derivedKeys
	logins  vaultLogins
}

// Unlock returns the key of a volume that has one.
func (w *Wrapper) Unlock(ctx context.Context, locked Locked, secret Secret) (volume.Passphrase, error) {
	switch {
	case locked.IsCephCSIs() && secret.Passphrase == "":
		return "", ErrNoPassphrase
	case locked.IsCephCSIs():
		return cephcsi.UnwrapKey(locked.Encryption.CephCSI, locked.ofCephCSI, secret.Passphrase, secret.Previous)
	case locked.NeedsKey():
		return "", volume.ErrRefused.Errorf("it has never been staged, so it has no key and no data yet")
	case !locked.Key.Exists():
		return "", volume.ErrRefused.Errorf("it has been used, but its image has lost the metadata %s, "+
			`and Palisade never formats over data: copy that from a backup with "rbd image-meta set"`,
			state.WrappedKeyEntry)
	}
	return w.unwrap(ctx, locked.Key.WrappedKey, secret)
}

func (w *Wrapper) unwrap(ctx context.Context, wrapped volume.WrappedKey, secret Secret) (volume.Passphrase, error) {
	if wrapped.KMS == "" {
		return w.derived.unwrap(wrapped, secret.Passphrase, secret.Previous)
	}
	transit, err := w.transit(ctx, wrapped.KMS, secret)
	if err != nil {
		return "", err
	}
	return transit.unwrap(ctx, wrapped)
}

// Wrap wraps a key with a KMS or, for the id "", with the Secret's passphrase. It checks that the result unwraps.
func (w *Wrapper) Wrap(
	ctx context.Context, key volume.Passphrase, kms, salt string, secret Secret,
) (wrapped volume.WrappedKey, err error) {
	if kms == "" {
		wrapped, err = w.derived.wrap(key, secret.Passphrase, salt)
	} else {
		var t transit
		if t, err = w.transit(ctx, kms, secret); err == nil {
			wrapped, err = t.wrap(ctx, key)
		}
	}
	if err != nil {
		return wrapped, err
	}
	unwrapped, err := w.unwrap(ctx, wrapped, secret)
	if err == nil && unwrapped != key {
		err = fmt.Errorf("%s gave back another key than it had wrapped", volume.DescribeKMS(kms))
	}
	return wrapped, err
}

// Rewrap returns a volume's key as that KMS wraps it now, and whether the stored one is any different.
func (w *Wrapper) Rewrap(
	ctx context.Context, locked Locked, kms string, secret Secret,
) (_ volume.WrappedKey, differs bool, _ error) {
	key, err := w.Unlock(ctx, locked, secret)
	if err != nil {
		return volume.WrappedKey{}, false, err
	}
	old := locked.Key.WrappedKey
	fresh, err := w.Wrap(ctx, key, kms, locked.Salt, secret)
	switch {
	case err != nil || old.KMS != kms:
		return fresh, true, err
	case kms != "":
		return fresh, old.VaultKey != fresh.VaultKey || keyVersion(old) != keyVersion(fresh), nil
	}
	_, refusal := w.derived.unwrap(old, secret.Passphrase)
	return fresh, refusal != nil, nil
}
