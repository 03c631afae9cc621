//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/volume"
)

// changeValues upgrades the release with the values that it has, and these.
func (s *suite) changeValues(arguments ...string) (string, error) {
	upgrade := []string{"upgrade", "palisade", chart, "--namespace", system, "--reuse-values"}
	return s.Helm(append(upgrade, arguments...)...)
}

func expectFailure(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Fatalf("want a failure that says %q, got: %v", phrase, err)
		}
	}
}

// fixedValues tries to change what the writers' volumes depend on, and expects refusals that touch nothing.
func (s *suite) fixedValues(t *testing.T) {
	state := func() string {
		return s.kubectl(t, "get", "-n", system, "daemonsets,deployments,storageclasses,secrets", "-o",
			"custom-columns=NAME:.metadata.name,UID:.metadata.uid,GENERATION:.metadata.generation")
	}
	// The first chart kept no such record, so the running plugin has to be enough.
	s.kubectl(t, "delete", "-n", system, "configmap/palisade-identity")
	before := state()
	const deleteClasses = "kubectl delete storageclass palisade palisade-encrypted palisade-exclusive"
	for values, want := range map[string]string{
		"ceph.pool=other":                             "--set-string ceph.statePool=rbd",
		"ceph.statePool=other":                        `ceph.statePool from "rbd" to "other"`,
		"ceph.statePool=other,ceph.moveStateFrom=old": `ceph.statePool from "rbd" to "other"`,
		"ceph.clusterID=other":                        `ceph.clusterID from "ceph" to "other"`,
		"driverName=other":                            `driverName from "palisade.rbd.csi" to "other"`,
		"instance=other":                              `instance from "" to "other"`,
		"lab.enabled=false,ceph.monitors={192.0.2.1}": "--set lab.enabled=true",
		"ceph.pool=other,ceph.statePool=rbd":          deleteClasses,
		"storageClasses.parameters.retainFor=1h":      deleteClasses,
		"storageClasses.reclaimPolicy=Retain":         deleteClasses,
	} {
		_, err := s.changeValues("--set=" + values)
		expectFailure(t, err, "nothing was changed", want)
	}
	if after := state(); after != before {
		t.Fatalf("refused upgrades changed\n%s\nto\n%s", before, after)
	}
	_, err := s.changeValues("--set=ceph.statePool=other,ceph.moveStateFrom=rbd", "--dry-run=server")
	must(t, err)

	// The way that the refusals name gives the classes another pool, and leaves the driver alone.
	const generation = "jsonpath={.metadata.generation}"
	plugins := s.kubectl(t, "get", "-n", system, "daemonset/palisade-node", "-o", generation)
	for _, pool := range []string{"other", "rbd"} {
		s.kubectl(t, strings.Fields(deleteClasses)[1:]...)
		s.helm(t, withLab, "--reuse-values", "--set=ceph.statePool=rbd,ceph.pool="+pool)
		if got := s.kubectl(t, "get", "storageclass/palisade", "-o", "jsonpath={.parameters.pool}"); got != pool {
			t.Errorf("the class has the pool %s, not %s", got, pool)
		}
	}
	if s.kubectl(t, "get", "-n", system, "daemonset/palisade-node", "-o", generation) != plugins {
		t.Error("another pool for the classes changed the node plugin")
	}
}

// expectReinstallChecked runs between an uninstall and the next install, while there are PVs.
func (s *suite) expectReinstallChecked(t *testing.T) {
	_, err := s.Helm("install", "palisade", chart, "--namespace", system, "--values", "testdata/values.yaml",
		withLab, "--set=ceph.pool=other")
	expectFailure(t, err, "nothing was changed", "--set-string ceph.statePool=rbd")
}

const testPods = "--selector=" + componentLabel + "=test"

// runHelmTest returns the test's log and Helm's error, and expects that the test left nothing but its own pod.
func (s *suite) runHelmTest(t *testing.T, release string) (string, error) {
	t.Helper()
	out, testErr := s.Helm("test", release, "--namespace", system, "--logs")
	_, log, _ := strings.Cut(out, "POD LOGS: ")
	t.Log(log)
	const kinds = "pods,pvc,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,storageclasses"
	ownPod := s.kubectl(t, "get", "pods", "-n", system, testPods, "-o", "name")
	for name := range strings.FieldsSeq(s.kubectl(t, "get", "-n", system, kinds, "-o", "name")) {
		if strings.Contains(name, release+"-test-") && name != ownPod {
			t.Errorf("helm test left %s", name)
		}
	}
	if claims := s.kubectl(t, "get", "pv", "-o", "jsonpath={..claimRef.name}"); strings.Contains(claims, "-test") {
		t.Errorf("helm test left a PV: there are those of %s", claims)
	}
	return log, testErr
}

var nodesOfHelmTest = regexp.MustCompile(`(?s)wrote to a new volume on node (\S+).*read the same data on node (\S+)`)

// helmTest runs "helm test" in a namespace that enforces the restricted Pod Security Standard.
func (s *suite) helmTest(t *testing.T) {
	const enforce = "pod-security.kubernetes.io/enforce"
	s.kubectl(t, "label", "namespace", system, enforce+"=restricted")
	defer s.kubectl(t, "label", "namespace", system, enforce+"-")
	expectSuccess := func(moved bool) {
		t.Helper()
		log, err := s.runHelmTest(t, "palisade")
		must(t, err)
		if nodes := nodesOfHelmTest.FindStringSubmatch(log); nodes == nil || (nodes[1] != nodes[2]) != moved {
			t.Errorf("want a volume that moved = %t, but the log is:\n%s", moved, log)
		}
	}
	// These are a user's, and deleting them afterwards shows that the test has not.
	s.createManifest(t, `
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: palisade-test}, provisioner: example.com/none}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: palisade-test, namespace: `+system+`},
 spec: {storageClassName: "", accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Ti}}}}`)
	expectSuccess(true)
	s.kubectl(t, "delete", "-n", system, "storageclass/palisade-test", "pvc/palisade-test")

	// One node, and no class of the chart's.
	s.helm(t, "--reuse-values", "--set=storageClasses.enabled=false,storageClasses.reclaimPolicy=Retain")
	s.kubectl(t, "cordon", "node-2", "node-3")
	expectSuccess(false)
	s.kubectl(t, "uncordon", "node-2", "node-3")

	s.helm(t, "--reuse-values", "--set=storageClasses.parameters.pool=missing")
	_, err := s.runHelmTest(t, "palisade")
	expectFailure(t, err, "writing to a new volume failed", "ProvisioningFailed", "missing")

	s.kubectl(t, "delete", "-n", system, "pods", testPods)
	s.helm(t, "--reuse-values", "--set=storageClasses.enabled=true,storageClasses.reclaimPolicy=Delete",
		"--set=storageClasses.parameters.pool=rbd")
}

// wrongKubeletDir installs a second node plugin on node-1, with folders that are not the kubelet's.
func (s *suite) wrongKubeletDir(t *testing.T) {
	const release = "palisade-elsewhere"
	install := func(values string) {
		t.Helper()
		_, err := s.Helm("upgrade", "--install", release, chart, "--namespace", system,
			"--values", "testdata/values.yaml",
			"--set=driverName=elsewhere.csi,instance=elsewhere,storageClasses.enabled=false,snapshots.enabled=false",
			"--set=ceph.configMap.name=palisade-cluster,ceph.secret=palisade-lab-key,test.timeoutSeconds=8",
			`--set=node.httpPort=9821,node.nodeSelector.kubernetes\.io/hostname=node-1`,
			"--set=controller.replicas=1,controller.nodeSelector.e2e/controller=nowhere",
			"--set=node.extraArgs=null,"+values)
		must(t, err)
	}
	awaitReason := func(want string) {
		t.Helper()
		eventually(t, func() error {
			out, err := askReadiness(s.nodes[0], s.nodes[0].Address, "9821")
			if err == nil && (!strings.Contains(out, " 503 ") || !strings.Contains(out, want)) {
				return fmt.Errorf("/readyz does not fail with %q: %s", want, out)
			}
			return err
		})
	}

	// As on k0s: the folder is there, and the kubelet never looks at it.
	must(t, os.MkdirAll(s.nodes[0].Path("/var/lib/unused/plugins_registry"), 0o755))
	install("node.kubeletDir=/var/lib/unused")
	awaitReason("/var/lib/unused")
	_, err := s.runHelmTest(t, release)
	expectFailure(t, err, "the driver is not ready", "on node node-1", "node.kubeletDir")

	// As on MicroK8s: a link, by which the kubelet finds the plugin, and then sends it paths that it cannot see.
	must(t, os.Symlink("kubelet", s.nodes[0].Path("/var/lib/link")))
	install("node.kubeletDir=/var/lib/link")
	awaitReason("/var/lib/kubelet")

	// The advice cures it. This also shows that an upgrade can change seLinuxMount, on nodes without SELinux too.
	install("node.kubeletDir=/var/lib/kubelet,node.selinux=true")
	s.kubectl(t, "rollout", "status", "-n", system, "daemonset/"+release+"-node", "--timeout="+patience.String())
	if got := s.kubectl(t, "get", "csidriver/elsewhere.csi", "-o", "jsonpath={.spec.seLinuxMount}"); got != "true" {
		t.Errorf("seLinuxMount is %s", got)
	}

	_, err = s.Helm("uninstall", release, "--namespace", system, "--no-hooks")
	must(t, err)
	s.kubectl(t, "delete", "-n", system, "pods,configmaps", "--selector=app.kubernetes.io/instance="+release)
	eventually(t, func() error {
		_, err := s.palisade("forget", volume.NodeID("node-1", "elsewhere"), "--yes")
		return err
	})
}
