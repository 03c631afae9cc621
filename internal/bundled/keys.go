package bundled

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/palisade-csi/palisade/internal/cephdeploy"
)

const (
	controllerUser, nodeUser = "palisade", "palisade-node"
	userIDEntry, keyEntry    = "userID", "userKey"
)

// grants are caps, grant by grant.
type grants map[string][]string

func osdGrants(pools []string) []string {
	var granted []string
	for _, pool := range pools {
		granted = append(granted, "profile rbd pool="+pool)
	}
	return append(granted, "allow rw pool="+filesystem.MetadataPool()+" namespace=csi",
		"allow rw tag cephfs data="+string(filesystem))
}

// controllerGrants include the commands with which failover takes a dead node's daemons down.
func controllerGrants(pools []string) grants {
	return grants{
		"mon": {
			"profile rbd", `allow command "osd blocklist"`, "allow r",
			`allow command "osd down"`, `allow command "mgr fail"`,
			"allow service mds rw", // "mds fail" wants more than its own name
		},
		"mgr": {"allow rw"}, "mds": {"allow *"}, "osd": osdGrants(pools),
	}
}

var poolGrant = regexp.MustCompile(`profile rbd pool=[^,]+`)

// nodeGrants include the pools that somebody has given the controller.
func nodeGrants(pools []string, controller cephdeploy.Account) grants {
	added := poolGrant.FindAllString(controller.Caps["osd"], -1)
	return grants{"mon": {"profile rbd", "allow r"}, "mds": {"allow rw"}, "osd": append(osdGrants(pools), added...)}
}

// granted only ever adds caps, so that what "palisade setup" gave stays, and no connected client loses any.
func granted(account cephdeploy.Account, user, key string, wanted grants) cephdeploy.Account {
	caps := cephdeploy.Caps{}
	maps.Copy(caps, account.Caps)
	for service, list := range wanted {
		for _, grant := range list {
			if !slices.Contains(strings.Split(caps[service], ", "), grant) {
				caps[service] = strings.TrimPrefix(caps[service]+", "+grant, ", ")
			}
		}
	}
	return cephdeploy.Account{Entity: "client." + user, Key: key, Caps: caps}
}

func (a *Agent) importAccounts(ctx context.Context, accounts ...cephdeploy.Account) error {
	const name = "import.keyring"
	var ring cephdeploy.Keyring
	for _, account := range accounts {
		ring.Put(account)
	}
	if err := a.scratch.write(name, ring.String()); err != nil {
		return err
	}
	return errors.Join(a.ceph.Ceph(ctx, "auth", "import", "-i", a.scratch.path(name)), a.scratch.remove(name))
}

// admission is what the driver's accounts were last made from.
type admission struct{ controllerKey, nodeKey, pools string }

// admitDriver makes the driver's Secrets and Ceph's accounts agree. A Secret that exists has the say, and one that does
// not gets Ceph's key, which running volumes use.
func (a *Agent) admitDriver(ctx context.Context, v view, pools []string) error {
	ofController, controllerErr := a.readSecret(ctx, controllerSecret)
	ofNode, nodeErr := a.readSecret(ctx, nodeSecret)
	wanted := admission{ofController[keyEntry], ofNode[keyEntry], strings.Join(pools, " ")}
	if err := errors.Join(controllerErr, nodeErr); err != nil || wanted == a.term.admitted {
		return err
	}
	accounts, err := a.ceph.Accounts(ctx)
	if err != nil {
		return err
	}
	controller, node, admin := accounts["client."+controllerUser], accounts["client."+nodeUser], accounts["client.admin"]
	wanted.controllerKey = cmp.Or(wanted.controllerKey, controller.Key, cephdeploy.NewKey(v.Spec.driverKeyType()))
	wanted.nodeKey = cmp.Or(wanted.nodeKey, node.Key, cephdeploy.NewKey(v.Spec.driverKeyType()))
	admin.Caps = cephdeploy.AdminCaps() // release 0.1.0 gave it none for an MDS
	err = a.importAccounts(ctx, admin,
		granted(controller, controllerUser, wanted.controllerKey, controllerGrants(pools)),
		granted(node, nodeUser, wanted.nodeKey, nodeGrants(pools, controller)))
	if err := a.step("admit-driver", err); err != nil {
		return err
	}
	if ofController == nil {
		err = a.createKeySecret(ctx, v, controllerSecret, controllerUser, wanted.controllerKey)
	}
	if err == nil && ofNode == nil {
		err = a.createKeySecret(ctx, v, nodeSecret, nodeUser, wanted.nodeKey)
	}
	if err == nil {
		a.term.admitted = wanted
	}
	return err
}

func (a *Agent) createKeySecret(ctx context.Context, v view, name, user, key string) error {
	return a.step("share-key", a.createSecret(ctx, v, name, map[string]string{userIDEntry: user, keyEntry: key}))
}

// AdmitNodes gives the nodes' key to the Ceph of a pod that runs no agent, as that of release 0.1.0 does not.
// It does nothing if the folder has no monitor.
func AdmitNodes(ctx context.Context, config Config, keyFile string, pools []string) error {
	a := newAgent(config)
	address, addressErr := a.folder.read(addressFile)
	fsid, fsidErr := a.folder.read(fsidFile)
	key, keyErr := os.ReadFile(keyFile)
	if err := errors.Join(addressErr, fsidErr, keyErr); err != nil || address == "" {
		return err
	}
	var err error
	if a.ceph.Address, err = netip.ParseAddr(address); err != nil {
		return fmt.Errorf("the file %s in lab.directory: %w", addressFile, err)
	}
	a.ceph.FSID, a.ceph.Monitors = fsid, []cephdeploy.Monitor{a.ownMonitor()}
	if err := errors.Join(os.MkdirAll(config.Scratch, 0o700), a.writeConfig(a.ceph)); err != nil {
		return err
	}
	accounts, err := a.ceph.Accounts(ctx)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNotRunning, err)
	}
	wanted := nodeGrants(pools, accounts["client."+controllerUser])
	return a.importAccounts(ctx, granted(accounts["client."+nodeUser], nodeUser, string(key), wanted))
}

// ErrNotRunning is in the error of AdmitNodes if Ceph does not answer.
var ErrNotRunning = errors.New("the lab Ceph is not running")
