package backend_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/backend"
	"github.com/palisade-csi/palisade/internal/volume"
)

func TestARetryMatchesOnlyTheVolumeThatItsOrderMade(t *testing.T) {
	east, west := volume.Segment{"zone": "east"}, volume.Segment{"zone": "west"}
	order := backend.Order{Sizes: volume.SizeRange{Required: 10, Limit: 20}, Topologies: []volume.Segment{east, west}}
	want := volume.Spec{Name: "pvc", Size: 10, Topology: east}
	for _, test := range []struct {
		change  func(*volume.Spec)
		differs string
	}{
		{func(s *volume.Spec) { s.Size = 20 }, ""},
		{func(s *volume.Spec) { s.Topology = west }, ""},
		{func(s *volume.Spec) { s.Topology = volume.Segment{"zone": "north"} }, "another topology"},
		{func(s *volume.Spec) { s.Name = "PVC" }, "another name"},
		{func(s *volume.Spec) { s.Size = 21 }, "21 bytes"},
		{func(s *volume.Spec) { s.Shared = true }, "another access mode"},
		{func(s *volume.Spec) { s.Source.Snapshot = "snapshot" }, "another source"},
		{func(s *volume.Spec) { s.Layout.DataPool = "data" }, "another class"},
		{func(s *volume.Spec) { s.RetainFor = time.Hour }, "another class"},
	} {
		have := want
		test.change(&have)
		err := order.CheckSame(have, want)
		if errors.Is(err, volume.ErrExists) != (test.differs != "") || err != nil && !strings.Contains(err.Error(), test.differs) {
			t.Errorf("%+v gave %v, want %q", have, err, test.differs)
		}
	}
}

func TestACopyIsNeverSmallerThanItsSource(t *testing.T) {
	const gib = 1 << 30
	if size, err := (backend.Order{}).SizeOfCopy(3 * gib); size != 3*gib || err != nil {
		t.Errorf("with no range it has %d bytes (%v)", size, err)
	}
	small := backend.Order{Sizes: volume.SizeRange{Required: gib, Limit: 2 * gib}}
	if _, err := small.SizeOfCopy(3 * gib); !errors.Is(err, volume.ErrOutOfRange) {
		t.Errorf("a smaller range gave %v", err)
	}
}
