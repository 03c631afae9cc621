package volume_test

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

func with(parameters map[string]string, name, value string) map[string]string {
	parameters = maps.Clone(parameters)
	parameters[name] = value
	return parameters
}

var plainClass = map[string]string{"pool": "rbd"}

func TestStockClassesGiveNoWarning(t *testing.T) {
	rook := map[string]string{
		"clusterID": "rook-ceph", "pool": "replicapool", "imageFormat": "2", "imageFeatures": "layering",
		"csi.storage.k8s.io/fstype": "ext4", "csi.storage.k8s.io/controller-publish-secret-name": "provisioner",
	}
	odf := with(rook, "imageFeatures", "layering,deep-flatten,exclusive-lock,object-map,fast-diff")
	const zoned = `[{"poolName":"a","domainSegments":[{"domainLabel":"zone","value":"a"}]}]`
	for name, parameters := range map[string]map[string]string{
		"Rook": rook, "ODF": odf,
		"ODF for VMs":       with(with(odf, "mounter", "rbd"), "mapOptions", "krbd:rxbounce"),
		"ODF non-resilient": with(with(odf, "pool", ""), "topologyConstrainedPools", zoned),
		"thin":              with(rook, "thickProvision", "false"),
		"old Secret names":  with(rook, "csiProvisionerSecretName", "provisioner"),
		"unset by a chart":  with(rook, "compression_mode", ""),
	} {
		if warnings := classOf(t, parameters).Warnings; warnings != nil {
			t.Errorf("%s gave %q", name, warnings)
		}
	}
}

func TestWhatCephCSIIgnoresIsIgnoredWithAWarning(t *testing.T) {
	want := classOf(t, plainClass)
	for _, test := range []struct{ name, value, says string }{
		{"compression_mode", "aggressive", "setting of the pool"},
		{"reclaimPolicy", "Retain", "move it out of parameters"},
		{"radosNamespace", "team", "cluster file"},
		{"cephLogStrategy", "keep", "rbd-nbd"},
		{"encryptionKMSID", "vault", "not encrypted"},
		{"encryptionType", "block", "not encrypted"},
		{"imageFormat", "1", "format 2"},
		{"mounter", "kernel", "none of auto"},
		{"tryOtherMounters", "maybe", "neither true nor false"},
		{"mapOptions", "noudev", "noudev"},
		{"unmapOptions", "krbd:noudev", "noudev"},
		{"enableEncryption", "false", "no such parameter"},
		{"clusterNamespace", "rook-ceph", "no such parameter"},
		{"blockPool", "replicapool", "no such parameter"},
		{"type", "ssd", "no such parameter"},
		{"example.com/owner", "shop", "no such parameter"},
	} {
		got := classOf(t, with(plainClass, test.name, test.value))
		warning := strings.Join(got.Warnings, "\n")
		if len(got.Warnings) != 1 || !strings.Contains(warning, test.name) || !strings.Contains(warning, test.says) {
			t.Errorf("%s: %s gave the warnings %q", test.name, test.value, got.Warnings)
		}
		got.Warnings = nil
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %s changed the class to %+v", test.name, test.value, got)
		}
	}
}

func TestMisspellingsAndWhatIsNotHonouredAreRefused(t *testing.T) {
	for _, test := range []struct{ name, value, says string }{
		{"datapool", "ec", `did you mean "dataPool"`},
		{"data_pool", "ec", `did you mean "dataPool"`},
		{"clusterId", "a", `did you mean "clusterID"`},
		{"clusterID ", "a", `did you mean "clusterID"`},
		{"imageFeature", "layering", `did you mean "imageFeatures"`},
		{"exclusive", "pod", `did you mean "exclusivity"`},
		{"fsTpye", "xfs", `did you mean "fsType"`},
		{"csi.storage.k8s/fstype", "xfs", `did you mean "csi.storage.k8s.io/fstype"`},
		{"Encrypted", "true", `did you mean "encrypted"`},
		{"encryption", "luks", `encrypted: "true"`},
		{"thickProvision", "True", "only as they are written"},
		{"baseIops", "100", "maxReadIops"},
		{"BaseReadIops", "100", "maxReadIops"},
		{"mounter", "rbd-nbd", "krbd"},
		{"mounter", "fuze", "fuse"},
		{"mapOptions", "noudev,share", "share"},
		{"imageFeatures", "striping", "allowed are deep-flatten"},
	} {
		_, err := volume.ParseClass(with(plainClass, test.name, test.value))
		if !errors.Is(err, volume.ErrInvalid) || !strings.Contains(err.Error(), test.says) {
			t.Errorf("%s: %s gave %v, want %q", test.name, test.value, err, test.says)
		}
	}
}

func TestAConstrainedPoolMayHaveUnknownKeysButNoMisspelledOne(t *testing.T) {
	withKey := func(key string) map[string]string {
		const form = `[{"poolName": "a", %q: "ec", "domainSegments": [{"domainLabel": "zone", "value": "a"}]}]`
		return map[string]string{"topologyConstrainedPools": fmt.Sprintf(form, key)}
	}
	if class := classOf(t, withKey("remarks")); len(class.ConstrainedPools) != 1 || len(class.Warnings) != 1 {
		t.Errorf("an unknown key gave %+v", class)
	}
	if class := classOf(t, withKey("datapool")); class.ConstrainedPools[0].DataPool != "ec" || class.Warnings != nil {
		t.Errorf("a key in another case gave %+v", class)
	}
	_, err := volume.ParseClass(withKey("data_pool"))
	if !errors.Is(err, volume.ErrInvalid) || !strings.Contains(err.Error(), `did you mean "dataPool"`) {
		t.Errorf("a misspelled key gave %v", err)
	}
}

func TestWarningsAreBoundedAndShowNoValue(t *testing.T) {
	parameters := with(plainClass, strings.Repeat("a", 1<<20), "hunter2")
	for i := range 500 {
		parameters[fmt.Sprint("userKey", i)] = "hunter2"
	}
	for _, warnings := range []volume.Warnings{classOf(t, parameters).Warnings, volume.AttributeWarnings(parameters)} {
		if text := strings.Join(warnings, " "); text == "" || len(text) > 2000 || strings.Contains(text, "hunter2") {
			t.Errorf("got %.3000s", text)
		}
	}
}

func TestFsTypeInAnyCaseMustAgreeWithTheCapability(t *testing.T) {
	for _, name := range []string{"fsType", "fstype", "FSType"} {
		class := classOf(t, with(plainClass, name, " XFS\n"))
		for access, allowed := range map[volume.Access]bool{
			{Filesystem: volume.XFS}: true, {Block: true}: true, {Filesystem: volume.Ext4}: false, {}: false,
		} {
			if err := class.Allows(access); (err == nil) != allowed || class.Warnings != nil {
				t.Errorf("%s for %s gave %v and %q", name, access, err, class.Warnings)
			}
		}
	}
}

func TestSnapshotClassesIgnoreLikeStorageClasses(t *testing.T) {
	for _, parse := range []func(map[string]string) (volume.SnapshotClass, error){
		volume.ParseSnapshotClass, volume.ParseGroupClass,
	} {
		class, err := parse(map[string]string{"clusterID": "a", "imageFeatures": "layering"})
		if err != nil || class.ClusterID != "a" || len(class.Warnings) != 1 {
			t.Errorf("got %+v, %v", class, err)
		}
		if _, err := parse(map[string]string{"cluster_id": "a"}); !errors.Is(err, volume.ErrInvalid) {
			t.Errorf("a misspelling gave %v", err)
		}
	}
}

func TestAnAttributesClassIgnoresOnlyBesideAChange(t *testing.T) {
	extra := map[string]string{"tier": "gold", "clusterID": "a", "csi.storage.k8s.io/pvc/name": "data"}
	var spec volume.Spec
	if err := spec.Modify(extra); !errors.Is(err, volume.ErrInvalid) || !strings.Contains(err.Error(), "change nothing") {
		t.Errorf("a class that changes nothing gave %v", err)
	}
	limited := with(extra, "maxReadIops", "100")
	warnings, err := volume.CheckAttributesClass(limited)
	err = errors.Join(err, spec.Modify(limited))
	if err != nil || len(warnings) != 2 || spec.Tuning.Limits.ReadIOPS != 100 {
		t.Errorf("got %q, %v and %+v", warnings, err, spec.Tuning)
	}
	for _, name := range []string{"maxIops", "maxWriteIOPS", "pool"} {
		err := spec.Modify(with(with(limited, "maxReadIops", "200"), name, "100"))
		if !errors.Is(err, volume.ErrInvalid) || spec.Tuning.Limits.ReadIOPS != 100 {
			t.Errorf("%s gave %v and %+v", name, err, spec.Tuning)
		}
	}
}

func TestAPVsAttributesWarnAndNeverLockItOut(t *testing.T) {
	made := map[string]string{
		"clusterID": "rook-ceph", "pool": "p", "journalPool": "p", "imageFeatures": "layering", "imageFormat": "2",
		"imageName": "csi-vol-1", "radosNamespace": "team", "thickProvision": "true", "fstype": "ext4",
		"storage.kubernetes.io/csiProvisionerIdentity": "1-rbd.csi.ceph.com",
	}
	if warnings := volume.AttributeWarnings(made); len(warnings) > 0 {
		t.Errorf("ceph-csi's own attributes gave %q", warnings)
	}
	for _, test := range []struct{ name, value, says string }{
		{"compression_mode", "none", "setting of the pool"},
		{"exclusive", "pod", "did you mean exclusivity"},
		{"maxReadIops", "100", "VolumeAttributesClass"},
		{"BaseReadIops", "100", "VolumeAttributesClass"},
		{"mounter", "kernel", "none of auto"},
		{"tryOtherMounters", "maybe", "neither true nor false"},
	} {
		attributes := with(made, test.name, test.value)
		options, err := volume.DefaultNodeOptions().With(attributes)
		if err != nil || !reflect.DeepEqual(options, volume.DefaultNodeOptions()) {
			t.Errorf("%s gave %+v, %v", test.name, options, err)
		}
		if warnings := volume.AttributeWarnings(attributes); len(warnings) != 1 || !strings.Contains(warnings[0], test.says) {
			t.Errorf("%s gave %q", test.name, warnings)
		}
	}
}
