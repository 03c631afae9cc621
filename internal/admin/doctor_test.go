package admin

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	rbdbackend "github.com/palisade-csi/palisade/internal/backend/rbd"
	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/rbd"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestWhatEndsAnExamination(t *testing.T) {
	broken := errors.New("broken")
	failing := func(err error) func(context.Context, *Doctor) error {
		return func(context.Context, *Doctor) error { return err }
	}
	warning := func(_ context.Context, d *Doctor) error {
		d.report(Warning, "hm", "mend it")
		d.allWell("fine")
		return nil
	}
	last := check{name: "last", run: func(_ context.Context, d *Doctor) error {
		d.allWell("fine")
		return nil
	}}
	const fine = "ok       last      fine\n"
	for _, test := range []struct {
		first  check
		err    error
		output string
	}{
		{check{run: warning}, nil, "warning  first     hm\n           fix:    mend it\n" + fine},
		{check{run: failing(broken)}, ErrUnhealthy, "failure  first     broken\n" + fine},
		{check{run: failing(broken), vital: true}, broken, "failure  first     broken\n"},
		{check{run: failing(volume.ErrUnavailable)}, volume.ErrUnavailable, "failure  first     unavailable\n"},
		{check{run: failing(broken), needsState: true}, nil, fine},
	} {
		test.first.name = "first"
		d := &Doctor{}
		if err := d.run(t.Context(), []check{test.first, last}); !errors.Is(err, test.err) || d.String() != test.output {
			t.Errorf("got %v and %q, want %v and %q", err, d, test.err, test.output)
		}
	}
}

func TestJudgePool(t *testing.T) {
	forRBD := []string{"rbd"}
	pools := []ceph.PoolInfo{
		{Name: "good", Replicas: 3, Applications: forRBD}, {Name: "full", Full: true},
		{Name: "state", Erasure: true}, {Name: "data", Erasure: true, Replicas: 3, Applications: forRBD},
		{Name: "bare", Replicas: 3}, {Name: "single", Replicas: 1, Applications: forRBD},
	}
	for name, want := range map[string]Level{
		"good": OK, "data": OK, "bare": Warning, "single": Warning, "full": Failure, "state": Failure, "absent": Failure,
	} {
		wantFinding(t, []Finding{judgePool(name, pools, "state")}, want, name)
	}
}

func TestJudgeFence(t *testing.T) {
	now := time.Now()
	provedAt := func(ago time.Duration) state.Fence {
		return state.Fence{Proof: state.Rebooted, ProofSeen: now.Add(-ago)}
	}
	wantFinding(t, judgeFence(Fence{Blocklist: Listed}, now), "")
	wantFinding(t, judgeFence(Fence{Blocklist: Unlisted, Gone: true}, now), "")
	wantFinding(t, judgeFence(Fence{Blocklist: Unlisted, stored: provedAt(25 * time.Hour)}, now), "")
	wantFinding(t, judgeFence(Fence{Blocklist: Unlisted, stored: provedAt(time.Hour)}, now), Failure, "can write again")
	wantFinding(t, judgeFence(Fence{Blocklist: ListedBriefly}, now), Warning, "less than a year")
	wantFinding(t, judgeFence(Fence{problem: ceph.ErrUnknownCluster}, now), Warning, "not in the cluster file")
	wantFinding(t, judgeFence(Fence{problem: volume.ErrDenied}, now), Failure, "cannot be checked")
}

func TestJudgeImage(t *testing.T) {
	idle, staged, trashed := testVolume("db"), testVolume("db", "a"), deletedVolume("db")
	trashed.rec.NoteTrashed()
	sized := func(size int64) rbd.Info { return rbd.Info{Size: size, Features: []string{"exclusive-lock"}} }
	sound, lockless := sized(1<<30), rbd.Info{Size: 1 << 30}
	wantFinding(t, judgeImage(staged, "db", sound), "")
	wantFinding(t, judgeImage(idle, "db", lockless), "")
	wantFinding(t, judgeImage(trashed, "", sound), "")
	wantFinding(t, judgeImage(trashed, "db", sound), Warning, "never purged", "palisade undelete")
	wantFinding(t, judgeImage(idle, "", sound), Failure, "rbd/db (claim default/db) is not deleted, but its image is in the trash")
	wantFinding(t, judgeImage(idle, "new", sound), Failure, "rbd rename rbd/new rbd/db")
	wantFinding(t, judgeImage(staged, "db", lockless), Failure, "rbd feature enable rbd/db exclusive-lock")
	wantFinding(t, judgeImage(idle, "db", sized(1<<20)), Failure, "rbd/db (claim default/db) was shrunk from 1Gi to 1Mi")
	wantFinding(t, judgeImage(idle, "db", sized(2<<30)), Warning, "rbd/db (claim default/db) has 2Gi, and its record says 1Gi")
}

func TestJudgeVolume(t *testing.T) {
	e := testVolume("db")
	for condition, want := range map[volume.Condition]Level{
		{Severity: volume.Degraded, Reason: volume.PoolFull}:      Warning,
		{Severity: volume.Degraded, Reason: volume.ForeignClient}: Failure,
		{Severity: volume.DataLoss, Reason: volume.ImageMissing}:  Failure,
	} {
		wantFinding(t, judgeVolume(Volume{Health: volume.Health{condition}}, e), want, "palisade who "+e.ID)
	}
	e.at.Namespace = "n"
	keptFor := func(kind rbdbackend.KeeperKind) []Finding {
		return judgeVolume(Volume{KeptFor: []rbdbackend.Keeper{{Kind: kind, Name: "s"}}}, e)
	}
	wantFinding(t, keptFor(rbdbackend.Clone), "")
	wantFinding(t, keptFor(rbdbackend.ForeignSnapshot), Warning, "rbd snap rm --pool rbd --image-id 6462 --namespace n --snap s")
	wantFinding(t, keptFor(rbdbackend.ProtectedSnapshot), Warning, "rbd snap unprotect")
}

func TestJudgeKeyType(t *testing.T) {
	judge := func(keyType ceph.KeyType, policy ceph.KeyPolicy) []Finding {
		account := checkedAccount{Account: accountWith(keyType), pools: []string{"a", "state"}}
		return []Finding{judgeKeyType(account, policy, "state")}
	}
	wantFinding(t, judge(ceph.KeyAES, bothTypes), OK, "any krbd")
	wantFinding(t, judge(ceph.KeyAES, onlyAES256K), Failure, "cannot log in")
	wantFinding(t, judge(ceph.KeyAES256K, bothTypes), Warning, "palisade setup --pool state,a ")
}

func TestTheFixForCapsThatCannotBeReadWarnsOfReplacingThem(t *testing.T) {
	got := keyTrial{refused: true}.judge(ceph.Account{User: "u"}, false, nil, []string{"p"}, "")
	wantFinding(t, got, Failure, "cannot log in", "replaces its caps", "ceph auth caps client.u mon ")
}

func TestOnlyAControllersKeyMustRemoveBlocklistEntries(t *testing.T) {
	judge := func(trial keyTrial, monCaps string, forNodes bool) []Finding {
		account := ceph.Account{User: "u", Caps: map[string]string{"mon": monCaps}}
		return trial.judge(account, forNodes, []string{"p"}, []string{"p"}, "")
	}
	weak, strong := keyTrial{listsEntries: true}, keyTrial{listsEntries: true, removesEntries: true}
	wantFinding(t, judge(weak, "profile rbd", false), Failure, "--node-user", ceph.MonitorCaps)
	wantFinding(t, judge(weak, "profile rbd", true), OK, "cannot remove a blocklist entry")
	wantFinding(t, judge(weak, "allow r", true), Failure, "mon 'allow r, profile rbd' osd")
	wantFinding(t, judge(strong, ceph.MonitorCaps, false), OK, "can fence")
	wantFinding(t, judge(strong, ceph.MonitorCaps, true)[1:], Warning, "lift its own fence", "ceph.nodeSecret")
}

func TestJudgeAnotherStatePool(t *testing.T) {
	nodes := Nodes{nodeOf(heartbeatRow("a", 9, 0))}
	seen := func(age time.Duration) otherPool {
		return otherPool{name: "old", hasVolumes: true, nodes: []state.Row[state.Node]{heartbeatRow("a", 1, age)}}
	}
	wantFinding(t, seen(time.Hour).judge("new", true, nodes), Failure, `node "a" has come from there`, "--from old")
	wantFinding(t, seen(0).judge("new", true, nodes), "")
	wantFinding(t, seen(0).judge("new", false, nodes), Warning, "if they are this driver's")
	wantFinding(t, otherPool{}.judge("new", false, nodes), "")
}

func TestJudgeClass(t *testing.T) {
	for phrase, class := range map[string]kube.Class{
		"btrfs":     {Kind: kube.StorageClass, Parameters: map[string]string{"pool": "p", "csi.storage.k8s.io/fstype": "btrfs"}},
		"remount":   {Kind: kube.StorageClass, Parameters: map[string]string{"pool": "p"}, MountOptions: []string{"remount"}},
		"encrypted": {Kind: kube.StorageClass, Parameters: map[string]string{"pool": "p", "encrypted": "maybe"}},
	} {
		_, err := judgeClass(class)
		wantText(t, err, phrase)
	}
}

func TestASecretIsNamedOnceByEachObject(t *testing.T) {
	secret := &corev1.SecretReference{Namespace: "n", Name: "s"}
	pvs := []*corev1.PersistentVolume{testPV("a", "", ""), testPV("b", "", "")}
	for _, pv := range pvs {
		pv.Spec.CSI.ControllerExpandSecretRef, pv.Spec.CSI.ControllerPublishSecretRef = secret, secret
	}
	if got := secretsOf(nil, pvs)[types.NamespacedName{Namespace: "n", Name: "s"}]; !slices.Equal(got, []string{"PV a", "PV b"}) {
		t.Errorf("got %q", got)
	}
}

func TestSocketsOf(t *testing.T) {
	for monitor, want := range map[string][]string{
		"mon-a":                     {"mon-a:3300", "mon-a:6789"},
		"[fd00::1]:6789":            {"[fd00::1]:6789"},
		"[fd00::1]":                 {"[fd00::1]:3300", "[fd00::1]:6789"},
		"[v2:a:3300/0,v1:a:6789/0]": {"a:3300", "a:6789"},
	} {
		if got := socketsOf(monitor); !slices.Equal(got, want) {
			t.Errorf("%s gives %q, want %q", monitor, got, want)
		}
	}
}
