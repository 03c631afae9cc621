//go:build e2e

package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/test/e2e/cluster"
)

var quotedCommand = regexp.MustCompile(`"((?:kubectl|palisade) [^"]+)"`)

// follow runs the one command that a piece of advice quotes, as it stands. It says yes when palisade asks.
func (s *suite) follow(t *testing.T, advice string) {
	t.Helper()
	quoted := quotedCommand.FindAllStringSubmatch(advice, -1)
	if len(quoted) != 1 {
		t.Fatalf("the advice quotes %d commands: %s", len(quoted), advice)
	}
	t.Log("following: ", quoted[0][1])
	words := strings.Fields(quoted[0][1])
	if words[0] == "kubectl" {
		s.kubectl(t, words[1:]...)
		return
	}
	// kubectl picks a ready pod, and so one that reaches Ceph.
	_, err := s.Kubectl("y\n", append([]string{"exec", "-i", "-n", system, "deployment/palisade-controller", "--"}, words...)...)
	must(t, err)
}

// cutFromCeph drops what the node and its pods send to the lab Ceph's daemons, and nothing else.
func (s *suite) cutFromCeph(node *cluster.Host) error {
	rule := "priority 0; ip daddr " + s.nodes[0].Address + " tcp dport { 3300, 6789, 6800-7568 } drop;"
	_, err := node.Run("nft", "table ip noceph { chain out { type filter hook output "+rule+" }; chain pods { type filter hook forward "+rule+" }; }")
	return err
}

func reconnectToCeph(node *cluster.Host) error {
	_, err := node.Run("nft", "delete table ip noceph")
	return err
}

// staging is a part of a node plugin's state of one volume.
type staging struct{ Handle, Mapping, StagingPath string }

func (s *suite) stagingOf(t *testing.T, node *cluster.Host, w writer) (found staging) {
	t.Helper()
	pv, err := s.api.Volumes.Get(t.Context(), s.kubectl(t, "get", "pvc/"+w.Name, "-o", "jsonpath={.spec.volumeName}"))
	must(t, err)
	files, err := filepath.Glob(node.Path("/var/lib/kubelet/plugins/" + driverName + "/state/boot-*/*.json"))
	must(t, err)
	for _, file := range files {
		if text, err := os.ReadFile(file); err == nil && json.Unmarshal(text, &found) == nil && found.Handle == pv.Spec.CSI.VolumeHandle {
			return found
		}
	}
	t.Fatalf("%s has not staged the volume of %s", node.Name, w.Name)
	return found
}

func killMapper(node *cluster.Host, staged staging) error {
	_, err := node.Run("sh", "-c", `for p in /proc/[0-9]*; do
		grep -qsxz mapper $p/cmdline && grep -qsz "/$0$" $p/cmdline && kill -KILL ${p#/proc/} && exit; done`, staged.Mapping)
	return err
}

// linkLostAndMappingsDead cuts the leading attacher's node off from Ceph alone. During the minute that this is
// waited out, volumes die on the other node.
func (s *suite) linkLostAndMappingsDead(t *testing.T) {
	victim, heir := s.controllerNodes(t)
	s.gatherOn(t, victim)
	killCephFuse := s.startOrphan(t, heir)
	moving := s.startOn(t, victim, writer{Name: "job", Kind: "Job"}, writer{Name: "deployment", Kind: "Deployment"})
	staying := s.startOn(t, heir,
		writer{Name: "killed", Node: heir.Name}, writer{Name: "released", Node: heir.Name, OptOut: true})

	start := time.Now()
	must(t, s.cutFromCeph(victim))
	sideBySide(t, map[string]func(*testing.T){
		"CephFuse": killCephFuse,
		"Mapper": func(t *testing.T) {
			must(t, killMapper(heir, s.stagingOf(t, heir, staying[0])))
			restarted := staying[0].awaitRestart(t, start)
			s.report(t, "a restart after the mapper is killed, as the leading attacher loses Ceph", restarted.Sub(start))
			s.awaitEvent(t, "PersistentVolumeClaim/killed", "Evicted", "its mapper process has died")
			s.releaseAndDelete(t, staying[1])
		},
	})

	s.report(t, "failover after a node loses its link to Ceph", s.awaitFailover(t, victim, start).Sub(start))
	for _, w := range moving {
		w.awaitMove(t, victim, start)
		s.awaitEvent(t, "PersistentVolumeClaim/"+w.Name, "FailedOver", "has lost its link to Ceph")
	}
	must(t, reconnectToCeph(victim))
	s.removeWriters(t, append(moving, staying...)...)
	s.awaitReturn(t, victim)
}

// releaseAndDelete does what "palisade who" and then the Event say, to a pod that has opted out and can run on one node only.
func (s *suite) releaseAndDelete(t *testing.T, w writer) {
	t.Helper()
	who := s.awaitKubectl(t, "exec", "-n", system, "deployment/palisade-controller", "--", "palisade", "who", "default/"+w.Name)
	_, next, _ := strings.Cut(who, "Next:")
	start := time.Now()
	s.follow(t, next)
	w.await(t, start, "error", func(e entry) bool { return e.event == "error" })
	s.follow(t, s.awaitEvent(t, "Pod/"+w.pod(), "EvictionHeld", "has opted out"))
	w.awaitRestart(t, start)
}
