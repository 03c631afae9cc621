package admin_test

import (
	"encoding/json"
	"errors"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/internal/admin"
	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func testSharedSetupAndDoctor(t *testing.T) {
	setup := []string{"setup", "--user=single", "--yes"}
	palisade(t, append(setup, "--filesystem=absent")...).want(badUsage, "allowed are "+lab.Filesystem)
	palisade(t, setup...).want(0, "create client.single").wantNo("filesystem")
	key := lab.Key{UserID: "single", UserKey: env.Run(t, "ceph", "auth", "get-key", "client.single")}
	asSingle := []string{"doctor", "--filesystem", lab.Filesystem, "--credentials-dir", credentials(t, key), "-o=json"}
	mend(t, palisade(t, asSingle...).want(unwell), "client.single cannot see any filesystem: it lacks mon 'allow r'", "--yes")

	var values admin.Values
	again := palisade(t, append(setup, "--filesystem", lab.Filesystem)...).want(0, "nothing to do")
	if err := yaml.UnmarshalStrict([]byte(again.stdout), &values); err != nil || values.Ceph.Filesystem != lab.Filesystem {
		t.Fatalf("the values are %+v: %v", values, err)
	}
	palisade(t, setup...).want(0, "nothing to do", "keeps its caps for filesystem "+lab.Filesystem)

	palisade(t, "doctor", "--user=single-node", "--filesystem", lab.Filesystem).
		want(0, "client.single-node can mount", "cannot remove a blocklist entry")

	// That one key serves a controller and a node, up to a fence.
	for _, driver := range []string{lab.Controller, node1} {
		usual, err := env.Key(driver)
		harness.Must(t, errors.Join(err, env.SetKey(driver, key)))
		t.Cleanup(func() { harness.Must(t, env.SetKey(driver, usual)) })
	}
	v := env.Create(t, harness.Claim{}.OnCephFS())
	pod := v.Attach(node1)
	pod.Fill(0)
	palisade(t, append(asSingle, "--this-node")...).want(0, "client.single can mount", "this machine can")
	harness.Must(t, v.Unpublish(node1))
	wantFenced(t, pod)

	gone := env.Create(t, harness.Claim{}.OnCephFS())
	env.Run(t, "ceph", "fs", "subvolume", "rm", lab.Filesystem, subvolumeName(gone), "csi")
	const orphan, ofCephCSI = "pvc-lost-0123456789ab", "csi-vol-eb57c472-ed58-4bfe-9f33-58c86c43bf01"
	for _, name := range []string{orphan, ofCephCSI} {
		env.Run(t, "ceph", "fs", "subvolume", "create", lab.Filesystem, name, "--group_name=csi")
	}
	palisade(t, "doctor").want(unwell, "1 failure", "subvolume "+gone.Image()+" was removed behind", orphan+" is named like",
		"has an active MDS", "module volumes serves", "client.palisade-node can mount",
		"client.palisade-controller can manage and fence").wantNo(ofCephCSI).wantNo("not marked for RBD")
	harness.Must(t, gone.Delete())

	_, err := env.NewKey(harness.Context(t), "half", lab.MonCaps+", allow r", lab.OSDCaps("rbd"), "mds", "allow *")
	harness.Must(t, err)
	mend(t, palisade(t, "doctor", "--user=half", "-o=json").want(unwell),
		"it lacks osd 'allow rw pool=shared-metadata namespace=csi', mgr 'allow rw'")
	palisade(t, "doctor", "--user=half").want(0, "client.half can manage and fence")
}

// classServer answers with a CephFS class as Rook has it, and with these Secrets of namespace "rook".
func classServer(t *testing.T, secrets map[string]lab.Key) string {
	t.Helper()
	parameters := map[string]string{"clusterID": "lab", "fsName": lab.Filesystem, "pool": lab.Filesystem + "-data"}
	for call, secret := range map[string]string{
		"provisioner": "provisioner", "controller-expand": "provisioner", "controller-publish": "provisioner",
		"node-stage": "node",
	} {
		parameters["csi.storage.k8s.io/"+call+"-secret-name"] = secret
		parameters["csi.storage.k8s.io/"+call+"-secret-namespace"] = "rook"
	}
	type object = map[string]any
	answers := object{
		"/api/v1/persistentvolumes": object{"apiVersion": "v1", "kind": "PersistentVolumeList"},
		"/apis/storage.k8s.io":      object{"preferredVersion": object{"groupVersion": "storage.k8s.io/v1"}},
		"/apis/storage.k8s.io/v1/storageclasses": object{"items": []object{
			{"metadata": object{"name": "files"}, "provisioner": "palisade.rbd.csi", "parameters": parameters},
		}},
	}
	for name, key := range secrets {
		answers["/api/v1/namespaces/rook/secrets/"+name] = corev1.Secret{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"},
			Data:     map[string][]byte{"adminID": []byte(key.UserID), "adminKey": []byte(key.UserKey)},
		}
	}
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if answers[r.URL.Path] == nil {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(answers[r.URL.Path])
	})
	return "--kubeconfig=" + kubeconfigFor(t, server)
}

func testRooksSecrets(t *testing.T) {
	provisioner, provisionerErr := env.NewKey(harness.Context(t), "csi-cephfs-provisioner",
		`allow r, allow command "osd blocklist"`, "allow rw tag cephfs metadata=*", "mgr", "allow rw", "mds", "allow *")
	node, nodeErr := env.NewKey(harness.Context(t), "csi-cephfs-node",
		"allow r", "allow rw tag cephfs *=*", "mgr", "allow rw", "mds", "allow rw")
	harness.Must(t, errors.Join(provisionerErr, nodeErr))

	palisade(t, "doctor", classServer(t, map[string]lab.Key{"provisioner": provisioner, "node": node}),
		"--user", provisioner.UserID+","+node.UserID).
		want(0, "of Secret rook/provisioner can manage and fence", "of Secret rook/node can mount").wantNo(node.UserKey)
	swapped := classServer(t, map[string]lab.Key{"provisioner": node, "node": provisioner})
	palisade(t, "doctor", swapped, "--credentials-dir", env.CredentialsDir(lab.Controller)).want(unwell,
		`it lacks mon 'allow command "osd blocklist"', mds 'allow *'`, "it lacks osd 'allow rw tag cephfs data=shared'")
}
