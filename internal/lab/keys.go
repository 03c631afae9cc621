package lab

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The Ceph users of the lab's drivers, without "client.".
const (
	ControllerUser = "palisade-controller"
	NodeUser       = "palisade-node"
)

// MonCaps is the least that the driver needs from the monitors.
const MonCaps = `profile rbd, allow command "osd blocklist"`

// OSDCaps returns the least that the driver needs from the OSDs to use some pools.
func OSDCaps(pools ...string) string {
	return "profile rbd pool=" + strings.Join(pools, ", profile rbd pool=")
}

// Key is a Ceph user, without "client.", and its secret.
type Key struct{ UserID, UserKey string }

// Key returns the key that a driver uses, or with ClientHost the admin key.
func (l *Lab) Key(name string) (Key, error) {
	id, idErr := os.ReadFile(filepath.Join(l.CredentialsDir(name), "userID"))
	secret, secretErr := os.ReadFile(filepath.Join(l.CredentialsDir(name), "userKey"))
	return Key{UserID: string(id), UserKey: string(secret)}, errors.Join(idErr, secretErr)
}

// SetKey gives a driver another key, as a changed Secret would.
func (l *Lab) SetKey(name string, key Key) error {
	dir := l.CredentialsDir(name)
	err := errors.Join(
		os.WriteFile(filepath.Join(dir, "userID"), []byte(key.UserID), 0o600),
		os.WriteFile(filepath.Join(dir, "userKey"), []byte(key.UserKey), 0o600))
	if info, statErr := os.Stat(l.path(name)); err == nil && statErr == nil {
		uid := ownerOf(info)
		err = errors.Join(os.Chown(filepath.Join(dir, "userID"), uid, uid), os.Chown(filepath.Join(dir, "userKey"), uid, uid))
	}
	return err
}

// NewKey creates a Ceph user with these caps.
func (l *Lab) NewKey(ctx context.Context, userID, monCaps, osdCaps string) (Key, error) {
	text, err := l.Output(ctx, "ceph", "auth", "get-or-create-key", "client."+userID, "mon", monCaps, "osd", osdCaps, "--format=json")
	if err != nil {
		return Key{}, err
	}
	var reply struct {
		Key string `json:"key"`
	}
	if err := json.Unmarshal([]byte(text), &reply); err != nil {
		return Key{}, fmt.Errorf("read the new key of %s: %w", userID, err)
	}
	return Key{UserID: userID, UserKey: reply.Key}, nil
}

// keyring is the text of the keyring that the monitor starts with.
type keyring struct{ strings.Builder }

// add makes a secret for an entity. Caps come in pairs: a service, and what is allowed there.
func (k *keyring) add(entity string, caps ...string) string {
	// Ceph's encoding, little-endian: type (1 is AES), creation time, length, secret.
	raw := append([]byte{1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 16, 0}, make([]byte, 16)...)
	_, _ = rand.Read(raw[12:]) // never fails
	secret := base64.StdEncoding.EncodeToString(raw)
	fmt.Fprintf(k, "[%s]\nkey = %s\n", entity, secret)
	for i := 0; i+1 < len(caps); i += 2 {
		fmt.Fprintf(k, "caps %s = %q\n", caps[i], caps[i+1])
	}
	return secret
}

func newUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // never fails
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
