package ceph

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing/record"
)

// An all-zero cephx key.
const zeroKey = "AQAAAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAAAA=="

func configWith(t *testing.T, files map[string]string) Config {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return Config{ClusterFile: filepath.Join(dir, "config.json"), CredentialsDir: dir}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	config := configWith(t, map[string]string{
		"config.json": "\uFEFF[\r\n" +
			`{"clusterID":" a ","monitors":["10.0.0.1:6789, 10.0.0.2","[v2:[fd00::1]:3300, v1:[fd00::1]:6789]","fd00::2"],"readAffinity":{"enabled":"true"}},` +
			"\r\n" + `{"clusterID":"b","monitors":["mon.example.org:3300"],"rbd":{"radosNamespace":"ns","mirrorDaemonCount":1}}]` + "\r\n",
		"userID": "\uFEFFclient.main\r\n", "userKey": zeroKey + "\n",
		"b/adminID": "other", "b/adminKey": zeroKey,
	})
	for id, want := range map[string]Login{
		"":  {Cluster{ID: "a", Monitors: []string{"10.0.0.1:6789", "10.0.0.2", "[v2:[fd00::1]:3300,v1:[fd00::1]:6789]", "[fd00::2]"}}, "main", zeroKey},
		"b": {Cluster{ID: "b", Monitors: []string{"mon.example.org:3300"}, Namespace: "ns"}, "other", zeroKey},
	} {
		if got, err := config.Login(id, nil); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("cluster %q gave %#v, %v, want %#v", id, got, err, want)
		}
	}
}

func TestABadClusterFileSaysWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		``:                                       "the form is",
		"[\n{},\n]":                              "line 3 is not JSON",
		`{}`:                                     "not a list",
		`[]`:                                     "no cluster",
		"[\x00]\x00":                             "UTF-8",
		`[{"clusterID":"a"}]`:                    "no monitors",
		`[{"clusterID":"a:b","monitors":["m"]}]`: "clusterID",
		`[{"clusterID":"a","monitors":["a=10.0.0.1"]}]`: "not an address",
		`[{"clusterID":"a","monitors":"m"}]`:            "the form is",
	} {
		if _, err := configWith(t, map[string]string{"config.json": text}).Clusters(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}

func TestAKeyDoesNotPrint(t *testing.T) {
	login := Login{User: "u", Key: zeroKey}
	var out strings.Builder
	fmt.Fprintf(&out, "%v %+v %#v %s", login, login, login, login.Key)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "key", login.Key)
	if strings.Contains(out.String(), zeroKey) {
		t.Errorf("the key shows in %s", out.String())
	}
}

func TestBlocklistInBothForms(t *testing.T) {
	const entries = `[{"addr":"10.0.0.2:0/1","until":"2020-01-01T00:00:00.000000+0000"},{"addr":"[fd00::2]:0/2","until":"2100-01-01T00:00:00.5-0800"}]`
	for _, reply := range []string{entries, `{"blocklist":` + entries + `,"range_blocklist":[]}`} {
		blocklist, err := parseBlocklist([]byte(reply))
		for address, want := range map[entity.Address]record.BlocklistStatus{
			"10.0.0.2:0/1": record.ListedBriefly, "[fd00::2]:0/2": record.ListedForYears, "10.0.0.2:0/3": record.Unlisted,
		} {
			if got := record.StatusIn(blocklist, address, time.Now()); err != nil || got != want {
				t.Errorf("%s is listed as %d (%v), want %d", address, got, err, want)
			}
		}
	}
}
