package admin

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/internal/ceph"
	"github.com/palisade-csi/palisade/internal/ceph/cephfs"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/kube"
	"github.com/palisade-csi/palisade/internal/state"
	"github.com/palisade-csi/palisade/internal/volume"
)

const testFolder = "/volumes/csi/files/uuid"

// testSubvolume is testVolume on CephFS, with daemons that answer.
func testSubvolume(nodes ...string) entry {
	e := testVolume("files", nodes...)
	e.at.Backing, e.daemons = volume.CephFS, &daemons{}
	e.ID = e.at.String()
	e.rec.Spec.Name, e.rec.Spec.Pool = "pv-files", "fs"
	e.rec.Spec.Subvolume = volume.Subvolume{Group: "csi", Path: testFolder}
	return e
}

func TestOnlyOurSubvolumesHaveAToken(t *testing.T) {
	for name, want := range map[string]string{
		"pvc-5b0c2f7e-1d44-4c0e-9a57-0f3b6f1c2a10-0123456789ab": "0123456789ab",
		"fs/a-0123456789ab":                            "0123456789ab",
		"csi-vol-eb57c472-ed58-4bfe-9f33-58c86c43bf01": "",
		"home": "", "a-0123456789abc": "",
	} {
		if got := tokenIn(name); got != want {
			t.Errorf("%s gives %q", name, got)
		}
	}
}

func TestASubvolumeIsOneVolumeUnderBothKindsOfID(t *testing.T) {
	other := testSubvolume()
	other.at.Backing = volume.SharedFilesystem
	if !testSubvolume().sameImage(other) || testVolume("files").sameImage(other) {
		t.Error("want the two subvolumes alike, and the image apart")
	}
}

func TestWhichSessionsAreAVolumesClients(t *testing.T) {
	owners := func(clients []Client) (list []string) {
		for _, client := range clients {
			list = append(list, fmt.Sprint(client.Name, " ", client.Owner))
		}
		return list
	}
	holder := cephfs.Session{Name: "ours", Address: holderAddress, Root: testFolder}
	sessions := []cephfs.Session{
		holder, holder, // with two active servers
		{Name: "inside", Address: foreignAddress, Root: testFolder + "/sub"},
		{Name: "new", Address: "10.0.0.2:0/2", Root: testFolder + "/"},
		{Name: "nested", Address: "10.0.0.3:0/3", Root: testFolder + "/static"},
		{Name: "beside", Address: "10.0.0.4:0/4", Root: testFolder + "2"},
		{Name: "above", Address: "10.0.0.5:0/5", Root: "/"},
	}
	e, nested, staging := testSubvolume("a", "b"), testSubvolume("c"), heartbeatRow("b", 1, 0)
	e.rec.Holders[1].Client, nested.rec.Holders[0].Client.Address = nil, "10.0.0.3:0/3"
	staging.Value.Boot.Host = "10.0.0.2"
	nodes := []state.Row[state.Node]{staging}
	clients := withoutOurOwn(clientsAmong(sessions, e.rec), e.rec, []entry{e, nested, {}}, nodes)
	if got := owners(clients); !slices.Equal(got, []string{"ours holder", "inside foreign", "new staging"}) {
		t.Errorf("got %q", got)
	}
	e.rec.Spec.Subvolume.SnapshotPath = ".snap/s"
	if got := owners(clientsAmong(sessions, e.rec)); !slices.Equal(got, []string{"ours holder"}) {
		t.Errorf("a view has %q", got)
	}
}

func TestTheManagerIsNotMadeToWaitForADeadMount(t *testing.T) {
	live := Holder{Client: holderAddress, State: record.Granted, Alive: true}
	for name, spoil := range map[string]func(*Volume, entry){
		"":             func(*Volume, entry) {},
		"silent node":  func(v *Volume, _ entry) { v.Holders[0].Alive = false },
		"being fenced": func(v *Volume, _ entry) { v.Holders[0].State = record.Revoking },
		"dead mount":   func(v *Volume, _ entry) { v.Health.Add(volume.Degraded, volume.HolderSilent, "") },
		"stale client": func(_ *Volume, e entry) { e.daemons.sessions = []cephfs.Session{{Root: testFolder}} },
		"no MDS":       func(_ *Volume, e entry) { e.daemons.mds = volume.ErrUnavailable },
		"no manager":   func(_ *Volume, e entry) { e.daemons.manager = volume.ErrDenied },
		"static PV":    func(_ *Volume, e entry) { e.rec.Spec.Subvolume.Group = "" },
	} {
		v, e := Volume{Holders: []Holder{live}}, testSubvolume("a")
		if spoil(&v, e); mayMeasure(v, e) != (name == "") {
			t.Errorf("wrong for %q", name)
		}
	}
}

func TestTheUndeletedPVOfASubvolume(t *testing.T) {
	for phrase, test := range map[string]struct {
		change func(*volume.Spec)
		access corev1.PersistentVolumeAccessMode
	}{
		"subvolumeName:files": {func(*volume.Spec) {}, corev1.ReadWriteOnce},
		"fsName:fs":           {func(s *volume.Spec) { s.Shared = true }, corev1.ReadWriteMany},
		"uuid/.snap/s":        {func(s *volume.Spec) { s.Subvolume.SnapshotPath = ".snap/s" }, corev1.ReadOnlyMany},
		"subvolumePath:/":     {func(s *volume.Spec) { s.Name = "" }, corev1.ReadWriteMany},
	} {
		e := testSubvolume()
		test.change(&e.rec.Spec)
		spec := undeletedPV(e, e.Image, "driver", UndeleteOptions{}).Spec
		wantText(t, spec.CSI.VolumeAttributes, phrase)
		if spec.AccessModes[0] != test.access || *spec.VolumeMode != corev1.PersistentVolumeFilesystem {
			t.Errorf("got %v", spec)
		}
	}
	view := testSubvolume()
	view.rec.Spec.Subvolume.SnapshotPath = ".snap/s"
	wantError(t, UndeleteOptions{Image: "other"}.checkForSubvolume(view), volume.ErrInvalid, "keeps its name")
	writable := UndeleteOptions{AccessMode: corev1.ReadWriteMany}
	wantError(t, writable.checkForSubvolume(view), volume.ErrInvalid, "ReadOnlyMany")
}

func TestTheCapsOfOneKeyForAFilesystem(t *testing.T) {
	grants := filesystemCaps{"fs", "meta", "csi"}.grants(allDuties)
	account := withGranted(withDriverCaps(ceph.Account{}, []string{"rbd"}, ""), grants)
	want := map[string]string{
		"mon": ceph.MonitorCaps + ", allow r", "mgr": "allow rw", "mds": "allow *",
		"osd": "profile rbd pool=rbd, allow rw pool=meta namespace=csi, allow rw tag cephfs data=fs",
	}
	again := withGranted(withDriverCaps(account, []string{"rbd"}, ""), grants)
	if !maps.Equal(account.Caps, want) || !maps.Equal(again.Caps, want) {
		t.Errorf("got %v, and then %v", account.Caps, again.Caps)
	}
	wantText(t, Installation{User: "u", Filesystem: "fs"}.aesCommands(bothTypes), "--filesystem fs")
}

func TestEachDutyFallsToAKey(t *testing.T) {
	with := func(mds string) ceph.Account { return ceph.Account{Caps: map[string]string{"mds": mds}} }
	controller, node := with("allow *"), with("allow rw")
	for _, test := range []struct {
		accounts []ceph.Account
		complete bool
		want     []duties
	}{
		{[]ceph.Account{controller, node}, true, []duties{controllerDuties, nodeDuties}},
		{[]ceph.Account{controller}, true, []duties{allDuties}},
		{[]ceph.Account{node}, true, []duties{allDuties}},
		{[]ceph.Account{controller}, false, []duties{controllerDuties}},
		{[]ceph.Account{node}, false, []duties{nodeDuties}},
		{[]ceph.Account{with("")}, false, []duties{allDuties}},
	} {
		got := shareDuties(test.accounts, test.complete)
		if !slices.EqualFunc(got, test.want, func(key dutyHolder, want duties) bool { return key.duties == want }) {
			t.Errorf("%v gives %v", test, got)
		}
	}
}

func TestAFilesystemIsCheckedOnlyIfItIsInUse(t *testing.T) {
	block := kube.Class{Kind: kube.StorageClass, Parameters: map[string]string{"pool": "p"}}
	files := kube.Class{Kind: kube.StorageClass, Parameters: map[string]string{"fsName": "b"}}
	if uses := filesystemUses("", []kube.Class{block}, []entry{testVolume("db")}); len(uses) > 0 {
		t.Errorf("got %v", uses)
	}
	uses := filesystemUses("a", []kube.Class{files}, []entry{testSubvolume(), testSubvolume()})
	if len(uses) != 3 || uses[0].records.Pool != 1 || uses[1].name != "a" || uses[2].name != "b" {
		t.Errorf("got %v", uses)
	}
}

func TestJudgeCephFSClass(t *testing.T) {
	class := kube.Class{
		Kind: kube.StorageClass, MountOptions: []string{"debug", "rasize=4096"},
		Parameters: map[string]string{"fsName": "fs", "mounter": "kernel", "csi.storage.k8s.io/fstype": "ceph"},
	}
	if _, err := judgeClass(class); err != nil {
		t.Error(err)
	}
	class.MountOptions = []string{"recover_session=clean"}
	_, err := judgeClass(class)
	wantText(t, err, "would come back")
	_, err = judgeClass(kube.Class{Parameters: map[string]string{"pool": "p", "csi.storage.k8s.io/fstype": "ceph"}})
	wantText(t, err, "needs a class with fsName")
}

func TestJudgeCephFSClients(t *testing.T) {
	old, noFuse := errors.New("too old"), errors.New("no FUSE")
	wantFinding(t, []Finding{judgeCephFSClients(nil, noFuse)}, OK, "kernel")
	wantFinding(t, []Finding{judgeCephFSClients(old, nil)}, Warning, "ceph-fuse", "too old")
	wantFinding(t, []Finding{judgeCephFSClients(old, noFuse)}, Failure, "too old; no FUSE")
}
