//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	withLab    = "--set=lab.enabled=true"
	labCephPod = "palisade-lab-ceph-0"
)

// install also shows that the chart does without the snapshot CRDs, and that the lab's class is the default.
func (s *suite) install(t *testing.T) {
	s.prefer(t, s.nodes[1])
	start := time.Now()
	s.helm(t, withLab)
	s.writers = []writer{
		s.startWriter(t, claim{Name: "files"}, false),
		// Kubernetes would start a second pod on this one at once. Only the fence keeps the first from writing on.
		s.startWriter(t, claim{Name: "shared-block", Block: true, Access: "ReadWriteMany"}, false),
	}
	s.report(t, "from helm install with the lab Ceph to a pod writing", s.writers[0].awaitAck(t, start).at.Sub(start))
	s.awaitWriters(t)
	s.awaitHealthy(t)
	s.expectNodesHaveLessPower(t)
}

// upgrade replaces every pod of the driver under the running writers, and gains the snapshotter on the way.
func (s *suite) upgrade(t *testing.T) {
	calm := s.expectCalm(t)
	before, err := s.api.Pods.In(system).List(t.Context())
	must(t, err)
	s.installSnapshotController(t)

	s.helm(t, withLab, "--set=log.format=json", withEncryption)
	s.awaitRollout(t)
	for _, old := range before {
		now, err := s.api.Pods.In(system).Get(t.Context(), old.Name)
		if kept := err == nil && now.UID == old.UID && ready(now); kept != (old.Name == labCephPod) {
			t.Errorf("pod %s: kept = %t, but an upgrade replaces every pod except the lab Ceph's", old.Name, kept)
		}
	}
	calm(t)
	s.otherDefaultSnapshotClass(t)
}

func (s *suite) installSnapshotController(t *testing.T) {
	t.Helper()
	s.kubectl(t, "create", "-f", filepath.Join(s.cache, "snapshot-crds"))
	s.awaitKubectl(t, "wait", "--for=condition=Established", "crd", "--all") // fails on a CRD that has no status yet
	s.kubectl(t, "create", "-f", "testdata/snapshot-controller.yaml")
}

func (s *suite) awaitRollout(t *testing.T) {
	t.Helper()
	s.kubectl(t, "rollout", "status", "-n", system, "daemonset/palisade-node", "deployment/palisade-controller")
	s.awaitHealthy(t)
}

func (s *suite) scaleWriters(t *testing.T, replicas int) {
	t.Helper()
	s.kubectl(t, "scale", "statefulsets", "--all", fmt.Sprint("--replicas=", replicas))
	s.awaitAttachments(t, replicas*len(s.writers))
}

func (s *suite) uninstall() error {
	_, err := s.Helm("uninstall", "palisade", "--namespace", system)
	return err
}

// awaitNothingLeft waits until no node has a process, a mount or a taint of the driver's.
func (s *suite) awaitNothingLeft(t *testing.T) {
	t.Helper()
	for _, node := range s.nodes {
		eventually(t, func() error {
			processes, err := node.Processes()
			for _, process := range processes {
				if program, _, _ := strings.Cut(process, " "); slices.Contains([]string{"palisade", "exe", "ceph-fuse", "ceph-mon", "ceph-osd"}, filepath.Base(program)) {
					return fmt.Errorf("%s still runs %q", node.Name, process)
				}
			}
			return err
		})
		s.awaitNoVolumeMounts(t, node)
		object, err := s.api.Nodes.Get(t.Context(), node.Name)
		must(t, err)
		if tainted(object) {
			t.Errorf("%s is still tainted", node.Name)
		}
	}
}

// clearOut stops the writers and uninstalls the chart, ready for another install.
func (s *suite) clearOut(t *testing.T) {
	t.Helper()
	s.scaleWriters(t, 0)
	must(t, s.uninstall())
	s.awaitNothingLeft(t)
	s.kubectl(t, "delete", "leases", "--all", "-n", system) // New sidecars would wait for these to run out.
}

func (s *suite) reinstall(t *testing.T) {
	if err := s.uninstall(); err == nil || !strings.Contains(err.Error(), "(claim default/files)") {
		t.Fatalf("uninstalling with volumes in use must fail and name them, but: %v", err)
	}
	s.awaitWriters(t)

	addedCapsKept := s.addLabCaps(t)
	s.clearOut(t)
	s.expectReinstallChecked(t)
	s.helm(t, withLab)
	s.scaleWriters(t, 1)
	s.awaitWriters(t)
	s.awaitHealthy(t)
	addedCapsKept(t)
}

// labCaps returns the grants of the driver's user, by service.
func (s *suite) labCaps(t *testing.T) map[string]string {
	t.Helper()
	var users []struct{ Caps map[string]string }
	must(t, json.Unmarshal([]byte(s.inLabCeph(t, "ceph", "auth", "get", "client.palisade", "--format=json")), &users))
	return users[0].Caps
}

// addLabCaps gives the driver's user more caps, as "palisade setup" does, and returns a check that it has them still.
func (s *suite) addLabCaps(t *testing.T) func(*testing.T) {
	t.Helper()
	caps := s.labCaps(t)
	caps["mon"] += `, allow command "df"`
	caps["osd"] += ", profile rbd pool=other"
	command := []string{"ceph", "auth", "caps", "client.palisade"}
	for service, grants := range caps {
		command = append(command, service, grants)
	}
	s.inLabCeph(t, command...)
	return func(t *testing.T) {
		t.Helper()
		s.awaitPod(t, system, labCephPod)
		after := s.labCaps(t)
		for service, grants := range caps {
			if !strings.HasPrefix(after[service], grants) {
				t.Errorf("the lab Ceph's start changed the driver's caps from\n%s\nto\n%s", caps, after)
			}
		}
	}
}
