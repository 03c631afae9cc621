package cephdeploy

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// KeyType is the cipher of a key, with Ceph's own numbers.
type KeyType byte

const (
	// AES is the only type before Ceph 19.2.6 and 20.2.4, and the only one that Linux before 7.0 can load.
	AES KeyType = 1
	// AES256K is the only type that a new Ceph 20.2.4 allows, unless it is told otherwise.
	AES256K KeyType = 2
)

// DefaultKeyType returns the type of the keys that the installed Ceph makes.
func DefaultKeyType(ctx context.Context, run Runner) (KeyType, error) {
	text, err := run(ctx, "ceph-authtool", "--gen-print-key")
	if err != nil {
		return 0, err
	}
	key, err := base64.StdEncoding.DecodeString(strings.TrimSpace(text))
	if err != nil || len(key) == 0 || KeyType(key[0]) != AES && KeyType(key[0]) != AES256K {
		return 0, errors.New("ceph-authtool makes keys that are neither aes nor aes256k")
	}
	return KeyType(key[0]), nil
}

// NewKey returns a random key, as a keyring has it.
func NewKey(keyType KeyType) string {
	secret := make([]byte, map[KeyType]int{AES: 16, AES256K: 32}[keyType])
	_, _ = rand.Read(secret) // never fails
	// Ceph's encoding, little-endian: the type, the time of creation, and the secret's length.
	header := []byte{byte(keyType), 0, 0, 0, 0, 0, 0, 0, 0, 0, byte(len(secret)), 0}
	return base64.StdEncoding.EncodeToString(append(header, secret...))
}

// Caps says what is allowed at each service, such as "mon" and "osd".
type Caps map[string]string

// Keyring is the text of the keyring that the monitors start with.
// It holds every daemon's key, so that no daemon has to wait for another's.
type Keyring struct{ strings.Builder }

// NewKeyring returns a keyring for the monitors, the manager and that many OSDs.
func NewKeyring(keyType KeyType, osds int) *Keyring {
	ring := &Keyring{}
	ring.Add("mon.", keyType, Caps{"mon": "allow *"})
	ring.Add("mgr."+managerID, keyType, Caps{"mon": "allow profile mgr", "osd": "allow *", "mds": "allow *"})
	osdCaps := Caps{"mon": "allow profile osd", "mgr": "allow profile osd", "osd": "allow *"}
	for id := range osds {
		ring.Add(fmt.Sprintf("osd.%d", id), keyType, osdCaps)
	}
	return ring
}

// AddAdmin adds client.admin, which a Host needs for its commands, and returns its key.
func (k *Keyring) AddAdmin(keyType KeyType) string {
	return k.Add("client.admin", keyType, Caps{"mon": "allow *", "mgr": "allow *", "osd": "allow *", "mds": "allow *"})
}

// Add adds an entity, such as client.palisade, and returns its key.
func (k *Keyring) Add(entity string, keyType KeyType, caps Caps) string {
	key := NewKey(keyType)
	fmt.Fprintf(k, "[%s]\nkey = %s\n", entity, key)
	for _, service := range slices.Sorted(maps.Keys(caps)) {
		fmt.Fprintf(k, "caps %s = %q\n", service, caps[service])
	}
	return key
}
