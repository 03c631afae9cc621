package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

const allowBothKeyTypes = "ceph mon set auth_allowed_ciphers aes,aes256k"

var keyTypes = map[string]ceph.KeyType{"aes": ceph.KeyAES, "aes256k": ceph.KeyAES256K}

func krbdWarning(user string) string {
	return "the key of client." + user + " has the type aes256k, which krbd cannot use before Linux 7.0: " +
		"such nodes take the slower fuse path"
}

// keyTypeFor returns the type that the user's key has, or is to have. It never weakens the cluster's policy.
func (i Installation) keyTypeFor(existing ceph.Account, policy ceph.KeyPolicy) (ceph.KeyType, error) {
	has := existing.Key.Type()
	wanted := cmp.Or(keyTypes[i.KeyType], has, policy.Preferred)
	flag := "--user"
	if existing.User != i.User {
		flag = "--node-user"
	}
	switch {
	case has != 0 && has != wanted:
		return 0, volume.ErrRefused.Errorf("client.%s has a key of type %s, and replacing it would cut off the "+
			"volumes that use it: name a new %s for the %s key", existing.User, has, flag, wanted)
	case slices.Contains(policy.Allowed, wanted):
		return wanted, nil
	case wanted == ceph.KeyAES:
		return 0, volume.ErrRefused.Errorf("this cluster does not allow keys of type aes, which Ceph counts as "+
			"insecure: to allow them, run %q", allowBothKeyTypes)
	}
	return 0, volume.ErrRefused.Errorf("this cluster does not allow keys of type %s: that takes Ceph 19.2.6, "+
		"20.2.4 or later, and %q", wanted, allowBothKeyTypes)
}

// createAccount retries for a while: after aes keys are allowed, the monitors refuse them until their next tick.
func createAccount(s *ceph.Session, account ceph.Account, keyType ceph.KeyType) (ceph.Key, error) {
	const tries = 20
	link, err := s.HomeLink()
	if err != nil {
		return "", err
	}
	for range tries {
		var key ceph.Key
		key, err = link.CreateAccount(account, keyType)
		if !errors.Is(err, ceph.ErrInsecureKey) {
			return key, err
		}
		if err := s.Sleep(time.Second, "the monitors to allow new keys of type aes"); err != nil {
			return "", err
		}
	}
	const allow = "ceph config set mon mon_auth_allow_insecure_key true"
	return "", volume.ErrRefused.Errorf("%w: to allow it, run %q", err, allow)
}

// aesCommands is a shell line that makes a second user, with a key that any krbd can use.
func (i Installation) aesCommands(policy ceph.KeyPolicy) string {
	setup := fmt.Sprintf("palisade setup --pool %s --user %s-aes --key-type aes", strings.Join(i.Pools, ","), i.User)
	if i.Filesystem != "" {
		setup += " --filesystem " + i.Filesystem
	}
	if slices.Contains(policy.Allowed, ceph.KeyAES) {
		return setup
	}
	return allowBothKeyTypes + " && " + setup
}

// checkedAccount is a user whose caps the doctor has looked at.
type checkedAccount struct {
	ceph.Account
	cluster string
	pools   []string
	// filesystem is one that the driver uses in that cluster, if any.
	filesystem string
}

func checkKeyTypes(ctx context.Context, d *Doctor) error {
	for _, account := range d.accounts {
		if account.User == "admin" && d.Ceph.Fixed != nil && !slices.Contains(d.Users, account.User) {
			continue // the operator's own key, which no node has
		}
		policy, err := fromCluster(ctx, d.Admin, account.cluster, (*ceph.Link).KeyPolicy)
		if err != nil {
			return err
		}
		for _, fs := range d.filesystems {
			if fs.records.Cluster == account.cluster {
				account.filesystem = cmp.Or(account.filesystem, fs.name)
			}
		}
		d.add(judgeKeyType(account, policy, d.Ceph.StatePool))
	}
	return nil
}

func judgeKeyType(account checkedAccount, policy ceph.KeyPolicy, statePool string) Finding {
	keyType := account.Key.Type()
	has := fmt.Sprintf("the key of client.%s has the type %s", account.User, keyType)
	if !slices.Contains(policy.Allowed, keyType) {
		return finding(Failure, has+", which the cluster does not allow, so it cannot log in", allowBothKeyTypes)
	}
	if keyType != ceph.KeyAES256K {
		return finding(OK, has+", which any krbd can use", "")
	}
	// Setup makes its first pool the state pool, so the fix must name the present one first.
	pools := filter(account.pools, func(pool string) bool { return pool != statePool })
	if slices.Contains(account.pools, statePool) {
		pools = slices.Insert(pools, 0, statePool)
	}
	user := nodeUserName.ReplaceAllString(account.User, "") // setup adds that ending itself
	fix := Installation{Pools: pools, Filesystem: account.filesystem, User: user}.aesCommands(policy)
	return finding(Warning, krbdWarning(account.User), fix)
}
