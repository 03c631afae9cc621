package fencing

import (
	"testing"

	"github.com/palisade-csi/palisade/test/harness"
)

// BenchmarkRefusal times a publish that is refused because another node has the volume.
func BenchmarkRefusal(b *testing.B) {
	held := use(b, create(b, ext4), steadyA)
	for b.Loop() {
		wantInUse(b, held.Publish(steadyB), held.Volume, steadyA)
	}
}

// BenchmarkFenceAndMove times the way of a mounted ext4 from a node that does not help to a pod on another.
func BenchmarkFenceAndMove(b *testing.B) {
	v, from, to := create(b, ext4), steadyA, steadyB
	old := v.Attach(from)
	data := old.Fill(0)
	for b.Loop() {
		harness.Must(b, v.Unpublish(from))
		pod := v.Attach(to)

		b.StopTimer()
		pod.Want(0, data)
		data = pod.Fill(0)
		old.Detach()
		old, from, to = pod, to, from
		b.StartTimer()
	}
}
