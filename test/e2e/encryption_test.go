//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/test/vault"
)

const (
	// vaultHost is the test's own address in the cluster's network.
	vaultHost      = "10.77.0.254"
	withEncryption = `--set-json=encryption={"secret": "passphrase", "kms": {"vault": {"encryptionKMSType": "vault-transit",
		"vaultAddress": "http://` + vaultHost + `:8200", "vaultTransitKey": "volumes", "vaultRole": "palisade"}}}`
	secretText = "for-no-eyes-but-the-pod's"
)

// writeSecretly runs a pod on a new claim of an encrypted class, and checks that Ceph cannot read what it writes.
func (s *suite) writeSecretly(t *testing.T, name, class string) {
	t.Helper()
	s.run(t, pod{Name: name, Claim: name, Node: "node-2"}, claim{Name: name, Class: class, Size: "32Mi"})
	s.shell(t, name, `echo "`+secretText+`" >/data/file; sync -f /data`)
	image := s.kubectl(t, "get", "pvc/"+name, "-o", "jsonpath={.spec.volumeName}")
	const search = `rbd export --no-progress "$0" - | grep -aoF -e '"luks2"' -e "$1" | sort -u`
	if found := strings.TrimSpace(s.inLabCeph(t, "sh", "-c", search, image, secretText)); found != `"luks2"` {
		t.Errorf("image %s should have a header and no plain text, but has %q", image, found)
	}
}

func (s *suite) moveSecretly(t *testing.T, name string) {
	t.Helper()
	s.kubectl(t, "delete", "pod", name)
	s.run(t, pod{Name: name, Claim: name, Node: "node-3"})
	s.expectOutput(t, name, "cat /data/file", secretText)
}

// passphrase uses the chart's encrypted class, and changes its passphrase under a pod as the docs say.
func (s *suite) passphrase(t *testing.T) {
	const first, second = "first-words-of-the-test", "second-words-of-the-test"
	const rotate = "--installation=" + system + " keys rotate --yes --secret " + system + "/passphrase"
	s.kubectl(t, "create", "secret", "generic", "passphrase", "-n", system, "--from-literal=encryptionPassphrase="+first)
	// This class has the same passphrase in a Secret of its own, which does not change.
	s.createManifest(t, `---
{apiVersion: v1, kind: Secret, metadata: {name: tenant}, stringData: {encryptionPassphrase: `+first+`}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: tenant}, provisioner: `+driverName+`,
  parameters: {clusterID: ceph, pool: rbd, encrypted: "true",
    csi.storage.k8s.io/node-stage-secret-name: tenant, csi.storage.k8s.io/node-stage-secret-namespace: default}}`)
	sideBySide(t, map[string]func(*testing.T){
		"ChartsClass":  func(t *testing.T) { s.writeSecretly(t, "encrypted", "palisade-encrypted") },
		"TenantsClass": func(t *testing.T) { s.writeSecretly(t, "tenant", "tenant") },
		// It ends first, as a rotation cannot tell whose a volume is while that is between two PVs.
		"AdoptEncrypted": s.adoptEncrypted,
	})

	set := func(entries string) {
		s.kubectl(t, "patch", "secret/passphrase", "-n", system, "-p", "{"+entries+"}")
	}
	set(fmt.Sprintf(`"stringData": {"encryptionPassphrase": %q}`, second))
	s.expectPlugin(t, "", rotate, 4, "previousEncryptionPassphrase")
	set(fmt.Sprintf(`"stringData": {"previousEncryptionPassphrase": %q}`, first))
	s.expectPlugin(t, "", rotate, 0, "default/encrypted")
	s.expectPlugin(t, "", rotate, 0, "nothing to do")
	set(`"data": {"previousEncryptionPassphrase": null}`)
	sideBySide(t, map[string]func(*testing.T){
		"NewPassphrase": func(t *testing.T) { s.moveSecretly(t, "encrypted") },
		"OldPassphrase": func(t *testing.T) { s.moveSecretly(t, "tenant") },
	})

	logs := s.kubectl(t, "logs", "-n", system, "--all-containers", "--tail=-1", "--ignore-errors", "-l", "app.kubernetes.io/instance=palisade")
	if told := logs + s.kubectl(t, "get", "events", "-A"); strings.Contains(told, first) || strings.Contains(told, second) {
		t.Error("a passphrase is in a log or an Event")
	}
}

// vault has the nodes and the controller log in with their service accounts, and so needs no Secret.
func (s *suite) vault(t *testing.T) {
	must(t, s.RouteToPods())
	server := vault.Start(t, func(ctx context.Context, argv ...string) *exec.Cmd {
		return exec.CommandContext(ctx, argv[0], argv[1:]...)
	}, vaultHost)
	s.kubectl(t, "create", "serviceaccount", "vault")
	s.kubectl(t, "create", "clusterrolebinding", "vault", "--clusterrole=system:auth-delegator", "--serviceaccount=default:vault")
	server.Run("auth", "enable", "kubernetes")
	server.Run("write", "auth/kubernetes/config", "kubernetes_host=https://"+s.ControlPlane.Address+":6443",
		"kubernetes_ca_cert="+s.kubectl(t, "get", "configmap/kube-root-ca.crt", "-o", `jsonpath={.data.ca\.crt}`),
		"token_reviewer_jwt="+s.kubectl(t, "create", "token", "vault"))
	server.Run("write", "auth/kubernetes/role/palisade", "policies=volumes", "bound_service_account_namespaces="+system,
		"bound_service_account_names=palisade-node,palisade-controller")

	s.createManifest(t, `{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: vault}, provisioner: `+driverName+`,
		parameters: {clusterID: ceph, pool: rbd, encrypted: "true", encryptionKMSID: vault}}`)
	s.writeSecretly(t, "vaulted", "vault")
	// Its node would get no passphrase.
	s.awaitKubectl(t, "get", "secret/passphrase", "-n", system)
	for _, named := range []string{"", " default/vaulted"} {
		s.expectPalisade(t, "keys rotate --yes --from-kms=vault --to-kms=default --secret "+system+"/passphrase"+named, false,
			"does not name")
	}
	server.Run("write", "-f", "transit/keys/volumes/rotate")
	s.expectPalisade(t, "keys rotate --yes --from-kms=vault", true, "default/vaulted")
	server.Run("write", "transit/keys/volumes/config", "min_decryption_version=2")
	s.moveSecretly(t, "vaulted")
}

// adoptEncrypted moves a volume that ceph-csi encrypted with a plain Secret there, back and there again.
func (s *suite) adoptEncrypted(t *testing.T) {
	const passphrase = "words-of-ceph-csi"
	disk := filepath.Join(t.TempDir(), "disk")
	must(t, os.WriteFile(disk, append([]byte(ext4Disk(t)), make([]byte, 32<<20)...), 0o600))
	encrypt := exec.Command("/sbin/cryptsetup", "reencrypt", "--encrypt", "--batch-mode", "--disable-locks", "--key-file=-",
		"--force-offline-reencrypt", "--reduce-device-size=32M", "--pbkdf-memory=32768", "--pbkdf-force-iterations=4", disk)
	encrypt.Stdin, encrypt.Stderr = strings.NewReader(passphrase), t.Output()
	must(t, encrypt.Run())
	contents, err := os.ReadFile(disk)
	must(t, err)

	c := oldClaim{Name: "old-secret", Cluster: "ceph", Pool: "rbd"}
	c.Handle = s.layOut(t, c, string(contents[:32<<20]), "volume", "pv-old-secret", "layering")
	s.inLabCeph(t, "rbd", "image-meta", "set", c.image(), "rbd.csi.ceph.com/encrypted", "encrypted")
	original := s.bind(t, c)
	s.kubectl(t, "create", "secret", "generic", "old-words", "--from-literal=encryptionPassphrase="+passphrase)

	const adopt = "adopt default/old-secret --secret default/old-words"
	s.expectPalisade(t, adopt, true, "moved", driverName)
	s.expectPalisade(t, "adopt default/old-secret --undo", true, "moved", rookDriver)
	s.expectPV(t, c, original)
	s.expectPalisade(t, adopt, true, "moved")
	s.run(t, pod{Name: c.Name, Claim: c.Name})
	s.expectOutput(t, c.Name, "cat /data/file", inheritance)
}
