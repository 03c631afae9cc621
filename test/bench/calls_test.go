package bench

import (
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/palisade-csi/palisade/internal/lab"
	h "github.com/palisade-csi/palisade/test/harness"
)

const crowd = 100

// timings are one driver's samples, by call.
type timings map[string]*sample

func (t timings) time(call string, work func()) {
	if t[call] == nil {
		t[call] = &sample{}
	}
	t[call].time(work)
}

func (t timings) of(call string) sample {
	if t[call] == nil {
		return nil
	}
	return *t[call]
}

func atOnce(b *testing.B, count int, work func(i int) error) {
	var group errgroup.Group
	group.SetLimit(crowd)
	for i := range count {
		group.Go(func() error { return work(i) })
	}
	h.Must(b, group.Wait())
}

// BenchmarkCalls times the controller's calls. The drivers take turns, so that they share the machine's moods.
func BenchmarkCalls(b *testing.B) {
	env := startLab(b, lab.Fuse, 2)
	ceph, ours, other := connect(b, env), palisade(b, env), startOther(b, env)
	defer ceph.close()
	drivers, took, bareTook, otherName := []*driver{ours}, map[*driver]timings{ours: {}}, timings{}, ""
	if other != nil {
		drivers, took[other], otherName = append(drivers, other), timings{}, other.name
	}
	time.Sleep(5 * time.Second)
	oursIdle, otherIdle := ours.memory(), other.memory()
	oursIdleOwn, otherIdleOwn := ours.anonymous(), other.anonymous()

	for range *rounds {
		var image string
		bareTook.time("create", func() { image = ceph.create() })
		bareTook.time("expand", func() { ceph.expand(image) })
		bareTook.time("open", func() { h.Must(b, ceph.open(image).Close()) })
		for _, d := range drivers {
			d.liveAndDie(took[d], d == ours)
			ceph.awaitEmptyTrash()
		}
	}
	for range 3 {
		for _, d := range drivers {
			d.crowd(took[d])
			ceph.awaitEmptyTrash()
		}
	}
	for _, d := range drivers {
		d.copies(took[d])
	}
	time.Sleep(5 * time.Second)

	for _, call := range []string{"create", "expand"} {
		results.add(call, "ms", took[ours].of(call), "bare librbd", bareTook.of(call), within(1.3))
	}
	for _, call := range []string{"clean publish", "clean unpublish", "refusal"} {
		results.add(call, "ms", took[ours].of(call), "bare open and close", bareTook.of("open"), within(1))
	}
	for _, row := range []struct {
		call   string
		factor float64
	}{
		{"create", 1.3}, {"expand", 1.3}, {"delete", 3}, {"restore", 3}, {"snapshot", 1.5}, {"clone", 1.5},
		{"100 creates at once", 1.5}, {"100 deletes at once", 3},
	} {
		if other == nil {
			results.add(row.call, "ms", took[ours].of(row.call), "bare open and close", bareTook.of("open"), none)
		}
		results.add(row.call, "ms", took[ours].of(row.call), otherName, took[other].of(row.call), faster(row.factor))
	}
	results.add("controller memory, idle", "MB", oursIdle, otherName, otherIdle, within(0.5))
	results.add("of that, not shared with a file", "MB", oursIdleOwn, otherName, otherIdleOwn, none)
	results.add("controller memory, after the run", "MB", ours.memory(), otherName, other.memory(), within(0.5))
	results.add("of that, not shared with a file", "MB", ours.anonymous(), otherName, other.anonymous(), none)
	if other == nil {
		results.add("controller memory, after the run", "MB", ours.memory(), "itself, idle", oursIdle, none)
	}
}

// liveAndDie takes one volume through the quick calls.
func (d *driver) liveAndDie(took timings, publishes bool) {
	var v *csi.Volume
	took.time("create", func() { v = d.create(h.Claim{}) })
	took.time("expand", func() { d.expand(v) })
	if publishes {
		took.time("clean publish", func() { h.Must(d.b, d.publish(v, node1, blockAccess)) })
		took.time("refusal", func() { h.WantCode(d.b, d.publish(v, node2, blockAccess), codes.FailedPrecondition) })
		took.time("clean unpublish", func() { h.Must(d.b, d.unpublish(v, node1)) })
	}
	took.time("delete", func() { h.Must(d.b, d.tryDelete(v)) })
}

func (d *driver) crowd(took timings) {
	volumes := make([]*csi.Volume, crowd)
	took.time("100 creates at once", func() {
		atOnce(d.b, crowd, func(i int) (err error) {
			volumes[i], err = d.tryCreate(h.Claim{})
			return err
		})
	})
	took.time("100 deletes at once", func() { atOnce(d.b, crowd, func(i int) error { return d.tryDelete(volumes[i]) }) })
}

// copies times the calls that wait for the monitor. They come back to back, as it then commits once a second.
func (d *driver) copies(took timings) {
	source := d.create(h.Claim{})
	var snapshot string
	for range slowRounds() {
		took.time("snapshot", func() { snapshot = d.snapshot(source) })
	}
	for range slowRounds() {
		took.time("clone", func() { d.create(h.Claim{FromVolume: source.GetVolumeId()}) })
	}
	for range slowRounds() {
		took.time("restore", func() { d.create(h.Claim{FromSnapshot: snapshot}) })
	}
}
