package bundled

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

const storedOSD = "0b7d3f0e-6c1a-4e57-9a0b-2f4c8d1e7a36"

// The folders in testdata are as release 0.1.0 and the agent leave them, without Ceph's own data and the keys.
func TestStoredFoldersOpen(t *testing.T) {
	for name, wantIDs := range map[string][]int{"released": {0}, "listed": {3}} {
		stores, report, err := newAgent(Config{Data: "testdata/" + name}).survey(NodeSpec{})
		var ids []int
		for _, store := range filter(stores, func(store osdStore) bool { return store.formatted }) {
			ids = append(ids, store.ID)
		}
		if err != nil || !slices.Equal(ids, wantIDs) || !report.Monitor || report.FSID == "" || report.OSDs[0] != storedOSD {
			t.Errorf("%s has the OSDs %v and reports %+v: %v", name, ids, report, err)
		}
	}
	v, err := newAgent(Config{Data: "testdata/listed"}).recall()
	if node, _ := v.Spec.node("node-1"); err != nil || node.FileGiB != 50 || !v.Reports["node-1"].Monitor {
		t.Errorf("recalled %+v: %v", v, err)
	}
}

func TestADiskIsKnownByItsLabelAndNotItsName(t *testing.T) {
	dir := t.TempDir()
	f, first, second := folder(dir), filepath.Join(dir, "sdb"), filepath.Join(dir, "sdc")
	if err := f.beginOSD(storedOSD, first); err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{"ready": "ready", "fsid": storedOSD, "whoami": "1"} {
		if err := f.write(filepath.Join(osdsDir, storedOSD, name), text); err != nil {
			t.Fatal(err)
		}
	}
	for _, test := range []struct {
		name, labelled  string
		listed          []string
		present, wanted bool
	}{
		{"where it was", first, []string{first, second}, true, true},
		{"after the names were swapped", second, []string{first, second}, true, true},
		{"no longer listed", second, []string{first}, true, false},
		{"replaced by an empty one", "", []string{first, second}, false, false},
	} {
		for _, disk := range []string{first, second} {
			contents := map[bool]string{true: labelStart + storedOSD + "\n"}[disk == test.labelled]
			if err := os.WriteFile(disk, []byte(contents), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		stores, err := f.osdStores(NodeSpec{Devices: test.listed})
		if err != nil || len(stores) != 1 || stores[0].present != test.present || stores[0].wanted != test.wanted {
			t.Fatalf("%s: %+v, %v", test.name, stores, err)
		}
		if link, _ := os.Readlink(f.path(stores[0].name, blockFile)); test.present && link != test.labelled {
			t.Errorf("%s: the OSD would open %s", test.name, link)
		}
	}
}
