//go:build e2e

package e2e

import (
	"bytes"
	"encoding/base64"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// rendered returns what one of the chart's templates gives, document by document.
func rendered[T any](t *testing.T, template, arguments string) (objects []T) {
	t.Helper()
	command := append([]string{"template", "palisade", chart, "--show-only=templates/" + template}, strings.Fields(arguments)...)
	out, err := exec.Command(filepath.Join(cacheDir(t), "kubernetes", "bin", "helm"), command...).CombinedOutput()
	if err != nil {
		t.Fatalf("helm %s: %v: %s", command, err, out)
	}
	for document := range strings.SplitSeq(string(out), "\n---\n") {
		var object T
		must(t, yaml.Unmarshal([]byte(document), &object))
		objects = append(objects, object)
	}
	return objects
}

const renderedLab = "--set=lab.enabled=true,lab.node=n,lab.address=192.0.2.1"

func TestChartMountsOnlyTheNodesKeyOnNodes(t *testing.T) {
	const monitors = "--set=ceph.monitors={192.0.2.1:6789}"
	for arguments, want := range map[string][2]string{
		monitors:                                 {"palisade-ceph", "palisade-ceph"},
		monitors + ",ceph.nodeSecret=null":       {"palisade-ceph", "palisade-ceph"},
		monitors + ",ceph.nodeSecret=own":        {"palisade-ceph", "own"},
		three:                                    {"palisade-lab-key", "palisade-lab-node-key"},
		renderedLab:                              {"palisade-lab-key", "palisade-lab-node-key"},
		"--values=../../deploy/values/rook.yaml": {"rook-csi-rbd-provisioner,rook-csi-cephfs-provisioner", "rook-csi-rbd-node,rook-csi-cephfs-node"},
	} {
		for i, template := range []string{"controller.yaml", "node.yaml"} {
			var secrets []string
			// A Deployment has its pod where a DaemonSet has.
			for _, object := range rendered[appsv1.DaemonSet](t, template, arguments) {
				for _, volume := range object.Spec.Template.Spec.Volumes {
					if volume.Secret != nil {
						secrets = append(secrets, volume.Secret.SecretName)
					}
				}
			}
			if got := strings.Join(secrets, ","); got != want[i] {
				t.Errorf("with %s, %s mounts the Secrets %s, want %s", arguments, template, got, want[i])
			}
		}
	}
}

func TestChartMakesTheNodesLabKeyFromTheControllers(t *testing.T) {
	nodeKey := func(controllerKey []byte) []byte {
		arguments := renderedLab + ",lab.key=" + base64.StdEncoding.EncodeToString(controllerKey)
		secrets := rendered[corev1.Secret](t, "lab-keys.yaml", arguments)
		i := slices.IndexFunc(secrets, func(s corev1.Secret) bool { return s.Name == "palisade-lab-node-key" })
		if i < 0 || len(secrets[i].Data) != 2 {
			t.Fatal("the nodes have no Secret with only a user and a key")
		}
		key, err := base64.StdEncoding.Strict().DecodeString(string(secrets[i].Data["userKey"]))
		must(t, err)
		return key
	}
	for keyType, size := range map[byte]byte{1: 16, 2: 32} {
		header := []byte{keyType, 0, 0, 0, 0, 0, 0, 0, 0, 0, size, 0}
		one, other := slices.Concat(header, make([]byte, size)), slices.Concat(header, make([]byte, size-1), []byte{1})
		key := nodeKey(one)
		if !bytes.HasPrefix(key, header) || len(key) != len(one) || bytes.Equal(key, one) {
			t.Errorf("%x is not another key of the type of %x", key, one)
		}
		if !bytes.Equal(key, nodeKey(one)) || bytes.Equal(key, nodeKey(other)) {
			t.Errorf("the nodes' key of type %d does not change with the controller's, and only with it", keyType)
		}
	}
}

// askReadiness returns the whole answer of a node plugin's /readyz, asked from its node.
func askReadiness(node *cluster.Host, address, port string) (string, error) {
	return node.Run("bash", "-c", `exec 3<>/dev/tcp/$0/$1 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && cat <&3`, address, port)
}

// expectNodesHaveLessPower is for an install with the lab Ceph.
func (s *suite) expectNodesHaveLessPower(t *testing.T) {
	t.Helper()
	// The doctor's other checks do not count here: a lab Ceph that has no filesystem yet fails them.
	out, err := s.Kubectl("", "exec", "-n", system, "daemonset/palisade-node", "--", "palisade", "doctor", "--this-node")
	if !strings.Contains(out, "client.palisade-node can fence") || !strings.Contains(out, "cannot remove a blocklist entry") {
		t.Errorf("the nodes do not have a weaker key that works: %v\n%s", err, out)
	}
	node := s.nodes[1]
	if out, err := askReadiness(node, node.Address, "9819"); err != nil || !strings.Contains(out, " 200 ") {
		t.Errorf("%s is not ready on its own address: %v: %s", node.Name, err, out)
	}
	if out, err := askReadiness(node, "127.0.0.1", "9819"); err == nil {
		t.Errorf("%s also answers on another address: %s", node.Name, out)
	}
}
