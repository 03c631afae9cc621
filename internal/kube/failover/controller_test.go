package failover

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/palisade-csi/palisade/internal/volume"
)

var failedOver = []string{"taint a", "fence h-data", "delete db", "free h-data"}

// addNodes makes room for more failures than one, before most nodes look dead.
func addNodes(w *world, names ...string) {
	for _, name := range names {
		node := newWorld().Nodes[1]
		node.Name = name
		w.Nodes = append(w.Nodes, node)
	}
}

func TestADeadNodeIsFailedOverInOrderAndCountedOnce(t *testing.T) {
	simulate(t, 3, nil, func(s *simulation) {
		s.powerOff("a")
		s.after(14)
		s.after(2, failedOver...)
		s.after(120)
		s.expectCounts(map[Outcome]int{NodeFailed: 1, PodMoved: 1})

		s.do(func() { s.Attachments = nil })
		s.powerOn("a")
		s.after(9)
		s.after(2, "untaint a")
	})
}

func TestSilencesDoNotAddUp(t *testing.T) {
	simulate(t, 1, nil, func(s *simulation) {
		for range 20 {
			s.powerOff("a")
			s.after(14)
			s.powerOn("a")
			s.after(1)
		}
	})
}

func TestNoPodIsDeletedBeforeEachOfItsFencesIsConfirmed(t *testing.T) {
	simulate(t, 2, func(w *world) { w.addVolume("logs", "a"); mount(w.Pods[0], "logs") }, func(s *simulation) {
		s.do(func() { s.slow["h-logs"] = true })
		s.powerOff("a")
		s.after(120, "taint a", "fence h-data")
		// The node's return does not undo the half that was done.
		s.powerOn("a")
		s.after(60)
		s.do(func() { clear(s.slow) })
		s.after(40, "fence h-logs", "delete db", "free h-data", "free h-logs")
	})
}

func TestAPodThatAFinalizerKeepsIsFailedAndCountedOnce(t *testing.T) {
	simulate(t, 2, func(w *world) { w.Pods[0].Finalizers = []string{"batch.kubernetes.io/job-tracking"} }, func(s *simulation) {
		s.powerOff("a")
		s.after(16, "taint a", "fence h-data", "delete db", "fail db", "free h-data")
		s.after(120)
		s.expectCounts(map[Outcome]int{NodeFailed: 1, PodMoved: 1})
	})
}

func TestTaintedNodesWithASlowPoolDelayNoOther(t *testing.T) {
	simulate(t, 1, func(w *world) { addNodes(w, "d", "e") }, func(s *simulation) {
		s.do(func() {
			for i := range 40 {
				name, node := fmt.Sprint("slow-", i), []string{"b", "c"}[i%2]
				s.addVolume(name, node).Spec.CSI.VolumeAttributes = map[string]string{"pool": "down"}
				s.addPod(name, node, name)
				s.node(node).Spec.Taints = []corev1.Taint{{Key: TaintKey(testDriver)}}
				s.slow["h-"+name] = true
			}
		})
		s.after(60)
		// This failure needs reads of its own, behind forty that hang.
		s.do(func() { s.heartbeatDown["a"] = time.Now() })
		s.after(59)
		s.after(2, failedOver...)
	})
}

func TestASlowFenceDelaysNoOtherPodOfItsNode(t *testing.T) {
	simulate(t, 1, func(w *world) { w.addVolume("cold", "a"); waitFor(w.addPod("archive", "a", "cold"), "4s") }, func(s *simulation) {
		s.do(func() { s.slow["h-cold"] = true })
		s.powerOff("a")
		s.after(14, "taint a")
		s.after(2, failedOver[1:]...)
	})
}

func TestASlowNodeDelaysNoOther(t *testing.T) {
	simulate(t, 1, func(w *world) { addNodes(w, "d"); w.addVolume("logs", "b"); w.addPod("web", "b", "logs") }, func(s *simulation) {
		s.do(func() { s.slow["b"] = true })
		s.powerOff("b")
		s.after(5)
		s.powerOff("a")
		s.after(16, failedOver...)
	})
}

func TestSilenceCountsAfreshAfterAnAPIOutage(t *testing.T) {
	simulate(t, 1, nil, func(s *simulation) {
		s.powerOff("a")
		s.do(func() { s.APIWorks = false })
		s.after(30)
		s.do(func() { s.APIWorks = true })
		s.after(14)
		s.after(2, failedOver...)
	})
}

func TestUnknownIsWaitedOut(t *testing.T) {
	simulate(t, 1, nil, func(s *simulation) {
		s.do(func() { s.kubeletDown["a"] = time.Now() })
		s.after(50)
		s.do(func() { s.ready("a", corev1.ConditionUnknown, 0) })
		s.after(29)
		s.after(2, failedOver...)
	})
}

func TestRecoveryLastsAsLongAsTheDoubtUpToALimit(t *testing.T) {
	for doubted, wait := range map[int]int{20: 20, 100: 30} {
		simulate(t, 1, nil, func(s *simulation) {
			s.powerOff("a")
			s.powerOff("b")
			s.after(doubted)
			s.powerOn("b")
			s.after(wait - 2)
			s.after(4, failedOver...)
		})
	}
}

func TestASuccessorIsNotFencedOnAnOldRead(t *testing.T) {
	simulate(t, 2, func(w *world) { w.Pods[0].Status.Phase = corev1.PodPending }, func(s *simulation) {
		s.do(func() { s.taken[placement{"a", "h-data"}] = true })
		var changes []string
		for i := 0; i < 5 && changes == nil; i++ {
			changes = s.changesIn(1)
		}
		if !slices.Equal(changes, []string{"regrant h-data"}) {
			t.Fatalf("got %q", changes)
		}
		// The controllers still remember the release, and would finish it on a tainted node.
		s.do(func() { s.node("a").Spec.Taints = []corev1.Taint{{Key: TaintKey(testDriver)}} })
		s.after(60, "untaint a")
	})
}

func TestASuccessorThatComesBackToTheNodeIsLeftAlone(t *testing.T) {
	simulate(t, 2, nil, func(s *simulation) {
		s.powerOff("a")
		s.after(17, failedOver...)
		s.do(func() { s.addWaiter("a") })
		s.after(60)
		s.powerOn("a")
		s.after(15, "regrant h-data", "untaint a")
	})
}

func TestAPodThatWasBoundJustAfterTheTaintMovesToo(t *testing.T) {
	simulate(t, 1, func(w *world) { w.addWaiter("") }, func(s *simulation) {
		s.powerOff("a")
		s.after(17, failedOver...)
		s.do(func() { s.Pods = nil; s.addWaiter("a") })
		s.after(3, "delete waiter")
	})
}

func TestAPatientReaderStillLeavesANodeWithoutCeph(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.addVolume("read-only", "a")
		waitFor(w.addPod("reader", "a", "read-only"), "2m")
	}, func(s *simulation) {
		s.do(func() { s.heartbeatDown["a"] = time.Now() })
		s.after(90, failedOver...)
		// The writer's watch is the evidence, and cannot be read again after a blip of the controller's own.
		s.do(func() { s.APIWorks, s.CephWorks = false, false })
		s.after(2)
		s.do(func() { s.APIWorks, s.CephWorks = true, true })
		s.after(27)
		s.after(2, "fence h-read-only", "delete reader", "free h-read-only")
	})
}

func TestALiveWatchThatCannotBeReadStillSparesAReader(t *testing.T) {
	for writerWaits, want := range map[string][]string{"15s": failedOver, "1h": {"taint a"}} {
		simulate(t, 1, func(w *world) {
			waitFor(w.Pods[0], writerWaits)
			w.addVolume("logs", "a")
			w.addPod("web", "a", "logs")
			w.addVolume("read-only", "a")
			w.addPod("reader", "a", "read-only")
		}, func(s *simulation) {
			s.do(func() { s.heartbeatDown["a"], s.watching = time.Now(), map[string]bool{"h-logs": true} })
			s.after(70, want...)
			s.do(func() { s.slow["h-logs"] = true })
			s.after(120)
		})
	}
}

func TestEvictionsBackOffAndAreCountedOnce(t *testing.T) {
	t.Parallel()
	simulate(t, 2, nil, func(s *simulation) {
		die := func() {
			s.do(func() {
				s.Pods = nil
				pod := s.addPod("db", "a", "data")
				pod.UID = types.UID(time.Now().String())
				s.dead = map[string]volume.DeadTargets{"h-data": deadTarget(pod)}
			})
		}
		for _, wait := range []int{2, 30, 60, 120, 240, 480, 480} {
			die()
			s.after(wait - 1)
			s.after(3, "evict db")
		}
		s.after(1800)
		die()
		s.after(4, "evict db")
		s.expectCounts(map[Outcome]int{PodEvicted: 8})
	})
}

func TestOnlyAReplicaThatAloneLostCephStepsDown(t *testing.T) {
	for _, other := range []string{"ready", "not ready", "dead", "dead, with no plugin"} {
		simulate(t, 1, func(w *world) {
			w.addPod("controller-0", "b")
			if pod := w.addPod("controller-1", "c"); other != "not ready" {
				pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
				trimPod(pod)
			}
		}, func(s *simulation) {
			if other == "dead, with no plugin" {
				s.do(func() { s.node("c").Labels = nil })
			}
			if strings.HasPrefix(other, "dead") {
				s.powerOff("c")
			}
			s.do(func() { s.CephWorks = false })
			s.after(19)
			if steppedDown := slices.Contains(s.changesIn(20), "stand down"); steppedDown != (other == "ready") {
				t.Errorf("the other replica is %s, and stood down = %t", other, steppedDown)
			}
		})
	}
}
