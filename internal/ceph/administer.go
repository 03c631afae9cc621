package ceph

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// PoolInfo is a pool as the OSD map has it.
type PoolInfo struct {
	ID       int64
	Name     string
	Replicas int
	Erasure  bool
	Full     bool
	// Applications say what the pool is for, such as rbd.
	Applications []string
}

// Pools lists the cluster's pools.
func (l *Link) Pools() ([]PoolInfo, error) {
	const erasureType = 3
	osdMap, err := query[struct {
		Pools []struct {
			ID           int64  `json:"pool"`
			Name         string `json:"pool_name"`
			Size, Type   int
			Flags        string              `json:"flags_names"`
			Applications map[string]struct{} `json:"application_metadata"`
		}
	}](l, command{Prefix: "osd dump"})
	var pools []PoolInfo
	for _, pool := range osdMap.Pools {
		pools = append(pools, PoolInfo{
			ID: pool.ID, Name: pool.Name, Replicas: pool.Size, Erasure: pool.Type == erasureType,
			Full:         slices.Contains(strings.Split(pool.Flags, ","), "full"),
			Applications: slices.Sorted(maps.Keys(pool.Applications)),
		})
	}
	return pools, err
}

// CreatePool makes a replicated pool with the cluster's defaults, unless it exists.
func (l *Link) CreatePool(name string) error {
	if _, err := l.command(command{Prefix: "osd pool create", Pool: name}); err != nil {
		return err
	}
	return l.AwaitLatestMap()
}

// Account is a Ceph user, without "client.".
type Account struct {
	User string
	Key  Key
	// Caps are by service: mon, osd and so on.
	Caps map[string]string
}

// Secrets returns what a session needs to act as the user.
func (a Account) Secrets() Secrets { return Secrets{"userID": a.User, "userKey": string(a.Key)} }

// Accounts lists the cluster's users. It needs an administrator's key.
func (l *Link) Accounts() ([]Account, error) {
	reply, err := query[struct {
		Entries []struct {
			Entity string
			Key    Key
			Caps   map[string]string
		} `json:"auth_dump"`
	}](l, command{Prefix: "auth ls"})
	if errors.Is(err, volume.ErrDenied) {
		return nil, volume.ErrDenied.Errorf("client.%s may not manage Ceph's users: "+
			"use an administrator's key, such as client.admin", l.login.User)
	}
	var accounts []Account
	for _, entry := range reply.Entries {
		if user, isClient := strings.CutPrefix(entry.Entity, "client."); isClient {
			accounts = append(accounts, Account{User: user, Key: entry.Key, Caps: entry.Caps})
		}
	}
	return accounts, err
}

// KeyPolicy is what a cluster's monitor map says about key types.
type KeyPolicy struct {
	Allowed []KeyType
	// Preferred is the type of a new key, unless another is asked for.
	Preferred KeyType
}

// KeyPolicy reads the cluster's policy. A Ceph that has none knows only aes.
func (l *Link) KeyPolicy() (KeyPolicy, error) {
	type cipher struct{ Value KeyType }
	monitorMap, err := query[struct {
		Allowed   []cipher `json:"auth_allowed_ciphers"`
		Preferred cipher   `json:"auth_preferred_cipher"`
	}](l, command{Prefix: "mon dump"})
	if len(monitorMap.Allowed) == 0 {
		return KeyPolicy{Allowed: []KeyType{KeyAES}, Preferred: KeyAES}, err
	}
	policy := KeyPolicy{Preferred: monitorMap.Preferred.Value}
	for _, allowed := range monitorMap.Allowed {
		policy.Allowed = append(policy.Allowed, allowed.Value)
	}
	return policy, err
}

// CreateAccount makes a user with the account's caps, and returns its key. A Ceph that knows only aes ignores the type.
func (l *Link) CreateAccount(account Account, keyType KeyType) (Key, error) {
	cmd := account.command("auth get-or-create-key")
	cmd.KeyType = keyType.String()
	reply, err := query[struct{ Key Key }](l, cmd)
	return reply.Key, err
}

// SetCaps replaces all the caps of a user.
func (l *Link) SetCaps(account Account) error {
	_, err := l.command(account.command("auth caps"))
	return err
}

func (a Account) command(prefix string) command {
	cmd := command{Prefix: prefix, Entity: "client." + a.User}
	for _, service := range slices.Sorted(maps.Keys(a.Caps)) {
		cmd.Caps = append(cmd.Caps, service, a.Caps[service])
	}
	return cmd
}

// ProbeFencing returns ErrDenied unless the key may read the blocklist and
// change it. It removes this connection's own address, which is not listed.
func (l *Link) ProbeFencing() error {
	if _, err := l.Blocklist(); err != nil {
		return err
	}
	return l.Unblock(l.address)
}
