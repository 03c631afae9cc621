package failover

import (
	"slices"
	"testing"
)

func TestWhenTheBundledCephIsToldOfASilentNode(t *testing.T) {
	for name, test := range map[string]struct {
		given func(*world)
		told  bool
	}{
		"while Ceph stalls":         {func(w *world) { w.unplug("a", 6, 0, 6); w.CephWorks = false }, true},
		"with a shorter wait":       {func(w *world) { w.unplug("a", 4, 0, 4); w.After = ShortestSilence }, true},
		"not yet":                   {func(w *world) { w.unplug("a", 6, 0, 5) }, false},
		"its kubelet is alive":      {func(w *world) { w.unplug("a", 7, 0, 20) }, false},
		"its machine answers":       {func(w *world) { w.silent("a", 60, 60) }, false},
		"once":                      {func(w *world) { w.kill("a"); w.node("a").MarkDownDone = true }, false},
		"most nodes are silent":     {func(w *world) { w.kill("a"); w.kill("b") }, false},
		"it has opted out":          {func(w *world) { w.kill("a"); w.node("a").Annotations = map[string]string{OptOut: "false"} }, false},
		"failover is off":           {func(w *world) { w.kill("a"); w.Enabled = false }, false},
		"the Ceph is someone's own": {func(w *world) { w.kill("a"); w.BundledCeph = false }, false},
	} {
		w := newWorld()
		w.BundledCeph = true
		test.given(w)
		nodes := Decide(w.Observation).MarkDowns
		if told := slices.ContainsFunc(nodes, func(n Node) bool { return n.Name == "a" }); told != test.told || len(nodes) > 1 {
			t.Errorf("%s: Ceph is told of %d nodes", name, len(nodes))
		}
	}
}

func TestAStallThatANodeCausedCountsAsItsSilence(t *testing.T) {
	stalled := func(heartbeat, machine int) func(*world) {
		return func(w *world) { w.unplug("a", machine, heartbeat, machine); w.node("a").StalledCeph = true }
	}
	check(t, []decision{
		{"and it stays silent once Ceph works", stalled(7, 15), moved},
		{"it may be reconnecting", stalled(6, 15), nil},
		{"the machine's wait is as long as ever", stalled(14, 14), nil},
		{"not for a node without OSDs", func(w *world) { w.unplug("a", 15, 14, 15) }, nil},
	})
}
