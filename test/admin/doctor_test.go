package admin_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

// mend runs the fix that the doctor gave for a finding.
func mend(t *testing.T, examination result, phrase string, flags ...string) {
	t.Helper()
	var doctor struct{ Findings []admin.Finding }
	harness.Must(t, json.Unmarshal([]byte(examination.stdout), &doctor))
	i := slices.IndexFunc(doctor.Findings, func(f admin.Finding) bool { return f.Level == admin.Failure && strings.Contains(f.Message, phrase) })
	if i < 0 {
		t.Fatalf("the doctor found no failure that says %q", phrase)
	}
	env.Run(t, "sh", "-c", doctor.Findings[i].Fix+" "+strings.Join(flags, " "))
}

func TestDoctor(t *testing.T) {
	renamed, damaged := blockVolume(t), blockVolume(t)
	pod := damaged.Attach(node1)
	palisade(t, "doctor", "--this-node").want(0, "client.palisade-node can fence", "keeps one copy", "heartbeats come from 2 nodes",
		env.Options.Mounter+" is the data path of 2 nodes", "this machine has cryptsetup, e2fsck", "Ceph agrees with the records").wantNo("cephfs").wantNo("ceph-fuse")

	weak, err := env.NewKey(harness.Context(t), "weak", "profile rbd", lab.OSDCaps("rbd"))
	harness.Must(t, err)
	env.Run(t, "rbd", "rename", renamed.Image(), "rbd/renamed")
	rec := encode(t, damaged.Record())
	setRecord(t, damaged, `{"format":99}`)
	palisade(t, "who", imageName(damaged)).want(0, "RecordUnreadable", "upgrade")
	palisade(t, "release", imageName(damaged), "--yes").want(refused, "format 99")
	pod.Fill(0)

	sick := palisade(t, "doctor", "--user=weak", "--pool=rbd-a,absent", "-o=json").want(unwell, "format 99", "pool absent does not exist").wantNo(weak.UserKey)
	asWeak := []string{"doctor", "--pool=rbd-a", "--credentials-dir", credentials(t, weak)}
	palisade(t, asWeak...).want(unwell, "client.weak cannot change the blocklist, or write to pool rbd-a", "ceph auth caps client.weak")
	mend(t, sick, "client.weak cannot")
	mend(t, sick, "was renamed")
	setRecord(t, damaged, rec)
	palisade(t, asWeak...).want(0, "client.weak can fence, and write to rbd, rbd-a")
}

func TestSetup(t *testing.T) {
	t.Parallel()
	dir, workstation := t.TempDir(), call{workstation: true}
	secretFile := filepath.Join(dir, "secret.yaml")
	setup := []string{"setup", "--pool=fresh", "--user=fresh", "--secret-file", secretFile}
	workstation.run(t, append(setup, "--dry-run")...).want(0, "create pool fresh", "create client.fresh")
	if strings.Contains(env.Run(t, "ceph", "osd", "pool", "ls"), "fresh") {
		t.Fatal("the dry run made the pool")
	}
	palisade(t, append(setup, "--yes", "--credentials-dir", env.CredentialsDir(lab.Controller))...).want(denied, "administrator")

	made := workstation.run(t, append(setup, "--yes")...).want(0)
	var values admin.Values
	manifest, err := os.ReadFile(secretFile)
	harness.Must(t, err)
	harness.Must(t, yaml.UnmarshalStrict([]byte(made.stdout), &values))
	keys := map[string]lab.Key{}
	for document := range strings.SplitSeq(string(manifest), "---\n") {
		var secret corev1.Secret
		harness.Must(t, yaml.UnmarshalStrict([]byte(document), &secret))
		keys[secret.Name] = lab.Key{UserID: secret.StringData["userID"], UserKey: secret.StringData["userKey"]}
		made.wantNo(secret.StringData["userKey"])
	}
	key, nodeKey := keys[values.Ceph.Secret], keys[values.Ceph.NodeSecret]
	if key.UserID != "fresh" || nodeKey.UserID != "fresh-node" {
		t.Fatalf("the values name the Secrets of %q and %q", key.UserID, nodeKey.UserID)
	}
	workstation.run(t, append(setup, "--yes")...).want(refused, "not overwritten")
	workstation.run(t, setup[:3]...).want(0, "nothing to do", "pool: fresh", "--set ceph.nodeSecret").wantNo("nodeSecret:")

	// A driver with nothing but what setup printed can make a volume, and a node can stage it.
	clusterFile := fmt.Sprintf(`[{"clusterID":%q,"monitors":[%q]}]`, values.Ceph.ClusterID, strings.Join(values.Ceph.Monitors, ","))
	args := []string{"--cluster-file=" + readableByAll(t, clusterFile), "--state-pool=" + values.Ceph.Pool, "--http-address="}
	env.Extra(t, lab.Driver{Name: "fresh", Key: key, Args: args})
	env.Extra(t, lab.Driver{Name: "fresh-node", Node: true, Key: nodeKey, Args: args})
	v := env.Create(t, harness.Claim{
		Controller: "fresh", Capability: harness.Block(harness.RWO), Parameters: map[string]string{"pool": values.Ceph.Pool},
	})
	v.Attach("fresh-node").Detach()
	workstation.run(t, "who", v.Image(), "--state-pool=fresh").want(0, v.ID())

	workstation.run(t, "setup", "--pool=rbd-b", "--user=fresh", "--yes").want(0, "extend the caps")
	for user, monCaps := range map[string]string{key.UserID: lab.MonCaps, nodeKey.UserID: lab.NodeMonCaps} {
		caps := harness.Query[[]struct{ Caps map[string]string }](t, env, "ceph", "auth", "get", "client."+user)[0].Caps
		if len(caps) != 2 || caps["mon"] != monCaps || caps["osd"] != lab.OSDCaps("fresh", "rbd-b") {
			t.Fatalf("the caps of %s are %v", user, caps)
		}
	}
}

// podServer answers with a controller's pod and a node plugin's, which mount those Secrets.
func podServer(t *testing.T, controllerSecret, nodeSecret string) string {
	t.Helper()
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/api/v1/persistentvolumes" {
			_, _ = fmt.Fprint(w, `{"apiVersion": "v1", "kind": "PersistentVolumeList"}`)
			return
		}
		if r.URL.Path != "/api/v1/pods" {
			http.NotFound(w, r)
			return
		}
		secret := controllerSecret
		if strings.HasSuffix(r.URL.Query().Get("labelSelector"), "=node") {
			secret = nodeSecret
		}
		_, _ = fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": {"namespace": "system"}, "spec": {
			"containers": [{"env": [{"name": "PALISADE_DRIVER_NAME", "value": "palisade.rbd.csi"}]}],
			"volumes": [{"name": "credentials", "secret": {"secretName": %q}}]}}]}`, secret)
	})
	return "--kubeconfig=" + kubeconfigFor(t, server)
}

func TestDoctorWarnsOfANodeKeyThatCanLiftAFence(t *testing.T) {
	const warning = "so a node can lift its own fence"
	palisade(t, "doctor", "--this-node", "--credentials-dir", env.CredentialsDir(node1)).want(0, "cannot remove a blocklist entry").wantNo(warning)
	palisade(t, "doctor", "--this-node", "--credentials-dir", env.CredentialsDir(lab.Controller)).want(0, warning)
	palisade(t, "doctor", "--credentials-dir", env.CredentialsDir(node1)).want(unwell, "if it is only for nodes")
	palisade(t, "doctor", "--node-user", lab.ControllerUser).want(0, warning)
	palisade(t, "doctor", podServer(t, "one", "one")).want(0, "the controller's Secret system/one", warning)
	palisade(t, "doctor", podServer(t, "one", "other")).want(0).wantNo(warning)
}

// readableByAll returns a file that a controller, which runs as nobody, can read.
func readableByAll(t *testing.T, text string) string {
	t.Helper()
	path := writeFile(t, os.TempDir(), harness.Name("palisade-cluster"), text)
	t.Cleanup(func() { _ = os.Remove(path) })
	harness.Must(t, os.Chmod(path, 0o644))
	return path
}
