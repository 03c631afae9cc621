//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

// settleTime is longer than any sign of life takes to come back, and than the wait for a dead node.
const settleTime = 20 * time.Second

// TestNoFalseFailover has the long troubles that must move no pod. It is a part of "make test-failover".
func TestNoFalseFailover(t *testing.T) {
	s := newSuite(t)
	s.runSteps(t, []step{
		{"Install", s.install},
		{"Blips", s.blips},
		{"Frozen", s.frozen},
		{"PluginDown", s.pluginDown},
		{"APIServerLost", s.apiServerLost},
	}...)
}

func (s *suite) blips(t *testing.T) {
	holder, _ := s.gatherAwayFromCeph(t)
	calm := s.expectCalm(t)
	for _, seconds := range []int{2, 5, 10, 10, 10} {
		must(t, holder.Cut())
		time.Sleep(time.Duration(seconds) * time.Second)
		must(t, holder.Heal())
		time.Sleep(settleTime)
	}
	calm(t)
}

func (s *suite) frozen(t *testing.T) {
	holder, _ := s.gatherAwayFromCeph(t)
	calm, start := s.expectCalm(t), time.Now()
	must(t, holder.Freeze(10*time.Second))
	if ack := s.writers[0].awaitAck(t, start.Add(2*time.Second)); ack.at.Before(start.Add(10 * time.Second)) {
		t.Fatalf("the writer was not frozen: %v", ack)
	}
	time.Sleep(settleTime)
	calm(t)
}

// pluginDown uses its five minutes for the long troubles of another node.
func (s *suite) pluginDown(t *testing.T) {
	holder, other := s.gatherAwayFromCeph(t)
	s.stopPlugin(t, holder)
	calm, start := s.expectCalm(t), time.Now()
	slow := s.startOn(t, other, writer{Name: "slow", StopSeconds: 90})[0]
	s.prefer(t, s.nodes[0])
	t.Run("CNINotReady", func(t *testing.T) { s.cniNotReady(t, other, slow) })
	t.Run("GracefulShutdown", func(t *testing.T) { s.gracefulShutdown(t, other, slow) })
	time.Sleep(time.Until(start.Add(5 * time.Minute)))
	calm(t)

	must(t, other.Kill())
	must(t, other.Boot())
	slow.awaitRestart(t, start.Add(time.Minute))
	s.startPlugin(t, holder)
}

// stopPlugin has the DaemonSet leave a node out.
func (s *suite) stopPlugin(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.kubectl(t, "patch", "-n", system, "daemonset/palisade-node", "-p", `{"spec": {"template": {"spec": {"affinity": {"nodeAffinity": {
		"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [
			{"matchExpressions": [{"key": "e2e/no-plugin", "operator": "DoesNotExist"}]}]}}}}}}}`)
	s.awaitRollout(t)
	s.kubectl(t, "label", "node", node.Name, "e2e/no-plugin=true")
	eventually(t, func() error {
		processes, err := node.Processes()
		if slices.ContainsFunc(processes, func(p string) bool { return strings.Contains(p, "palisade node") }) {
			return fmt.Errorf("%s still runs its plugin", node.Name)
		}
		return err
	})
}

func (s *suite) startPlugin(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.kubectl(t, "label", "node", node.Name, "e2e/no-plugin-")
	s.awaitHealthy(t)
}

func (s *suite) awaitReadiness(t *testing.T, host *cluster.Host, status corev1.ConditionStatus, message string) {
	t.Helper()
	eventually(t, func() error {
		node, err := s.api.Nodes.Get(t.Context(), host.Name)
		if err == nil && !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == status && strings.Contains(c.Message, message)
		}) {
			return fmt.Errorf("%s is not Ready=%s with %q", host.Name, status, message)
		}
		return err
	})
}

func (s *suite) cniNotReady(t *testing.T, node *cluster.Host, w writer) {
	start, path := time.Now(), node.Path("/var/lib/cni.d/pods.conflist")
	config, err := os.ReadFile(path)
	must(t, err)
	must(t, os.Remove(path))
	s.awaitReadiness(t, node, corev1.ConditionFalse, "NetworkPluginNotReady")
	time.Sleep(2 * time.Minute)
	must(t, os.WriteFile(path, config, 0o600))
	s.awaitReadiness(t, node, corev1.ConditionTrue, "")
	w.awaitAckOn(t, node, time.Now())
	w.expectUndisturbed(t, start)
}

func (s *suite) gracefulShutdown(t *testing.T, node *cluster.Host, w writer) {
	must(t, node.AllowGracefulShutdown(2*time.Minute))
	s.awaitLease(t, node, time.Now().Add(kubeletCycle))
	start, done := time.Now(), make(chan error, 1)
	go func() { done <- node.Shutdown() }()
	s.awaitReadiness(t, node, corev1.ConditionFalse, "shutting down")
	must(t, <-done)
	w.awaitAckOn(t, node, start.Add(time.Duration(w.StopSeconds-1)*time.Second))
	for _, e := range w.journal(t) {
		if e.event == "error" {
			t.Fatalf("the writer was cut off while it stopped: %v", e)
		}
	}
}

// apiServerLost has the holder's kubelet on a second API server, as through a load balancer, when that loses power.
func (s *suite) apiServerLost(t *testing.T) {
	holder, _ := s.gatherAwayFromCeph(t)
	second, err := s.AddAPIServer()
	must(t, err)
	nft(t, holder, "table ip balancer { chain out { type nat hook output priority -110; ip daddr "+s.ControlPlane.Address+
		" tcp dport 6443 dnat to "+second.Address+"; }; }")
	must(t, holder.Stop("kubelet"))
	must(t, holder.Start("kubelet"))
	s.awaitLease(t, holder, time.Now().Add(2*kubeletCycle))
	nft(t, holder, "delete table ip balancer")

	calm, lost := s.expectCalm(t), time.Now()
	must(t, second.Kill())
	s.awaitLease(t, holder, lost.Add(time.Second))
	silence := time.Since(lost)
	s.report(t, "a kubelet's silence after its API server lost power", silence)
	if silence < 2*kubeletCycle {
		t.Fatal("the kubelet was not using the API server that was lost")
	}
	time.Sleep(settleTime)
	calm(t)
}
