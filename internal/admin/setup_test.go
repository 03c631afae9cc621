package admin

import (
	"encoding/base64"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/volume"
)

var (
	onlyAES     = ceph.KeyPolicy{Allowed: []ceph.KeyType{ceph.KeyAES}, Preferred: ceph.KeyAES}
	onlyAES256K = ceph.KeyPolicy{Allowed: []ceph.KeyType{ceph.KeyAES256K}, Preferred: ceph.KeyAES256K}
	bothTypes   = ceph.KeyPolicy{Allowed: []ceph.KeyType{ceph.KeyAES, ceph.KeyAES256K}, Preferred: ceph.KeyAES256K}
)

func accountWith(keyType ceph.KeyType) ceph.Account {
	raw := make([]byte, 12+32)
	raw[0], raw[10] = byte(keyType), 32
	return ceph.Account{User: "palisade", Key: ceph.Key(base64.StdEncoding.EncodeToString(raw))}
}

func TestKeyTypeFor(t *testing.T) {
	for _, test := range []struct {
		flag     string
		existing ceph.Account
		policy   ceph.KeyPolicy
		want     ceph.KeyType
		refusal  string
	}{
		{policy: bothTypes, want: ceph.KeyAES256K},
		{flag: "aes", policy: bothTypes, want: ceph.KeyAES},
		{existing: accountWith(ceph.KeyAES), policy: bothTypes, want: ceph.KeyAES},
		{flag: "aes", existing: accountWith(ceph.KeyAES256K), policy: bothTypes, refusal: "name a new --user"},
		{flag: "aes", policy: onlyAES256K, refusal: allowBothKeyTypes},
		{flag: "aes256k", policy: onlyAES, refusal: "takes Ceph 19.2.6"},
	} {
		got, err := Installation{KeyType: test.flag, User: "palisade"}.keyTypeFor(test.existing, test.policy)
		if test.refusal != "" {
			wantError(t, err, volume.ErrRefused, test.refusal)
		} else if got != test.want || err != nil {
			t.Errorf("%+v gives %v and %v", test, got, err)
		}
	}
}

func TestSetupPreparesOnlyPoolsThatAreFree(t *testing.T) {
	pools := []ceph.PoolInfo{
		{Name: "ready", Applications: []string{"rbd"}}, {Name: "bare"},
		{Name: "ec", Erasure: true}, {Name: "files", Applications: []string{"cephfs"}},
	}
	plan := newPlan()
	wantActions(t, plan, plan.preparePools(pools, []string{"ready", "ec", "bare", "new"}), "prepare-pool", "prepare-pool")
	wantText(t, plan.Preview(), "- prepare pool bare", "- create pool new")
	wantError(t, newPlan().preparePools(pools, []string{"ec"}), volume.ErrRefused, "erasure-coded")
	wantError(t, newPlan().preparePools(pools, []string{"files"}), volume.ErrRefused, "in use for cephfs")
}

// usersOf returns the two users as an earlier setup for those pools has left them.
func usersOf(pools ...string) []ceph.Account {
	node := withNodeCaps(accountWith(ceph.KeyAES), pools, "")
	node.User = "palisade-node"
	return []ceph.Account{withDriverCaps(accountWith(ceph.KeyAES), pools, ""), node}
}

func TestSetupChangesAUserOnlyWhereNeeded(t *testing.T) {
	wanted := Installation{Pools: []string{"rbd"}, User: "palisade"}
	plan := newPlan()
	wantActions(t, plan, plan.prepareUsers(nil, onlyAES256K, wanted, nil), "create-user", "create-user")
	wantText(t, plan.Warnings, "Linux 7.0", allowBothKeyTypes+" && palisade setup --pool rbd --user palisade-aes")
	wantText(t, plan.Notes, "get-key client.palisade-node |", "--set ceph.nodeSecret=palisade-ceph-node")

	plan = newPlan()
	wantActions(t, plan, plan.prepareUsers(usersOf("other"), onlyAES, wanted, nil), "extend-caps", "extend-caps")
	plan = newPlan()
	wantActions(t, plan, plan.prepareUsers(usersOf("rbd"), onlyAES, wanted, nil))

	wanted.NodeUser = wanted.User
	plan = newPlan()
	wantActions(t, plan, plan.prepareUsers(nil, onlyAES, wanted, nil), "create-user")
}

func TestANewNodeUserGetsWhatTheOneKeyServedAndNoMore(t *testing.T) {
	oneKey := withGranted(usersOf("rbd", "old")[0], filesystemCaps{"fs", "meta", "csi"}.grants(allDuties))
	wanted, plan := Installation{Pools: []string{"rbd"}, User: "palisade"}, newPlan()
	wantActions(t, plan, plan.prepareUsers([]ceph.Account{oneKey}, bothTypes, wanted, nil), "create-user")
	wantText(t, plan.Preview(), "client.palisade-node with the caps mds 'allow rw' mon 'profile rbd, allow r' osd "+
		"'profile rbd pool=rbd, profile rbd pool=old, allow rw pool=meta namespace=csi, allow rw tag cephfs data=fs', "+
		"and an aes key")
}

func TestSetupWarnsOfANodeUserThatCanDoMore(t *testing.T) {
	users, plan := usersOf("rbd"), newPlan()
	users[1].Caps = users[0].Caps
	wantActions(t, plan, plan.prepareUsers(users, onlyAES, Installation{Pools: []string{"rbd"}, User: "palisade"}, nil))
	wantText(t, plan.Warnings, "client.palisade-node keeps caps that no node needs", "osd blocklist")
}

func TestTheSecretFileIsPrivateAndNeverOverwritten(t *testing.T) {
	wanted := Installation{Pools: []string{"rbd"}, User: "palisade", SecretFile: filepath.Join(t.TempDir(), "secret")}
	users, plan := usersOf("rbd"), newPlan()
	wantActions(t, plan, plan.prepareUsers(users, onlyAES, wanted, nil), "write-secret")
	if err := offlineAdmin().Apply(t.Context(), plan); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(wanted.SecretFile); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("got %v and %v", info, err)
	}
	text, _ := os.ReadFile(wanted.SecretFile)
	wantText(t, string(text), "kind: Secret", "userKey: "+string(users[0].Key), "---", "name: palisade-ceph-node")
	wantError(t, newPlan().prepareUsers(users, onlyAES, wanted, nil), volume.ErrExists, "not overwritten")
	wantError(t, offlineAdmin().Apply(t.Context(), plan), "", "--secret-file")
}

func TestTheUndeletedPVIsRetainedAndReservedForItsPVC(t *testing.T) {
	e := deletedVolume("db")
	e.rec.Spec.Topology = volume.Segment{"zone": "a"}
	pv := undeletedPV(e, "db", "driver", UndeleteOptions{StorageClass: "fast"})
	spec := pv.Spec
	if pv.Name != "pv-db" || spec.CSI.VolumeHandle != e.ID || spec.ClaimRef.Name != "db" || spec.StorageClassName != "fast" ||
		spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain ||
		spec.AccessModes[0] != corev1.ReadWriteOnce || *spec.VolumeMode != corev1.PersistentVolumeFilesystem {
		t.Errorf("got %v", pv)
	}
	wantText(t, spec.NodeAffinity, "topology.driver/zone")

	e.rec.Spec.Shared = true
	for image, name := range map[string]string{"again": "again", "Not_A_Name": "palisade-" + e.at.Image} {
		pv := undeletedPV(e, image, "driver", UndeleteOptions{})
		if pv.Name != name || pv.Spec.AccessModes[0] != corev1.ReadWriteMany || *pv.Spec.VolumeMode != corev1.PersistentVolumeBlock {
			t.Errorf("got %v", pv)
		}
	}
}
