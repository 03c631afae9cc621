package cephdeploy

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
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

// Keyring is the text of a keyring. With every daemon's key in the one that the monitors start with,
// no daemon has to wait for another's.
type Keyring struct{ strings.Builder }

// daemonCaps are by the type of daemon.
var daemonCaps = map[string]Caps{
	"mon": {"mon": "allow *"},
	"mgr": {"mon": "allow profile mgr", "osd": "allow *", "mds": "allow *"},
	"osd": {"mon": "allow profile osd", "mgr": "allow profile osd", "osd": "allow *"},
	"mds": {"mon": "allow profile mds", "mgr": "allow profile mds", "osd": "allow *", "mds": "allow"},
}

// AdminCaps returns the caps of client.admin.
func AdminCaps() Caps {
	return Caps{"mon": "allow *", "mgr": "allow *", "osd": "allow *", "mds": "allow *"}
}

// NewKeyring returns a keyring for the monitors, the manager and that many OSDs.
func NewKeyring(keyType KeyType, osds int) *Keyring {
	ring := &Keyring{}
	ring.AddDaemon("mon", "", keyType)
	ring.AddDaemon("mgr", ManagerID, keyType)
	for id := range osds {
		ring.AddDaemon("osd", strconv.Itoa(id), keyType)
	}
	return ring
}

// AddDaemon adds the key of a daemon of the type mon, mgr, osd or mds. The monitors share one, whose id is empty.
func (k *Keyring) AddDaemon(daemonType, id string, keyType KeyType) {
	k.Add(daemonType+"."+id, keyType, daemonCaps[daemonType])
}

// AddAdmin adds client.admin, which a Host needs for its commands, and returns its key.
func (k *Keyring) AddAdmin(keyType KeyType) string {
	return k.Add("client.admin", keyType, AdminCaps())
}

// Add adds an entity, such as client.palisade, and returns its key.
func (k *Keyring) Add(entity string, keyType KeyType, caps Caps) string {
	key := NewKey(keyType)
	k.Put(Account{entity, key, caps})
	return key
}

// Account is an entity with its key and caps.
type Account struct {
	Entity, Key string
	Caps        Caps
}

// Put adds an entity that has a key already.
func (k *Keyring) Put(account Account) {
	fmt.Fprintf(k, "[%s]\nkey = %s\n", account.Entity, account.Key)
	for _, service := range slices.Sorted(maps.Keys(account.Caps)) {
		fmt.Fprintf(k, "caps %s = %q\n", service, account.Caps[service])
	}
}

// DaemonKeyring returns the keyring of a daemon that joins a running cluster. The monitors make its key the first time.
func (h Host) DaemonKeyring(ctx context.Context, daemonType, id string) (string, error) {
	args := []string{"auth", "get-or-create", daemonType + "." + id}
	for service, grants := range daemonCaps[daemonType] {
		args = append(args, service, grants)
	}
	return h.asAdmin(ctx, "ceph", args...)
}

// Accounts returns all that the monitors know, by entity.
func (h Host) Accounts(ctx context.Context) (map[string]Account, error) {
	dump, err := query[struct {
		Accounts []Account `json:"auth_dump"`
	}](ctx, h, "auth", "ls")
	accounts := map[string]Account{}
	for _, account := range dump.Accounts {
		accounts[account.Entity] = account
	}
	return accounts, err
}
