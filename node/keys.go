package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A mapping keeps the key that it was made with. Once that is removed from Ceph, the mapping works
// until it has to log in again, and from then on its I/O waits for ever.

// keyFingerprint tells a mapping's key from another, and does not give it away.
type keyFingerprint struct {
	Cluster string `json:"cluster"`
	User    string `json:"user"`
	Digest  string `json:"digest"`
	// Own is set for the driver's key, and not for one from a request's secrets.
	Own bool `json:"own,omitempty"`
	// Backing decides which of the driver's keys that is.
	Backing volume.Backing `json:"backing,omitempty"`
}

func digestOf(login ceph.Login) string {
	return volume.Digest(login.User + "\x00" + string(login.Key.Bytes()))
}

func fingerprintOf(login ceph.Login, own bool) keyFingerprint {
	return keyFingerprint{Cluster: login.Cluster.ID, User: login.User, Digest: digestOf(login), Own: own}
}

// keyCache holds the keys of the node's volumes, which are never written to its disk.
type keyCache struct {
	// login is ceph.Config.LoginFor, and try is ceph.Login.Try.
	login func(backing volume.Backing, cluster string, secrets ceph.Secrets) (ceph.Login, error)
	try   func(ceph.Login) error

	mu sync.Mutex
	// secrets holds those that each volume was staged with, by handle, as later calls carry none.
	secrets map[string]ceph.Secrets
	// logins holds what each volume's mapping logs in with, by handle.
	logins map[string]ceph.Login
	// volumeKeys holds the key of each encrypted volume, by handle.
	volumeKeys map[string]volumeKey
	// tries holds the latest try of each such login, by its cluster and the digest of its key.
	tries map[string]loginTry
}

func newKeyCache(client *ceph.Client) *keyCache {
	return &keyCache{
		login: client.LoginFor, try: ceph.Login.Try,
		secrets: map[string]ceph.Secrets{}, logins: map[string]ceph.Login{}, tries: map[string]loginTry{},
		volumeKeys: map[string]volumeKey{},
	}
}

// secretsFor returns those that were sent, or else those that the volume was staged with.
func (k *keyCache) secretsFor(handle string, sent ceph.Secrets) ceph.Secrets {
	if len(sent) > 0 {
		return sent
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.secrets[handle]
}

func (k *keyCache) keepSecrets(handle string, secrets ceph.Secrets) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.secrets[handle] = secrets
}

func (k *keyCache) keepLogin(handle string, login ceph.Login) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.logins[handle] = login
}

func (k *keyCache) volumeKey(handle string) volumeKey {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.volumeKeys[handle]
}

func (k *keyCache) keepVolumeKey(handle string, key volumeKey) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.volumeKeys[handle] = key
}

func (k *keyCache) forget(handle string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.secrets, handle)
	delete(k.logins, handle)
	delete(k.volumeKeys, handle)
}

// loginTry is whether Ceph refused a login, and when it was asked.
type loginTry struct {
	refused bool
	at      time.Time
}

// health says whether the mapping's key still works. It tries the key unless the last try is younger than maxAge.
func (k *keyCache) health(ctx context.Context, a *attachment, maxAge time.Duration) (health volume.Health) {
	if a.Key == (keyFingerprint{}) { // an older plugin staged it
		return nil
	}
	secrets := k.secretsFor(a.Handle, nil)
	current, err := k.login(a.Key.Backing, a.Key.Cluster, secrets)
	replaced := err == nil && a.Key.Own == (len(secrets) == 0) && digestOf(current) != a.Key.Digest
	k.mu.Lock()
	login, known := k.logins[a.Handle]
	k.mu.Unlock()
	if !known && err == nil && digestOf(current) == a.Key.Digest {
		login, known = current, true
	}
	switch {
	case known && k.refuses(ctx, login, maxAge):
		health.Add(volume.Degraded, volume.KeyGone, fmt.Sprintf(
			"Ceph no longer accepts the key of client.%s that the mapping has, so its I/O hangs once it must "+
				`log in again: restart its pod, and if that hangs, run "palisade release"`, a.Key.User))
	case replaced:
		health.Add(volume.Degraded, volume.KeyReplaced, fmt.Sprintf(
			"the mapping still has an earlier key, of client.%s: "+
				"restart its pod before that key is removed from Ceph", a.Key.User))
	}
	return health
}

// refuses reports whether Ceph refuses a login. If Ceph is slow to say, it gives the last answer.
func (k *keyCache) refuses(ctx context.Context, login ceph.Login, maxAge time.Duration) bool {
	key := login.Cluster.ID + "/" + digestOf(login)
	k.mu.Lock()
	maps.DeleteFunc(k.tries, func(_ string, try loginTry) bool { return time.Since(try.at) > time.Hour })
	last := k.tries[key]
	due := time.Since(last.at) > maxAge
	if due {
		k.tries[key] = loginTry{refused: last.refused, at: time.Now()}
	}
	k.mu.Unlock()
	if !due {
		return last.refused
	}
	answer := make(chan bool, 1)
	go func() {
		err := k.try(login)
		refused := errors.Is(err, volume.ErrUnauthenticated) || err != nil && last.refused
		k.mu.Lock()
		defer k.mu.Unlock()
		k.tries[key] = loginTry{refused: refused, at: time.Now()}
		answer <- refused
	}()
	select {
	case refused := <-answer:
		return refused
	case <-ctx.Done():
		return last.refused
	}
}
