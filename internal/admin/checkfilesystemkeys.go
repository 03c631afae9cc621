package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/volume"
)

// dutyHolder is a key that the driver uses on a filesystem.
type dutyHolder struct {
	ceph.Account
	duties
	// origin, if set, says where the key was found.
	origin string
}

// reportBlindKey is for a command whose own key may not even see the filesystems. Name may be empty.
func (d *Doctor) reportBlindKey(cluster ceph.Cluster, name string) {
	login, _ := d.Ceph.LoginFor(volume.CephFS, cluster.ID, nil) // it has just been used
	message := fmt.Sprintf("client.%s cannot see any filesystem: it lacks %s, and may lack the other caps for CephFS",
		login.User, readMaps)
	if !slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Message == message }) {
		d.report(Failure, message, d.setupCommand(login.User, cmp.Or(name, d.Filesystem, "FILESYSTEM")))
	}
}

func (d *Doctor) setupCommand(user, filesystem string) string {
	users := "--user " + user
	if d.isForNodes(user) || d.ThisNode { // as --user, it would get a controller's caps
		users = "--node-user " + user
	}
	return fmt.Sprintf("palisade setup --pool %s %s --filesystem %s", d.Ceph.StatePool, users, filesystem)
}

// checkFilesystemKeys tries each key at its duties.
func (d *Doctor) checkFilesystemKeys(ctx context.Context, fs filesystem, managerServes bool) {
	keys := slices.Concat(d.driverKeys(fs.records.Cluster), d.keysOfClasses(ctx, fs))
	findings := make([]Finding, len(keys))
	var trying sync.WaitGroup
	for i, key := range keys {
		trying.Go(func() {
			lacks, err := d.tryDuties(ctx, fs, key, managerServes)
			findings[i] = d.judgeKey(fs, key, lacks, err)
		})
	}
	trying.Wait()
	if fs.down != nil || !managerServes { // not every cap could be tried, so no key is known to be good
		findings = filter(findings, func(f Finding) bool { return f.Level != OK })
	}
	d.add(findings...)
}

// driverKeys returns the command's own key for CephFS, and those that checkCaps has found with an administrator's.
func (d *Doctor) driverKeys(cluster string) []dutyHolder {
	login, _ := d.Ceph.LoginFor(volume.CephFS, cluster, nil) // it has just been used
	own := dutyHolder{Account: ceph.Account{User: login.User, Key: login.Key}, duties: controllerDuties}
	if d.ThisNode || d.isForNodes(own.User) {
		own.duties = nodeDuties
	}
	var others []ceph.Account
	for _, account := range d.accounts {
		switch {
		case account.cluster != cluster:
		case account.User == own.User:
			own.Account = account.Account
		default:
			others = append(others, account.Account)
		}
	}
	// A key without any caps for CephFS is the one for block volumes, if there is another.
	blockLogin, _ := d.Ceph.Login(cluster, nil)
	keysApart := login.User != blockLogin.User || slices.ContainsFunc(others, isOnlyForCephFS)
	if keysApart || slices.ContainsFunc(others, isForCephFS) {
		// Unless CephFS has keys of its own, the nodes mount with their usual one.
		others = filter(others, func(a ceph.Account) bool {
			return isForCephFS(a) || !keysApart && d.isForNodes(a.User)
		})
	}
	keys := shareDuties(others, len(d.Users) == 0)
	for i, key := range keys {
		if d.isForNodes(key.User) {
			keys[i].duties = nodeDuties
		}
	}
	return append([]dutyHolder{own}, keys...)
}

// shareDuties takes a key that may command the MDS for the controllers', and any other for the nodes'.
// If these are all of the driver's keys, each also gets the duties that none seems to be for.
func shareDuties(accounts []ceph.Account, complete bool) (keys []dutyHolder) {
	controllers := len(filter(accounts, commandsMDS))
	for _, account := range accounts {
		key := dutyHolder{Account: account, duties: nodeDuties}
		switch {
		case !isForCephFS(account), complete && (controllers == 0 || controllers == len(accounts)):
			key.duties = allDuties
		case commandsMDS(account):
			key.duties = controllerDuties
		}
		keys = append(keys, key)
	}
	return keys
}

// secretDuties are the calls for which a class can name a Secret, with what its key then has to do.
var secretDuties = []struct {
	call string
	duties
}{
	{"provisioner", duties{manage: true}},
	{"controller-expand", duties{manage: true}},
	{"controller-publish", duties{fence: true}},
	{"node-stage", nodeDuties},
}

// keysOfClasses returns the keys in the Secrets of the filesystem's classes, as far as this command may read them.
func (d *Doctor) keysOfClasses(ctx context.Context, fs filesystem) (keys []dutyHolder) {
	var secrets []types.NamespacedName
	dutiesOf := map[types.NamespacedName]duties{}
	for _, class := range d.ownClasses(ctx) {
		parsed, onCephFS := parseCephFSClass(class)
		cluster, _ := d.Ceph.Cluster(parsed.ClusterID) // checkFilesystems reports an unknown one
		if !onCephFS || parsed.FSName != fs.name || cluster.ID != fs.records.Cluster {
			continue
		}
		for _, use := range secretDuties {
			secret, named := class.SecretFor(use.call)
			if !named {
				continue
			}
			has, seen := dutiesOf[secret]
			if !seen {
				secrets = append(secrets, secret)
			}
			dutiesOf[secret] = duties{has.manage || use.manage, has.fence || use.fence, has.mount || use.mount}
		}
	}
	for _, secret := range secrets {
		if account, found := d.accountIn(ctx, secret, fs.records.Cluster); found {
			keys = append(keys, dutyHolder{account, dutiesOf[secret], fmt.Sprintf(" of Secret %s", secret)})
		}
	}
	return keys
}

// accountIn reports why a Secret has no key to try.
func (d *Doctor) accountIn(ctx context.Context, secret types.NamespacedName, cluster string) (ceph.Account, bool) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	values, err := d.Kube.ReadSecret(ctx, secret)
	switch {
	case apierrors.IsForbidden(err): // checkSecrets reports it if the sidecars may not read it either
		return ceph.Account{}, false
	case apierrors.IsNotFound(err), err == nil && len(values) == 0:
		d.report(Failure, fmt.Sprintf("Secret %s, which a CephFS class names, is missing or empty", secret), "")
		return ceph.Account{}, false
	case err != nil:
		d.report(Warning, fmt.Sprintf("could not read Secret %s: %v", secret, err), "")
		return ceph.Account{}, false
	}
	login, err := d.Ceph.LoginFor(volume.CephFS, cluster, values)
	if err != nil {
		d.report(Failure, fmt.Sprintf("Secret %s: %v", secret, err), "")
	}
	return ceph.Account{User: login.User, Key: login.Key}, err == nil
}

// tryDuties returns the caps that a key turns out to lack. It leaves out a daemon that is known to be down.
func (d *Doctor) tryDuties(
	ctx context.Context, fs filesystem, key dutyHolder, managerServes bool,
) (lacks []grant, failure error) {
	note := func(needed grant, err error) {
		if errors.Is(err, volume.ErrDenied) {
			lacks = append(lacks, needed)
		} else {
			failure = cmp.Or(failure, err)
		}
	}
	try := func(work func(*ceph.Pool) error) error {
		ctx, cancel := context.WithTimeout(ctx, d.Timeout)
		defer cancel()
		return ceph.Do(ctx, d.Ceph, key.Secrets(), func(s *ceph.Session) error {
			records, err := s.Pool(fs.records)
			if err != nil {
				return err
			}
			return work(records)
		})
	}
	// Without the filesystem's map, nothing else can be tried.
	if note(readMaps, try(probeMap)); len(lacks) > 0 || failure != nil {
		return lacks, failure
	}
	note(fs.writeRecords(), try(probeWrite))
	if key.manage && managerServes {
		note(useManager, d.askManager(ctx, key.Secrets(), fs.records))
	}
	if key.fence {
		note(useBlocklist, try(func(records *ceph.Pool) error { return records.Link.ProbeFencing() }))
	}
	if key.mount {
		note(fs.writeData(), try(probeData))
	}
	if fs.down != nil || !key.fence && !key.mount {
		return lacks, failure
	}
	note(d.tryMDS(ctx, fs, key))
	return lacks, failure
}

// tryMDS returns the cap that the key needs at the MDS, and ErrDenied if it lacks it.
func (d *Doctor) tryMDS(ctx context.Context, fs filesystem, key dutyHolder) (grant, error) {
	needed := useFilesAtMDS
	if key.fence {
		needed = commandMDS
	}
	// An MDS ignores a key that has no caps for it, and that looks the same as an MDS that hangs.
	if has := key.Caps["mds"]; key.Caps != nil && (has == "" || has == "allow r") {
		return needed, volume.ErrDenied
	}
	_, err := d.askMDS(ctx, key.Secrets(), fs.records)
	if !key.fence && errors.Is(err, volume.ErrDenied) { // it knows the key, and refuses only the command
		return needed, nil
	}
	return needed, err
}

func probeMap(records *ceph.Pool) error {
	_, err := cephfs.On(records)
	return err
}

// probeData returns ErrDenied unless the key may write to the default data pool. Like probeWrite it changes nothing,
// and it also works in an erasure-coded pool, which has no omap.
func probeData(records *ceph.Pool) error {
	fs, err := cephfs.On(records)
	if err != nil {
		return err
	}
	pool, err := fs.DataPool("")
	if err != nil {
		return err
	}
	return pool.RemoveObject("palisade.probe")
}

func (d *Doctor) judgeKey(fs filesystem, key dutyHolder, lacks []grant, failure error) Finding {
	who := "client." + key.User + key.origin
	task := fmt.Sprintf("%s the volumes of filesystem %s", key.duties, fs.name)
	switch {
	case len(lacks) > 0:
	case errors.Is(failure, ceph.ErrOldLibrados):
		return finding(Warning, fmt.Sprintf("the caps of %s cannot be tried: %v", who, failure), "")
	case failure != nil:
		return finding(Failure, fmt.Sprintf("%s cannot %s: %v", who, task, failure), "")
	default:
		return finding(OK, who+" can "+task, "")
	}
	var missing []string
	for _, each := range lacks {
		missing = append(missing, each.String())
	}
	message := fmt.Sprintf("%s cannot %s: it lacks %s", who, task, strings.Join(missing, ", "))
	switch {
	case key.Caps != nil:
		caps := capsArguments(withGranted(key.Account, fs.grants(key.duties)))
		return finding(Failure, message, fmt.Sprintf("ceph auth caps client.%s %s", key.User, caps))
	case key.origin != "" || !key.fence: // setup would give it more than it needs
		return finding(Failure, message, `add that to its caps with "ceph auth caps", which replaces them all`)
	}
	return finding(Failure, message+" (if it is only for nodes, give --this-node)", d.setupCommand(key.User, fs.name))
}
