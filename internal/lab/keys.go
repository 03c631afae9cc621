package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

// The Ceph users of the lab's drivers, without "client.".
const (
	ControllerUser = "palisade-controller"
	NodeUser       = "palisade-node"
)

// The least that a controller and a node need from the monitors.
const (
	MonCaps     = NodeMonCaps + `, allow command "osd blocklist"`
	NodeMonCaps = "profile rbd"
)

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

// NewKey creates a Ceph user with these caps. More are pairs of a service and its caps.
// Its key is of the cluster's default type, even with AESKeys.
func (l *Lab) NewKey(ctx context.Context, userID, monCaps, osdCaps string, more ...string) (Key, error) {
	argv := []string{"ceph", "--format=json", "auth", "get-or-create-key", "client." + userID, "mon", monCaps, "osd", osdCaps}
	text, err := l.Output(ctx, append(argv, more...)...)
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

// createKeys writes the monitors' first keyring, and gives each driver its home and key. It returns the admin's key.
func (l *Lab) createKeys(ctx context.Context) (adminKey string, err error) {
	keyType, err := cephdeploy.DefaultKeyType(ctx, l.runOnCephHost)
	if err != nil {
		return "", err
	}
	driverKeyType := keyType
	if l.Options.AESKeys {
		driverKeyType = cephdeploy.AES
	}
	ring := cephdeploy.NewKeyring(keyType, l.Options.OSDs)
	adminKey = ring.AddAdmin(keyType)
	err = l.createHome(ClientHost, 0, Key{"admin", adminKey})
	for _, name := range l.MDSNames() {
		ring.AddDaemon("mds", mdsID(name), keyType)
	}
	for user, drivers := range map[string][]string{ControllerUser: l.ControllerNames(), NodeUser: l.NodeNames()} {
		caps := cephdeploy.Caps{"mon": MonCaps, "osd": OSDCaps(Pools()...)}
		if user == NodeUser {
			caps["mon"] = NodeMonCaps
		}
		if l.Options.CephFS {
			addFilesystemCaps(caps, user == ControllerUser)
		}
		key := Key{user, ring.Add("client."+user, driverKeyType, caps)}
		for _, name := range drivers {
			err = errors.Join(err, l.createDriverHome(name, user == ControllerUser, key))
		}
	}
	return adminKey, errors.Join(err, os.WriteFile(l.path("ceph", "keyring"), []byte(ring.String()), 0o600))
}
