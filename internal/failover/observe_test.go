package failover

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestStopwatchCountsOnlyWhatItSaw(t *testing.T) {
	w := newWorld()
	var watch stopwatch
	for _, step := range []struct {
		at                              int64
		leaseVersion                    string
		ready                           corev1.ConditionStatus
		silent, notReadyFor, healthyFor float64
	}{
		{at: 0, leaseVersion: "1", ready: corev1.ConditionTrue},
		{at: 9, leaseVersion: "1", ready: corev1.ConditionTrue, silent: 9, healthyFor: 9},
		{at: 10, leaseVersion: "2", ready: corev1.ConditionTrue, healthyFor: 10},
		{at: 22, leaseVersion: "2", ready: corev1.ConditionTrue, silent: 12},
		{at: 30, leaseVersion: "3", ready: corev1.ConditionFalse, notReadyFor: 8},
		{at: 31, leaseVersion: "3", ready: corev1.ConditionTrue, silent: 1, healthyFor: 1},
	} {
		// The kubelet's clock is decades off, which must not matter.
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{ResourceVersion: step.leaseVersion}}
		lease.Spec.RenewTime = new(metav1.NewMicroTime(time.Unix(1, 0)))
		w.ready("a", step.ready)
		var got Node
		watch, got = watch.advance(Node{Node: w.node("a").Node}, lease, time.Unix(2e9+step.at, 0))
		if got.LeaseSilent.Seconds() != step.silent || got.NotReadyFor.Seconds() != step.notReadyFor || got.HealthyFor.Seconds() != step.healthyFor {
			t.Errorf("%+v: got silent %s, not ready for %s, healthy for %s", step, got.LeaseSilent, got.NotReadyFor, got.HealthyFor)
		}
	}
}

func TestRecoveryLastsAsLongAsTheDoubtUpToALimit(t *testing.T) {
	for doubted, want := range map[int]int{0: 0, 2: 2, 600: 30} {
		w := newWorld()
		w.kill("a")
		w.kill("b")
		var left recovery
		for range doubted {
			left = left.advance(w.Nodes, time.Second)
		}
		w.silent("b", 0, 0)
		seconds := 0
		for ; left > 0; seconds++ {
			left = left.advance(w.Nodes, time.Second)
		}
		if seconds != want {
			t.Errorf("after %d s of doubt, failover waited %d s, want %d", doubted, seconds, want)
		}
	}
}

func TestTrimmedPodsDecideTheSame(t *testing.T) {
	check(t, []decision{
		{"moved", func(w *world) { w.kill("a"); trimPod(w.Pods[0]) }, moved},
		{"opted out", func(w *world) { w.kill("a"); optOut(w.Pods[0]); trimPod(w.Pods[0]) }, []string{"opted out"}},
		{"with rivals", func(w *world) {
			w.kill("a")
			w.spreadDB()
			for _, pod := range []*corev1.Pod{w.Pods[0], w.addPod("db-1", "b"), w.addPod("db-2", "c")} {
				trimPod(pod)
			}
		}, []string{"no other node"}},
	})
}
