package ceph

import (
	"cmp"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/volume"
)

// Login is all that it takes to connect to a cluster.
type Login struct {
	Cluster Cluster
	User    string
	Key     Key
}

// Secrets are the keys and values of a Kubernetes Secret.
type Secrets map[string]string

// ForLogin returns nil for a Secret that is there only for encryption, so that the driver's own key is used.
func (s Secrets) ForLogin() Secrets {
	has := func(entry string) bool { _, found := s[entry]; return found }
	forEncryption := has(volume.PassphraseEntry) || has(volume.VaultTokenEntry)
	if forEncryption && !slices.ContainsFunc(loginEntries, has) {
		return nil
	}
	return s
}

var loginEntries = []string{"userID", "userKey", "adminID", "adminKey"}

// Login returns the login for a cluster: from secrets if a request sent any, or else the driver's own.
func (c Config) Login(clusterID string, secrets Secrets) (Login, error) {
	return c.LoginFor(volume.RBD, clusterID, secrets)
}

// LoginFor is Login for volumes of that backing.
func (c Config) LoginFor(backing volume.Backing, clusterID string, secrets Secrets) (Login, error) {
	cluster, err := c.Cluster(clusterID)
	if err != nil {
		return Login{}, err
	}
	if len(secrets) > 0 && backing != volume.SharedFilesystem {
		login, err := secrets.login(cluster)
		if err != nil {
			return Login{}, volume.ErrInvalid.Errorf("secrets: %w", err)
		}
		return login, nil
	}
	if c.Fixed != nil {
		return *c.Fixed, nil
	}
	dir := c.CredentialsDir
	if backing != volume.RBD && c.CephFSCredentialsDir != "" {
		if found, err := secretsIn(c.CephFSCredentialsDir, cluster); err != nil || len(found) > 0 {
			dir = c.CephFSCredentialsDir
		}
	}
	own, err := secretsIn(dir, cluster)
	var login Login
	if err == nil {
		login, err = own.login(cluster)
	}
	if err != nil {
		return Login{}, volume.ErrRefused.Errorf("the driver's credentials in %s: %w", dir, err)
	}
	return login, nil
}

// secretsIn reads a folder of credentials, in which a subfolder with the cluster's id comes first.
func secretsIn(dir string, cluster Cluster) (Secrets, error) {
	secrets, err := readSecrets(filepath.Join(dir, cluster.ID))
	if err == nil && len(secrets) == 0 {
		return readSecrets(dir)
	}
	return secrets, err
}

// login shows neither value in its errors, as people do swap the two.
func (s Secrets) login(cluster Cluster) (Login, error) {
	user, key := volume.Clean(s["userID"]), volume.Clean(s["userKey"])
	if user == "" && key == "" {
		user, key = volume.Clean(s["adminID"]), volume.Clean(s["adminKey"])
	}
	login := Login{Cluster: cluster, User: strings.TrimPrefix(user, "client."), Key: Key(key)}
	switch {
	case user == "" || key == "":
		return Login{}, errors.New("userID and userKey are required (or adminID and adminKey)")
	case !volume.IsWord(login.User):
		return Login{}, errors.New("userID must be a Ceph user's name: letters, digits, '_', '.' and '-'")
	}
	if err := login.Key.check(); err != nil {
		return Login{}, err
	}
	return login, nil
}

func readSecrets(dir string) (Secrets, error) {
	secrets := Secrets{}
	for _, name := range loginEntries {
		text, err := readText(filepath.Join(cmp.Or(dir, "."), name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		secrets[name] = text
	}
	return secrets, nil
}

// Try logs in afresh. A connection that is open goes on working for a while after its key was removed.
func (l Login) Try() error {
	fresh := &conn{login: l}
	if err := fresh.connect(control, nil); err != nil {
		return err
	}
	fresh.rados.Shutdown()
	return nil
}
