//go:build e2e

package e2e

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

const (
	// outage is long enough for every Lease and heartbeat to be overdue.
	outage = 16 * time.Second
	// longestRestart is short of the time without a kubelet after which Kubernetes marks its node Unknown.
	longestRestart = 26 * time.Second
	leaseExpiry    = 44 * time.Second
)

// fences returns the blocklist's entries that last for years. Ceph's own, such as for a restarted manager, do not.
func (s *suite) fences(t *testing.T) []string {
	t.Helper()
	var addresses []string
	for line := range strings.Lines(s.inLabCeph(t, "ceph", "osd", "blocklist", "ls")) {
		address, expiry, _ := strings.Cut(line, " ")
		if year, _, _ := strings.Cut(expiry, "-"); year > strconv.Itoa(time.Now().Year()+1) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func (w writer) expectUndisturbed(t *testing.T, since time.Time) {
	t.Helper()
	for _, e := range w.journal(t) {
		if e.at.After(since) && e.event != "ack" {
			t.Fatalf("writer %s was disturbed: %v", w.Name, e)
		}
	}
}

// expectNoFailover returns a check that from now on no client has been fenced and no node declared failed.
func (s *suite) expectNoFailover(t *testing.T) func(*testing.T) {
	t.Helper()
	start, before := time.Now(), s.fences(t)
	return func(t *testing.T) {
		t.Helper()
		s.awaitWriters(t)
		for _, address := range s.fences(t) {
			if !slices.Contains(before, address) {
				t.Errorf("client %s was fenced", address)
			}
		}
		events, err := s.api.Events.List(t.Context())
		must(t, err)
		for _, event := range events {
			if slices.Contains([]string{"NodeFailed", "FailedOver", "Evicted"}, event.Reason) && event.LastTimestamp.After(start) {
				t.Errorf("%s: %s", event.Reason, event.Message)
			}
		}
	}
}

// expectCalm is expectNoFailover, and also checks that no writer has restarted or seen an error.
func (s *suite) expectCalm(t *testing.T) func(*testing.T) {
	t.Helper()
	start, noFailover := time.Now(), s.expectNoFailover(t)
	return func(t *testing.T) {
		t.Helper()
		noFailover(t)
		for _, w := range s.writers {
			w.expectUndisturbed(t, start)
		}
	}
}

func (s *suite) falseAlarms(t *testing.T) {
	holder, other := s.gatherAwayFromCeph(t)
	s.prefer(t, other)
	calm := s.expectCalm(t)
	s.kubectl(t, "cordon", holder.Name)
	s.restartKubeletWithoutCeph(t, holder)
	calm(t)

	t.Log("a drain")
	noFailover, start := s.expectNoFailover(t), time.Now()
	s.drain(t, holder)
	for _, w := range s.writers {
		w.awaitMove(t, holder, start)
	}
	s.kubectl(t, "uncordon", holder.Name)
	s.awaitHealthy(t)
	noFailover(t)

	// The writers have left the kubelet that restarted: one that loses the API server just after its start unpublishes
	// the volumes of running pods.
	s.interruptAPIServer(t)
	s.interruptKubelets(t, other)
}

func (s *suite) drain(t *testing.T, node *cluster.Host) {
	t.Helper()
	s.kubectl(t, "drain", node.Name, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout="+patience.String())
}

func nft(t *testing.T, node *cluster.Host, command string) {
	t.Helper()
	_, err := node.Run("nft", command)
	must(t, err)
}

// interruptKubelets is as when the load balancer of the kubelets alone fails, while pods still reach the API server.
// The holder comes back last, when its Lease has expired and most nodes are well again.
func (s *suite) interruptKubelets(t *testing.T, holder *cluster.Host) {
	t.Log("an API server outage that only the kubelets see")
	calm := s.expectCalm(t)
	for _, node := range s.nodes {
		nft(t, node, "table ip e2e { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }")
	}
	time.Sleep(leaseExpiry)
	others, back := slices.DeleteFunc(slices.Clone(s.nodes), func(h *cluster.Host) bool { return h == holder }), time.Now()
	for _, node := range others {
		nft(t, node, "delete table ip e2e")
	}
	for _, node := range others {
		s.awaitLease(t, node, back)
		s.awaitKubectl(t, "wait", "--for=condition=Ready", "node/"+node.Name)
	}
	time.Sleep(2 * time.Second)
	nft(t, holder, "delete table ip e2e")
	s.awaitLease(t, holder, back)
	calm(t)
}

func (s *suite) interruptAPIServer(t *testing.T) {
	t.Log("an API server outage")
	calm := s.expectCalm(t)
	must(t, s.ControlPlane.Stop("kube-apiserver"))
	time.Sleep(outage)
	back := time.Now()
	must(t, s.ControlPlane.Start("kube-apiserver"))
	for _, node := range s.nodes {
		s.awaitLease(t, node, back)
	}
	calm(t)
}

// restartKubeletWithoutCeph is the hardest case of both: the holder's Lease and its heartbeat stop together, though
// the node is alive. Ceph comes back first.
func (s *suite) restartKubeletWithoutCeph(t *testing.T, holder *cluster.Host) {
	const publishes = `palisade_rpc_duration_seconds_count{code="OK",method="NodePublishVolume"}`
	t.Log("a kubelet restart during a Ceph outage")
	before := s.metric(t, "node", holder, publishes)
	s.createManifest(t, `{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "immediate"},
		"provisioner": "`+driverName+`", "parameters": {"pool": "rbd"}}`)
	s.inLabCeph(t, "bash", "-c", `for p in /proc/[0-9]*; do [[ $(<$p/comm) != ceph-* ]] || kill -STOP ${p#/proc/}; done`)
	must(t, holder.Stop("kubelet"))
	s.create(t, claim{Name: "stalled", Class: "immediate"})
	startKubelet := sync.OnceValue(func() error { return holder.Start("kubelet") })
	defer time.AfterFunc(longestRestart, func() { _ = startKubelet() }).Stop() // The call below has its error.

	time.Sleep(outage)
	s.kubectl(t, "delete", "-n", system, "pod/"+labCephPod, "--grace-period=1")
	s.awaitWriters(t)
	must(t, startKubelet())
	s.awaitPod(t, system, labCephPod)
	s.awaitKubectl(t, "wait", "--for=jsonpath={.status.phase}=Bound", "pvc/stalled")
	s.kubectl(t, "delete", "pvc/stalled", "--wait=false")
	eventually(t, func() error {
		if s.metric(t, "node", holder, publishes) == before {
			return errors.New("the new kubelet has not taken up the running pods' volumes")
		}
		return nil
	})
}
