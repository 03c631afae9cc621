//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

const (
	readWriteMany = "ReadWriteMany"
	// mountType prints the type of a pod's volume.
	mountType = `awk '$2 == "/data" {print $3}' /proc/mounts`
)

// sharedFiles uses CephFS as the lab Ceph offers it, with no value but lab.enabled.
func (s *suite) sharedFiles(t *testing.T) {
	s.kubectl(t, "create", "-f", "testdata/cephfs.yaml")
	calm := s.expectCalm(t)
	sideBySide(t, map[string]func(*testing.T){
		"ThreeNodes": s.shareOnThreeNodes, "OneNode": s.oneNodeOnCephFS, "OnePod": s.onePodOnCephFS,
	})
	for _, node := range s.nodes {
		processes, err := node.Processes()
		must(t, err)
		if i := slices.IndexFunc(processes, func(p string) bool { return strings.HasPrefix(p, "ceph-fuse ") }); i >= 0 {
			t.Errorf("%s still runs %q", node.Name, processes[i])
		}
	}
	calm(t) // no fence, so every ceph-fuse has ended cleanly
	eventually(t, func() error {
		if left := s.inLabCeph(t, "ceph", "fs", "subvolume", "ls", "shared", "csi"); left != "[]" {
			return fmt.Errorf("subvolumes are left: %s", left)
		}
		return nil
	})
}

// removeClaim deletes a claim and its users, and waits until its volume has been unmounted everywhere and deleted.
func (s *suite) removeClaim(t *testing.T, name string, users ...string) {
	t.Helper()
	pv := s.kubectl(t, "get", "pvc/"+name, "-o", "jsonpath={.spec.volumeName}")
	s.kubectl(t, append([]string{"delete", "--wait=false", "pvc/" + name}, users...)...)
	s.kubectl(t, "wait", "pv/"+pv, "--for=delete", "--timeout="+patience.String())
}

// shareOnThreeNodes has pods that are not root, and the third has only a folder of the volume.
func (s *suite) shareOnThreeNodes(t *testing.T) {
	s.create(t, claim{Name: "common", Access: readWriteMany},
		pod{Name: "common-1", Claim: "common", Node: "node-1", Group: 4242},
		pod{Name: "common-2", Claim: "common", Node: "node-2", Group: 4242},
		pod{Name: "common-3", Claim: "common", Node: "node-3", Group: 4242, SubPath: "part"})
	s.writeOnThreeNodes(t, "first")
	s.expectOutput(t, "common-1", "stat -c %g /data/common-2 /data/part/common-3", "4242\n4242")
	s.expectOutput(t, "common-3", "ls /data", "common-3")
	s.replacePluginsUnderMounts(t)
	s.writeOnThreeNodes(t, "second")
	s.removeClaim(t, "common", "pod/common-1", "pod/common-2", "pod/common-3")
}

func (s *suite) writeOnThreeNodes(t *testing.T, word string) {
	t.Helper()
	for _, name := range []string{"common-1", "common-2", "common-3"} {
		s.awaitPod(t, "default", name)
		s.shell(t, name, "echo "+word+" >/data/"+name)
	}
	for _, name := range []string{"common-1", "common-2"} {
		s.expectOutput(t, name, "cat /data/common-? /data/part/common-3 | xargs", word+" "+word+" "+word)
	}
}

// replacePluginsUnderMounts leaves each ceph-fuse in the mount namespace of a container that has gone.
// The plugin of node-1 restarts in its pod. The others get new pods, as in an upgrade.
func (s *suite) replacePluginsUnderMounts(t *testing.T) {
	const plugins = "--selector=" + componentLabel + "=node"
	restarted := s.kubectl(t, "get", "pods", "-n", system, plugins, "--field-selector=spec.nodeName=node-1", "-o=name")
	killProcess(t, s.nodes[0], "--node-id=node-1")
	s.kubectl(t, "delete", "pods", "-n", system, plugins, "--field-selector=spec.nodeName!=node-1")
	s.kubectl(t, "wait", "-n", system, restarted, "--timeout="+patience.String(),
		"--for=jsonpath={.status.containerStatuses[0].restartCount}=1")
	s.awaitHealthy(t)
}

// killProcess kills the first process of a node that has that argument.
func killProcess(t *testing.T, node *cluster.Host, argument string) {
	t.Helper()
	_, err := node.Run("env", "ARGUMENT="+argument, "sh", "-c", `for p in /proc/[0-9]*; do
		grep -qsxzF -e "$ARGUMENT" $p/cmdline && kill -KILL ${p#/proc/} && exit; done`)
	must(t, err)
}

// startOrphan starts two writers on one claim. The function that it returns kills the ceph-fuse of the one on that node,
// expects the eviction of its pod alone, and removes both.
func (s *suite) startOrphan(t *testing.T, node *cluster.Host) func(*testing.T) {
	start, journals := time.Now(), filepath.Join(s.Dir, "journals")
	orphan := writer{Name: "orphan", Claim: "orphaned", Node: node.Name, Journals: journals}
	bystander := writer{Name: "bystander", Claim: "orphaned", Node: s.nodes[0].Name, Journals: journals}
	s.create(t, claim{Name: "orphaned", Access: readWriteMany}, orphan, bystander)
	return func(t *testing.T) {
		orphan.awaitAck(t, start)
		bystander.awaitAck(t, start)
		killed := time.Now()
		killProcess(t, node, "--client_fs=shared")
		s.report(t, "a restart after ceph-fuse is killed", orphan.awaitRestart(t, killed).Sub(killed))
		s.awaitEvent(t, "Pod/"+orphan.pod(), "Evicted", "its mapper process has died")
		bystander.awaitAck(t, time.Now())
		bystander.expectUndisturbed(t, killed)
		s.removeClaim(t, "orphaned", "statefulset/"+orphan.Name, "statefulset/"+bystander.Name)
	}
}

func (s *suite) oneNodeOnCephFS(t *testing.T) {
	s.run(t, pod{Name: "here", Claim: "one-node", Node: "node-1"}, claim{Name: "one-node", Class: "cephfs"})
	s.expectOutput(t, "here", "echo kept >/data/file; "+mountType, "fuse.ceph-fuse")
	s.create(t, pod{Name: "there", Claim: "one-node", Node: "node-2"})
	s.awaitEvent(t, "Pod/there", "VolumeHeld", `still being used by node "node-1"`, "delete pod here")
	s.expectPending(t, "there")
	s.kubectl(t, "delete", "pod/here")
	s.awaitPod(t, "default", "there")
	s.expectOutput(t, "there", "cat /data/file", "kept")
	s.removeClaim(t, "one-node", "pod/there")
}

func (s *suite) onePodOnCephFS(t *testing.T) {
	onePod := claim{Name: "one-pod", Class: "cephfs", Access: "ReadWriteOncePod"}
	node := s.run(t, pod{Name: "alone", Claim: onePod.Name}, onePod)
	s.create(t, pod{Name: "company", Claim: onePod.Name})
	s.awaitEvent(t, "Pod/company", "VolumeHeld", `still being used by node "`+node+`"`, "delete pod alone")
	s.expectPending(t, "company")
	s.removeClaim(t, onePod.Name, "pod/company", "pod/alone")
}

// sharers are three writers on one ReadWriteMany claim, for a test that makes the victim fail.
type sharers struct {
	*suite
	claim            string
	victim, survivor *cluster.Host
	// The holder has a file's lock on the victim, and can run nowhere else. The standby waits for it on the survivor.
	// The mover writes a file of its own on the victim.
	holder, standby, mover writer
}

// startSharers needs a victim that is preferred, and is not node-1.
func (s *suite) startSharers(t *testing.T, name string, victim *cluster.Host) sharers {
	t.Helper()
	start, journals := time.Now(), filepath.Join(s.Dir, "journals")
	g := sharers{
		suite: s, claim: name, victim: victim, survivor: s.nodes[0],
		holder:  writer{Name: name + "-holder", Claim: name, Journals: journals, Lock: name, Node: victim.Name},
		standby: writer{Name: name + "-standby", Claim: name, Journals: journals, Lock: name, Node: s.nodes[0].Name},
		mover:   writer{Name: name + "-mover", Claim: name, Journals: journals},
	}
	s.create(t, claim{Name: name, Class: "palisade", Access: readWriteMany}, g.holder, g.mover)
	g.holder.awaitAckOn(t, victim, start)
	g.mover.awaitAckOn(t, victim, start)
	s.create(t, g.standby)
	g.standby.await(t, start, "wait for the lock", func(e entry) bool {
		return e.event == "waiting" && e.node == g.survivor.Name
	})
	return g
}

func (g sharers) expectUndisturbed(t *testing.T, since time.Time) {
	t.Helper()
	for _, w := range []writer{g.holder, g.mover} {
		w.awaitAckOn(t, g.victim, time.Now())
		w.expectUndisturbed(t, since)
	}
}

// awaitFailover expects that the standby gets the lock with no error and no restart, and that the mover moves.
func (g sharers) awaitFailover(t *testing.T, since time.Time) {
	t.Helper()
	locked := g.standby.awaitMove(t, g.victim, since)
	g.report(t, "a survivor has the file lock of "+g.victim.Name+", from the fault", locked.Sub(since))
	g.mover.awaitMove(t, g.victim, since)
	for _, e := range g.standby.journal(t) {
		if e.at.After(since) && e.node == g.survivor.Name && e.event != "found" && e.event != "ack" {
			t.Errorf("the survivor was disturbed: %v", e)
		}
	}
	for _, object := range []string{"Pod/" + g.holder.pod(), "PersistentVolumeClaim/" + g.claim} {
		g.awaitEvent(t, object, "Fenced", g.victim.Address)
		g.awaitEvent(t, object, "FailedOver", g.victim.Name, g.holder.pod(), g.mover.pod())
	}
}

func (g sharers) remove(t *testing.T) {
	t.Helper()
	g.standby.awaitAckOn(t, g.survivor, time.Now())
	g.removeClaim(t, g.claim, "statefulset/"+g.holder.Name, "statefulset/"+g.standby.Name, "statefulset/"+g.mover.Name)
	g.checkJournals(t)
}

func (g sharers) checkJournals(t *testing.T) {
	t.Helper()
	g.standby.checkJournal(t)
	g.mover.checkJournal(t)
}
