//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	labDirectory = "/var/lib/palisade-lab"
	withLocal    = "--set=lab.local=true"
	// healthy lets pass two warnings that last for hours: of a slow write, which a busy machine can cause, and of the
	// service keys that Ceph 18 made.
	healthy = `Health: +healthy|Ceph says:(\n.*\((BLUESTORE_SLOW_OP_ALERT|AUTH_INSECURE_ROTATING_SERVICE_KEY_TYPE)\))+(\n\n|$)`
)

// A storageNode is an entry of lab.nodes.
type storageNode struct {
	Name    string   `json:"name"`
	Devices []string `json:"devices,omitempty"`
	Size    string   `json:"size,omitempty"`
	Retire  bool     `json:"retire,omitempty"`
}

func labNodes(nodes ...storageNode) string {
	text, _ := json.Marshal(nodes) // they have nothing that JSON lacks
	return "--set-json=lab.nodes=" + string(text)
}

func storagePod(node string) string { return "palisade-lab-ceph-" + node + "-0" }

// bundled is a suite whose lab Ceph has three nodes or more.
type bundled struct {
	*suite
	listed []storageNode
}

func newBundledSuite(t *testing.T) *bundled {
	ofController := []string{"palisade", "palisade-lab-ceph", "csi-provisioner", "csi-attacher", "csi-resizer"}
	b := &bundled{suite: newSuiteWith(t, ofController[:2], ofController, ofController)}
	b.cephPod = storagePod("node-1")
	b.listed = []storageNode{{Name: "node-1"}, {Name: "node-2", Devices: []string{b.newDisk(t)}}, {Name: "node-3", Size: "5G"}}
	return b
}

// Each step leaves three nodes with a healthy Ceph, so any can be left out but Install.
func TestBundledCeph(t *testing.T) {
	b := newBundledSuite(t)
	b.runSteps(t, []step{
		{"Install", b.install},
		{"LocalVolumes", b.localVolumes},
		{"SlowManager", b.slowManager},
		{"EachNodeKilled", b.eachNodeKilled},
		{"Drain", b.drainOneAtATime},
		{"Upgrade", b.upgradeUnderWriters},
		{"PowerLoss", b.powerLossInEachOrder},
		{"NearlyFull", b.nearlyFull},
		{"Disks", b.changeDisks},
		{"NodeLost", b.nodeLostWithItsDisk},
		{"Retire", b.retire},
		{"Reinstall", b.reinstall},
	}...)
}

func (b *bundled) install(t *testing.T) {
	_, err := b.Helm("install", "palisade", chart, withLab, labNodes(storageNode{Name: "node-1"}, storageNode{Name: "nod-2"}))
	expectFailure(t, err, "nothing was changed", "nod-2, which is not a node", "node-2")

	start := time.Now()
	b.helm(t, withLab, labNodes(b.listed...))
	b.writers = []writer{b.startWriter(t, claim{Name: "files"}, false)}
	b.report(t, "from helm install on three nodes to a pod writing", b.writers[0].awaitAck(t, start).at.Sub(start))
	b.expectCopies(t, "rbd", 3, 2)
	b.writers = append(b.writers, b.startWriter(t, claim{Name: "shared-files", Access: readWriteMany}, false))
	b.awaitWriters(t)
	b.awaitCleanCeph(t, "node-1", "node-2", "node-3")
	b.awaitHealthy(t)
	b.expectNodesHaveLessPower(t)
	b.expectPalisade(t, "doctor", true, "3 copies, and any one node may fail")
	b.reportMemory(t)
	// A manager logs this at each new session with a monitor.
	if log := b.kubectl(t, "logs", "-n", system, storagePod("node-2"), "--since=15s"); strings.Count(log, "unhandled message") > 2 {
		t.Errorf("the daemons keep leaving their monitors:\n%s", log)
	}
	_, err = b.changeValues("--set=lab.directory=/var/lib/other")
	expectFailure(t, err, "nothing was changed", "data is in "+labDirectory)
}

// reportMemory sums up the proportional set sizes of each node's Ceph, agent, plugins and sidecars.
func (b *bundled) reportMemory(t *testing.T) {
	for _, node := range b.nodes {
		out, err := node.Run("sh", "-c", `for p in /proc/[0-9]*; do
			case $(cat $p/comm) in ceph-* | palisade* | exe | csi-*) grep -h '^[PR]ss:' $p/smaps_rollup ;; esac
			done 2>/dev/null | awk '{sum[$1] += $2} END {print int(sum["Pss:"] / 1024), "MiB, or", int(sum["Rss:"] / 1024)}'`)
		must(t, err)
		b.figures = append(b.figures, fmt.Sprintf("Ceph and the driver on %s take %s with shared pages counted in each process", node.Name, out))
	}
}

func (s *suite) expectCopies(t *testing.T, pool string, size, minSize int) {
	t.Helper()
	settings := s.inLabCeph(t, "ceph", "osd", "pool", "get", pool, "all")
	if !strings.HasPrefix(settings, fmt.Sprintf("size: %d\nmin_size: %d\n", size, minSize)) {
		t.Fatalf("pool %s does not have %d copies, of which it needs %d:\n%s", pool, size, minSize, settings)
	}
}

// awaitCephStatus waits until "palisade ceph status" has all the patterns.
func (s *suite) awaitCephStatus(t *testing.T, patterns ...string) (status string) {
	t.Helper()
	eventually(t, func() (err error) {
		status, err = s.Kubectl("", "exec", "-n", system, "deployment/palisade-controller", "--request-timeout=10s", "--",
			"palisade", "ceph", "status")
		for _, pattern := range patterns {
			if err == nil && !regexp.MustCompile(pattern).MatchString(status) {
				err = fmt.Errorf("the status lacks %q:\n%s", pattern, status)
			}
		}
		if err != nil {
			time.Sleep(2 * time.Second)
		}
		return err
	})
	return status
}

// awaitCleanCeph waits until those nodes have three copies of everything, and one of them can be spared.
func (s *suite) awaitCleanCeph(t *testing.T, nodes ...string) {
	t.Helper()
	s.awaitCephStatus(t, healthy, fmt.Sprintf(`Copies: +3, on %d nodes: any one`, len(nodes)),
		`nothing is left to copy`, `NODE.*\n`+strings.Join(nodes, ` .*\n`)+` .*\n\n`)
	s.awaitKubectl(t, "wait", "-n", system, "pdb/palisade-lab-ceph", "--for=jsonpath={.status.disruptionsAllowed}=1")
}

// growCeph takes a lab Ceph of one node to three, under writers.
func (s *suite) growCeph(t *testing.T) {
	var imports errgroup.Group
	for _, node := range s.nodes[1:] {
		imports.Go(func() error { return node.Import("palisade-lab-ceph") })
	}
	s.awaitCephStatus(t, "Copies: +one copy: if a disk is lost")
	must(t, imports.Wait())
	// The node that has the data need not be the first.
	grown := labNodes(storageNode{Name: "node-2"}, storageNode{Name: "node-1"}, storageNode{Name: "node-3"})
	s.kubectl(t, "taint", "node", "node-1", "own:NoSchedule")
	_, err := s.changeValues(grown)
	expectFailure(t, err, "nothing was changed", "needs node-1, whose taint own")
	s.kubectl(t, "taint", "node", "node-1", "own-")

	calm, start := s.expectCalm(t), time.Now()
	_, err = s.changeValues(withLocal, grown)
	must(t, err)
	s.cephPod = storagePod("node-1")
	s.create(t, claim{Name: "local", Class: "palisade-local"}, pod{Name: "local", Claim: "local", Node: "node-1"})
	s.awaitCleanCeph(t, "node-1", "node-2", "node-3")
	s.report(t, "from one copy to three", time.Since(start))
	s.expectCopies(t, "rbd", 3, 2)
	s.expectCopies(t, "shared-data", 3, 2)
	s.awaitPod(t, "default", "local")
	s.expectLocalTo(t, "local", "node-1")
	s.awaitRollout(t)
	calm(t)
}

// storageNodeKilled leaves the node dead, and then uninstalls, which has to remove its taint.
func (s *suite) storageNodeKilled(t *testing.T) {
	_, victim := s.controllerNodes(t)
	s.gatherOn(t, victim)
	start := time.Now()
	must(t, victim.Kill())
	s.report(t, "failover after a node of the lab Ceph's three is killed", s.awaitFailover(t, victim, start).Sub(start))
	s.awaitEvent(t, "Node/"+victim.Name, "CephDaemonsMarkedDown")

	s.kubectl(t, "delete", "pods", "--selector=!writer", "--wait=false")
	s.scaleWriters(t, 0)
	must(t, s.uninstall())
	node, err := s.api.Nodes.Get(t.Context(), victim.Name)
	must(t, err)
	if tainted(node) {
		t.Errorf("%s is still tainted after the uninstall", victim.Name)
	}
}

// change upgrades the release to the listed nodes, and to more values.
func (b *bundled) change(t *testing.T, values ...string) {
	t.Helper()
	_, err := b.changeValues(append(values, labNodes(b.listed...))...)
	must(t, err)
}

func (b *bundled) awaitClean(t *testing.T) {
	t.Helper()
	var names []string
	for _, node := range b.listed {
		names = append(names, node.Name)
	}
	b.awaitCleanCeph(t, names...)
}

func (b *bundled) awaitSystemEvent(t *testing.T, reason, phrase string) {
	t.Helper()
	eventually(t, func() error {
		messages := b.kubectl(t, "get", "events", "-n", system, "--field-selector=reason="+reason, "-o", "jsonpath={..message}")
		if !strings.Contains(messages, phrase) {
			time.Sleep(time.Second)
			return fmt.Errorf("no Event %s has %q, only %q", reason, phrase, messages)
		}
		return nil
	})
}

func (b *bundled) nearlyFull(t *testing.T) {
	b.inLabCeph(t, "ceph", "osd", "set-nearfull-ratio", "0.001")
	b.awaitCephStatus(t, "Health: +nearly full", "OSD_NEARFULL")
	if b.metric(t, "controller", b.nodes[1], "palisade_ceph_nearly_full") != 1 {
		t.Error("the metric does not say that Ceph is nearly full")
	}
	b.awaitSystemEvent(t, "CephNearlyFull", "nearfull osd")
	b.inLabCeph(t, "ceph", "osd", "set-nearfull-ratio", "0.85")
	b.awaitClean(t)
}

// reinstall shows that the Secrets are made again from the nodes' folders, with the same keys.
func (b *bundled) reinstall(t *testing.T) {
	readKey := func() string {
		return b.awaitKubectl(t, "get", "-n", system, "secret/palisade-lab-node-key", "-o", "jsonpath={.data.userKey}")
	}
	key := readKey()
	b.clearOut(t)
	b.awaitKubectl(t, "wait", "-n", system, "--for=delete", "secret/palisade-lab-identity", "secret/palisade-lab-node-key")
	_, err := b.Helm("install", "palisade", chart, "--namespace", system, withLab)
	expectFailure(t, err, "nothing was changed", "take node-2 and node-3 out")

	start := time.Now()
	b.helm(t, withLab, labNodes(b.listed...))
	b.scaleWriters(t, 1)
	for _, w := range b.writers {
		w.awaitRestart(t, start)
	}
	if readKey() != key {
		t.Error("the nodes have another key than before")
	}
	b.awaitClean(t)
}

// newDisk returns an empty loop device of 20 GiB. The nodes share one kernel, so each of them sees it.
func (s *suite) newDisk(t *testing.T) string {
	t.Helper()
	file, err := os.CreateTemp(s.Dir, "disk")
	must(t, err)
	must(t, errors.Join(file.Truncate(20<<30), file.Close()))
	device, err := s.AttachDisk(file.Name())
	must(t, err)
	return device
}
