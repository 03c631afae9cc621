//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// controllerNodes returns the node of the leading attacher, and that of the other replica.
func (s *suite) controllerNodes(t *testing.T) (leader, follower *cluster.Host) {
	t.Helper()
	start := time.Now()
	eventually(t, func() error {
		lease, err := s.api.Leases.In(system).Get(t.Context(), "external-attacher-leader-palisade-rbd-csi")
		if err != nil {
			return err
		}
		if lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Time.Before(start) {
			return fmt.Errorf("no attacher leads: %v", lease.Spec)
		}
		pod, err := s.api.Pods.In(system).Get(t.Context(), *lease.Spec.HolderIdentity)
		if err == nil {
			leader = s.host(pod.Spec.NodeName)
		}
		return err
	})
	if leader == s.nodes[1] {
		return leader, s.nodes[2]
	}
	return leader, s.nodes[1]
}

// awaitFailover waits until every writer writes on another node, and returns when the last one began to.
func (s *suite) awaitFailover(t *testing.T, victim *cluster.Host, after time.Time) (last time.Time) {
	t.Helper()
	for _, w := range s.writers {
		if moved := w.awaitMove(t, victim, after); moved.After(last) {
			last = moved
		}
	}
	node, err := s.api.Nodes.Get(t.Context(), victim.Name)
	must(t, err)
	if !tainted(node) {
		t.Errorf("%s has no taint of ours, only %v", victim.Name, node.Spec.Taints)
	}
	return last
}

// awaitNoVolumeMounts waits until nothing of any volume is mounted on the node.
func (s *suite) awaitNoVolumeMounts(t *testing.T, node *cluster.Host) {
	t.Helper()
	eventually(t, func() error {
		mounts, err := node.Mounts()
		for _, m := range mounts {
			if strings.Contains(m.Mountpoint, "csi/") {
				return fmt.Errorf("%s still has %s mounted", node.Name, m.Mountpoint)
			}
		}
		return err
	})
}

// awaitReturn waits until a node that failed has cleaned up and lost its taints.
func (s *suite) awaitReturn(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.awaitNoVolumeMounts(t, node)
	s.awaitHealthy(t)
	s.awaitWriters(t)
}

// gatherWithOptedOut is gatherOn, and starts one more writer there, which has opted out of failover.
func (s *suite) gatherWithOptedOut(t *testing.T, node *cluster.Host, name string) writer {
	t.Helper()
	s.prefer(t, node)
	w := s.startWriter(t, claim{Name: name}, true)
	s.gatherOn(t, node)
	w.awaitAck(t, time.Now())
	return w
}

// cutOffAndKubeletStopped has one node recover during the time that Kubernetes takes to miss the other's kubelet.
// The writers then go back to the first, which so shows that it takes volumes again without a reboot.
func (s *suite) cutOffAndKubeletStopped(t *testing.T) {
	leader, follower := s.controllerNodes(t)
	s.cutOff(t, follower, leader)
	s.gatherOn(t, leader)
	s.prefer(t, follower)
	start := time.Now()
	must(t, leader.Stop("kubelet"))
	s.awaitNoVolumeMounts(t, follower)

	notReady := s.awaitNotReady(t, leader)
	s.report(t, "failover after NotReady, when only the kubelet stopped", s.awaitFailover(t, leader, start).Sub(notReady))
	// The old writers are still running, with a good link to Ceph.
	for _, w := range s.writers {
		w.await(t, start, "error on "+leader.Name, func(e entry) bool { return e.event == "error" && e.node == leader.Name })
	}
	must(t, leader.Start("kubelet"))
	s.awaitEvent(t, "Node/"+follower.Name, "NodeRestored")
	s.gatherOn(t, follower)
	s.awaitReturn(t, leader)
}

// cutOff leaves the old writers running, with writes in flight that arrive once the network heals.
func (s *suite) cutOff(t *testing.T, victim, heir *cluster.Host) {
	stays := s.gatherWithOptedOut(t, victim, "stays")
	stayer := s.pod(t, stays.pod())
	sharers := s.startSharers(t, "cut", victim)
	s.prefer(t, heir)

	start := time.Now()
	must(t, victim.Cut())
	s.report(t, "failover after a node is cut off", s.awaitFailover(t, victim, start).Sub(start))
	for _, object := range []string{"Pod/files-0", "PersistentVolumeClaim/files", "Node/" + victim.Name} {
		s.awaitEvent(t, object, "Fenced", victim.Address)
		s.awaitEvent(t, object, "FailedOver", victim.Name, "default/files-0", "its machine, its kubelet and its Ceph heartbeat")
	}
	s.awaitEvent(t, "Pod/"+stays.pod(), "FailoverHeld", "has opted out", "delete pod stays-0 --force")
	sharers.awaitFailover(t, start)

	// A fence hits one mapping, so the pod that stayed writes on.
	must(t, victim.Heal())
	stays.awaitAck(t, time.Now())
	stays.expectUndisturbed(t, start)
	if s.pod(t, stays.pod()).UID != stayer.UID {
		t.Error("the pod that opted out was replaced")
	}
	s.kubectl(t, "delete", "statefulset/stays", "pvc/stays", "--wait=false")
	sharers.remove(t)
}

func unknown(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
}

// awaitNotReady returns when the node's Ready condition was first seen to be Unknown.
func (s *suite) awaitNotReady(t *testing.T, host *cluster.Host) time.Time {
	t.Helper()
	eventually(t, func() error {
		node, err := s.api.Nodes.Get(t.Context(), host.Name)
		if err == nil && !unknown(node) {
			return fmt.Errorf("%s is still Ready", host.Name)
		}
		return err
	})
	return time.Now()
}

func (s *suite) nodeKilled(t *testing.T) {
	const podsMoved = `palisade_failovers_total{outcome="pod_moved"}`
	leader, victim := s.controllerNodes(t)
	s.gatherOn(t, victim)
	sharers := s.startSharers(t, "unpowered", victim)
	s.prefer(t, leader)
	before, start := s.metric(t, "controller", leader, podsMoved), time.Now()
	must(t, victim.Kill())
	s.report(t, "failover after a node is killed", s.awaitFailover(t, victim, start).Sub(start))
	if after := s.metric(t, "controller", leader, podsMoved); after <= before {
		t.Errorf("%s went from %v to %v", podsMoved, before, after)
	}
	sharers.awaitFailover(t, start)
	must(t, victim.Boot())
	sharers.remove(t)
	s.awaitReturn(t, victim)
}

// awaitLease waits until the node's kubelet has renewed its Lease after a time.
func (s *suite) awaitLease(t *testing.T, node *cluster.Host, after time.Time) {
	t.Helper()
	eventually(t, func() error {
		lease, err := s.api.Leases.In(corev1.NamespaceNodeLease).Get(t.Context(), node.Name)
		if err == nil && lease.Spec.RenewTime.Time.Before(after) {
			return fmt.Errorf("%s has not renewed its Lease", node.Name)
		}
		return err
	})
}

// leaderKilled has a firewall keep the controllers from the kubelet, so that only its Lease speaks for the node.
// It also takes the way out that is offered for a pod which failover leaves where it is.
func (s *suite) leaderKilled(t *testing.T) {
	victim, heir := s.controllerNodes(t)
	noFailover := s.expectNoFailover(t)
	nft(t, victim, "table ip e2e { chain in { type filter hook input priority 0; ip saddr != "+s.ControlPlane.Address+" tcp dport 10250 drop; }; }")
	blocked := time.Now()
	stays := s.gatherWithOptedOut(t, victim, "held")
	s.awaitLease(t, victim, blocked.Add(5*time.Second))
	noFailover(t)
	s.prefer(t, heir)
	start := time.Now()
	must(t, victim.Kill())
	s.report(t, "failover after the node of the leading controller is killed", s.awaitFailover(t, victim, start).Sub(start))

	advice := s.awaitEvent(t, "Pod/held-0", "FailoverHeld", "its kubelet and its Ceph heartbeat are both silent", "has opted out")
	s.awaitEvent(t, "PersistentVolumeClaim/held", "VolumeAbnormal", victim.Name, "sends no heartbeat")
	s.follow(t, advice)
	stays.awaitMove(t, victim, start)
	s.kubectl(t, "delete", "statefulset/held", "pvc/held", "--wait=false")
	must(t, victim.Boot())
	s.awaitReturn(t, victim)
}

// powerLoss boots the nodes before the control plane, and the node with Ceph only once the others are running.
func (s *suite) powerLoss(t *testing.T) {
	s.gatherAwayFromCeph(t)
	for _, host := range s.Hosts() {
		must(t, host.Kill())
	}
	start := time.Now()
	for _, host := range []*cluster.Host{s.nodes[2], s.ControlPlane, s.nodes[1]} {
		must(t, host.Boot())
	}
	for _, node := range s.nodes[1:] {
		eventually(t, func() error {
			processes, err := node.Processes()
			if !slices.ContainsFunc(processes, func(p string) bool { return strings.Contains(p, "palisade node") }) {
				return fmt.Errorf("%s runs no node plugin (%w)", node.Name, err)
			}
			return nil
		})
	}
	cephBoots := time.Now()
	must(t, s.nodes[0].Boot())
	for _, w := range s.writers {
		w.awaitAck(t, start)
	}
	s.report(t, "all pods writing after a power loss, from when Ceph's node boots", time.Since(cephBoots))
	s.awaitHealthy(t)
	s.awaitWriters(t)
}
