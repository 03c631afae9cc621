//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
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

// expectLocalTo checks that a claim's PV is pinned to the node, and that its pool has only that node's OSDs.
func (s *suite) expectLocalTo(t *testing.T, claimName, node string) {
	t.Helper()
	pv, err := s.api.Volumes.Get(t.Context(), s.kubectl(t, "get", "pvc/"+claimName, "-o", "jsonpath={.spec.volumeName}"))
	must(t, err)
	terms, pool := pv.Spec.NodeAffinity.Required.NodeSelectorTerms, pv.Spec.CSI.VolumeAttributes["pool"]
	if len(terms) != 1 || !slices.Equal(terms[0].MatchExpressions[0].Values, []string{node}) || pool != "local-"+node {
		t.Fatalf("the volume of %s is in pool %q with the affinity %v, and not local to %s", claimName, pool, terms, node)
	}
	own := strings.Fields(s.inLabCeph(t, "ceph", "osd", "ls-tree", node))
	var listing struct {
		Groups []struct{ Acting []int } `json:"pg_stats"`
	}
	must(t, json.Unmarshal([]byte(s.inLabCeph(t, "ceph", "pg", "ls-by-pool", pool, "--format=json")), &listing))
	for _, group := range listing.Groups {
		if len(group.Acting) != 1 || !slices.Contains(own, strconv.Itoa(group.Acting[0])) {
			t.Fatalf("pool %s has data on the OSDs %v, and %s has %v", pool, group.Acting, node, own)
		}
	}
	if len(listing.Groups) == 0 {
		t.Fatalf("pool %s has no placement group", pool)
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

func (b *bundled) localVolumes(t *testing.T) {
	b.change(t, withLocal)
	b.awaitRollout(t)
	// Both would rather run on node-3, which has room only for the small one.
	b.prefer(t, b.nodes[2])
	eventually(t, func() error {
		known := b.kubectl(t, "get", "csistoragecapacities", "-n", system, "-o",
			`jsonpath={.items[?(@.storageClassName=="palisade-local")].capacity}`)
		if sizes := strings.Fields(known); len(sizes) != 3 || slices.Contains(sizes, "0") {
			return fmt.Errorf("the scheduler knows of the room %q", sizes)
		}
		return nil
	})
	start := time.Now()
	small := b.startWriter(t, claim{Name: "small", Class: "palisade-local"}, false)
	large := b.startWriter(t, claim{Name: "large", Class: "palisade-local", Size: "30Gi"}, false)
	small.awaitAckOn(t, b.nodes[2], start)
	large.awaitAckOn(t, b.nodes[0], start)
	b.expectLocalTo(t, small.Name, "node-3")
	b.expectLocalTo(t, large.Name, "node-1")

	b.prefer(t, b.nodes[1])
	start = time.Now()
	b.kubectl(t, "delete", "pod/"+small.pod(), "pod/"+large.pod())
	for w, node := range map[writer]*cluster.Host{small: b.nodes[2], large: b.nodes[0]} {
		w.awaitAckOn(t, node, w.awaitRestart(t, start))
	}

	// In older releases of Ceph, a pool of one copy never served again once its read lease had run out.
	b.freezeBriefly(t, "ceph-osd")
	large.awaitAck(t, time.Now().Add(time.Second))
	b.removeWriters(t, small, large)
}

// freezeBriefly stops a daemon of cephPod for longer than a lease or a call lasts.
func (b *bundled) freezeBriefly(t *testing.T, daemon string) {
	t.Helper()
	const signal = `for p in /proc/[0-9]*; do [[ $(<$p/comm) != "$0" ]] || kill -$1 ${p#/proc/}; done`
	b.inLabCeph(t, "bash", "-c", signal, daemon, "STOP")
	time.Sleep(10 * time.Second)
	b.inLabCeph(t, "bash", "-c", signal, daemon, "CONT")
}

// slowManager has the manager answer questions that the agents have given up on.
func (b *bundled) slowManager(t *testing.T) {
	b.activateOn(t, b.nodes[0])
	b.awaitClean(t)
	b.freezeBriefly(t, "ceph-mgr")
	time.Sleep(longWait)
	b.awaitClean(t)
	b.expectNoAgentCrashed(t)
}

// expectNoAgentCrashed lets pass a container whose node was killed, as that ends for an unknown reason.
func (b *bundled) expectNoAgentCrashed(t *testing.T) {
	t.Helper()
	pods, err := b.api.Pods.In(system).Labelled(componentLabel + "=lab-ceph").List(t.Context())
	must(t, err)
	for _, p := range pods {
		for _, container := range p.Status.ContainerStatuses {
			if last := container.LastTerminationState.Terminated; last != nil && last.Reason == "Error" {
				t.Errorf("the agent in %s ended with the code %d", p.Name, last.ExitCode)
			}
		}
	}
}

func (b *bundled) eachNodeKilled(t *testing.T) {
	for i, victim := range b.nodes {
		if !t.Run(victim.Name, func(t *testing.T) { b.killNode(t, victim, b.nodes[(i+1)%len(b.nodes)]) }) {
			t.FailNow()
		}
	}
	b.expectNoAgentCrashed(t)
	b.awaitSystemEvent(t, "CephDegraded", "osds down")
	b.awaitSystemEvent(t, "CephRecovered", "all its daemons")
}

// killNode gives the victim the writers, and the active manager and MDS. Two more writers stay on the survivor.
func (b *bundled) killNode(t *testing.T, victim, survivor *cluster.Host) {
	b.activateOn(t, victim)
	b.gatherOn(t, victim)
	start, journals := time.Now(), filepath.Join(b.Dir, "journals")
	block := writer{Name: "block-beside-" + victim.Name, Node: survivor.Name, Journals: journals}
	shared := writer{Name: "shared-beside-" + victim.Name, Claim: "shared-files", Node: survivor.Name, Journals: journals}
	b.create(t, claim{Name: block.Name, Lasting: true}, block, shared)
	block.awaitAck(t, start)
	shared.awaitAck(t, start)
	b.awaitClean(t)

	start = time.Now()
	must(t, victim.Kill())
	for _, w := range b.writers {
		b.report(t, w.Name+" writes again after "+victim.Name+" is killed", w.awaitMove(t, victim, start).Sub(start))
	}
	// Ceph itself would wait for up to a minute after an election.
	logs := b.kubectl(t, "logs", "-n", system, b.kubectl(t, "get", "pods", "-n", system, "--selector="+componentLabel+"=controller",
		"--field-selector=spec.nodeName!="+victim.Name, "-o=jsonpath={.items[0].metadata.name}"))
	if strings.Contains(logs, "could not have standbys take over") {
		t.Errorf("the controller could not fail the manager or the MDS:\n%s", logs)
	}
	for _, w := range []writer{block, shared} {
		w.awaitAck(t, time.Now())
		w.expectUndisturbed(t, start)
		b.report(t, "the longest stall of "+w.Name, w.longestStall(t, start))
	}
	b.awaitCephStatus(t, `Health: +(degraded|stalled)`, victim.Name+` +down +0 of 1 up`)
	if victim == b.nodes[0] && b.metric(t, "controller", survivor, "palisade_ceph_degraded") != 1 {
		t.Error("the metric does not say that Ceph is degraded")
	}

	start = time.Now()
	must(t, victim.Boot())
	b.awaitClean(t)
	b.report(t, "from the boot of "+victim.Name+" to a clean Ceph", time.Since(start))
	b.kubectl(t, "delete", "statefulset/"+shared.Name, "--wait=false")
	b.removeWriters(t, block)
	b.awaitReturn(t, victim)
}

// longestStall is the longest time without a record since then.
func (w writer) longestStall(t *testing.T, since time.Time) (longest time.Duration) {
	t.Helper()
	for _, e := range w.journal(t) {
		if e.event == "ack" && e.at.After(since) {
			longest, since = max(longest, e.at.Sub(since)), e.at
		}
	}
	return longest
}

// activateOn gives the node the active manager and MDS.
func (b *bundled) activateOn(t *testing.T, node *cluster.Host) {
	t.Helper()
	id := "on-" + node.Name
	b.inLabCeph(t, "ceph", "config", "set", "mds."+id, "mds_join_fs", "shared")
	eventually(t, func() error {
		if state := b.inLabCeph(t, "ceph", "mds", "stat"); !strings.Contains(state, id+"=up:active") {
			time.Sleep(2 * time.Second)
			return fmt.Errorf("the MDSes are %s", state)
		}
		return nil
	})
	b.inLabCeph(t, "ceph", "config", "rm", "mds."+id, "mds_join_fs")
	eventually(t, func() error {
		state := b.inLabCeph(t, "ceph", "mgr", "stat")
		if strings.Contains(state, id) {
			return nil
		}
		b.inLabCeph(t, "ceph", "mgr", "fail")
		time.Sleep(2 * time.Second)
		return fmt.Errorf("the manager is %s", state)
	})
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

func (b *bundled) drainOneAtATime(t *testing.T) {
	b.gatherOn(t, b.nodes[0])
	calm := b.expectCalm(t)
	b.drain(t, b.nodes[1])
	b.awaitCephStatus(t, `node-2 +down +0 of 1 up`)
	// The others are ready, and the budget is used up all the same.
	b.awaitPod(t, system, storagePod("node-3"))
	onlyCeph := "--pod-selector=" + componentLabel + "=lab-ceph"
	_, err := b.Kubectl("", "drain", "node-3", onlyCeph, "--timeout=7s")
	expectFailure(t, err, "disruption budget")
	calm(t)

	// Now it goes as soon as Ceph can spare it.
	b.kubectl(t, "uncordon", "node-2")
	b.kubectl(t, "drain", "node-3", onlyCeph, "--timeout="+patience.String())
	b.awaitCephStatus(t, `node-2 +up +1 of 1 up`, `node-3 +down +0 of 1 up`)
	calm(t)
	b.kubectl(t, "uncordon", "node-3")
	b.awaitClean(t)
	b.awaitHealthy(t)
}

func (b *bundled) upgradeUnderWriters(t *testing.T) {
	calm, start := b.expectCalm(t), time.Now()
	b.change(t, "--set=lab.resources.requests.cpu=101m,log.format=json")
	for _, wanted := range []int{1, 2, 3} {
		eventually(t, func() error {
			pods, err := b.api.Pods.In(system).Labelled(componentLabel + "=lab-ceph").List(t.Context())
			var running, upgraded int
			for _, p := range pods {
				if p.DeletionTimestamp == nil && p.Status.Phase == "Running" {
					running++
				}
				if ready(p) && p.Spec.Containers[0].Resources.Requests.Cpu().MilliValue() == 101 {
					upgraded++
				}
			}
			if err == nil && running < 2 {
				t.Fatalf("only %d of the three storage pods run", running)
			}
			if upgraded < wanted {
				return errors.Join(err, fmt.Errorf("%d storage pods are upgraded and ready", upgraded))
			}
			return nil
		})
	}
	b.awaitClean(t)
	b.report(t, "an upgrade of three storage nodes", time.Since(start))
	b.awaitRollout(t)
	calm(t)
	for _, w := range b.writers {
		b.report(t, "the longest stall of "+w.Name+" in it", w.longestStall(t, start))
	}
}

// powerLossInEachOrder boots each node once the one before runs its monitor.
func (b *bundled) powerLossInEachOrder(t *testing.T) {
	for first := range b.nodes {
		for _, node := range b.nodes {
			must(t, node.Kill())
		}
		start := time.Now()
		for _, node := range slices.Concat(b.nodes[first:], b.nodes[:first]) {
			must(t, node.Boot())
			eventually(t, func() error {
				processes, err := node.Processes()
				if !slices.ContainsFunc(processes, func(p string) bool { return strings.HasPrefix(p, "ceph-mon ") }) {
					return errors.Join(err, fmt.Errorf("%s runs no monitor", node.Name))
				}
				return nil
			})
		}
		for _, w := range b.writers {
			w.awaitRestart(t, start)
		}
		b.report(t, "all pods writing after a power loss, with "+b.nodes[first].Name+" booting first", time.Since(start))
		b.awaitClean(t)
		b.awaitHealthy(t)
		b.awaitWriters(t)
	}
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
