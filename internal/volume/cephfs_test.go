package volume_test

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestTheIdsOfCephFS(t *testing.T) {
	for text, backing := range map[string]volume.Backing{"f1:lab:4:csi:0fd495da7c70": volume.CephFS, "r1:lab:4:csi:0fd495da7c70": volume.SharedFilesystem} {
		id, err := volume.ParseID(text)
		want := volume.ID{Place: volume.Place{Cluster: "lab", Pool: 4, Namespace: "csi", Backing: backing}, Image: "0fd495da7c70"}
		snapshot, snapshotErr := volume.ParseSnapshotID(text[:1] + "s" + text[1:] + ":ab")
		if id != want || snapshot.Volume != want || err != nil || snapshotErr != nil {
			t.Errorf("%s reads as %+v and %+v: %v, %v", text, id, snapshot, err, snapshotErr)
		}
	}
}

func TestACephFSClassAsPeopleWriteIt(t *testing.T) {
	class, err := volume.ParseClass(map[string]string{
		"fsName": "\uFEFFmyfs\r\n", "pool": "", "mounter": " Kernel ", "backingSnapshot": "False", "imageFeatures": "layering",
		"kernelMountOptions": ` ms_mode=prefer-crc, norbytes,,context="a:b:c:s0:c1,c2"`, "fuseMountOptions": "debug",
	})
	wantOptions := []string{"ms_mode=prefer-crc", "norbytes", `context="a:b:c:s0:c1,c2"`}
	if err != nil || class.FSName != "myfs" || class.Backing != volume.CephFS || class.Node.Mounter != volume.KRBD ||
		*class.BackingSnapshot || !slices.Equal(class.Node.KernelMountOptions, wantOptions) || len(class.Warnings) != 2 {
		t.Errorf("got %+v, %v", class, err)
	}
}

func TestClientOptionsThatAreRefused(t *testing.T) {
	for options, phrase := range map[string]string{
		"recover_session=clean": "new address", "--client-reconnect-stale=true": "new address", "share": "every volume",
		"read_from_replica=balance": "replicas", "name=admin": "unknown", "secret=AQ==": "unknown", "mds_namespace=other": "unknown",
		"snapdirname=x": "unknown", "norbyte": `did you mean "norbytes"`, "rasize=1": "", "rasize=1;x": "whole numbers",
		"wsync=1": "takes no value", "ms_mode": "allowed are legacy", `context="a",share`: "every volume", `context="a,share`: "unknown",
	} {
		_, err := volume.ParseClass(map[string]string{"fsName": "a", "kernelMountOptions": options})
		if (err == nil) != (phrase == "") || err != nil && !strings.Contains(err.Error(), phrase) {
			t.Errorf("%s: got %v, want %q", options, err, phrase)
		}
	}
}

func TestMountFlagsAreSortedByWhoTakesThem(t *testing.T) {
	flags := []string{"discard", "commit=30", "noatime", "sync", "norbytes", "max_read=4096", "context=a:b:c"}
	got, err := volume.SortClientOptions(flags, volume.NodeOptions{KernelMountOptions: []string{"rbytes", "nodev"}})
	want := volume.ClientOptions{
		Kernel: []string{"rbytes", "norbytes"}, Fuse: []string{"max_read=4096"},
		Common: []string{"sync", "context=a:b:c"}, Bind: []string{"nodev", "noatime"},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestTheClusterFilesOptionsAreOverriddenButNeverLoseEncryption(t *testing.T) {
	node, leftOut, err := volume.ClusterClientOptions("recover_session=clean,ms_mode=secure", "debug")
	if err != nil || len(leftOut) != 1 || !slices.Equal(node.KernelMountOptions, []string{"ms_mode=secure"}) {
		t.Errorf("got %+v, %v, %v", node, leftOut, err)
	}
	if _, _, err := volume.ClusterClientOptions("ms_mode=secur", ""); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("a misspelled mode gave %v", err)
	}
}

func TestWhereASnapshotIs(t *testing.T) {
	for path, want := range map[string][2]string{
		"/volumes/csi/a/1f0c": {"/volumes/csi/a", ".snap/s/1f0c"},
		"/volumes/csi/old":    {"/volumes/csi/old", ".snap/s"},
	} {
		if got := (volume.Subvolume{Group: "csi", Path: path}).ViewOf("s"); got.Path != want[0] || got.SnapshotPath != want[1] {
			t.Errorf("%s: got %+v", path, got)
		}
	}
}

func TestPathsThatNoClientGets(t *testing.T) {
	for _, path := range []string{"", "a", "/a/../b", "/a/", "/$name", "/a\nb"} {
		if volume.CheckCephFSPath("rootPath", path) == nil {
			t.Errorf("%q passes", path)
		}
	}
}
