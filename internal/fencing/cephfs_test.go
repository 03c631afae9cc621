package fencing_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

func newCephFSScene(t *testing.T) *scene {
	s := newScene(t)
	_, err := fencing.Apply(s.volume, func(rec *record.Record) { rec.Spec.Subvolume.Path = "/volumes/csi/a/b" })
	s.must(err)
	s.volume.done = nil
	return s
}

func TestACephFSFenceWaitsForTheSessionToGo(t *testing.T) {
	s := newCephFSScene(t)
	s.volume.mdsErr = volume.ErrUnavailable.Errorf("no MDS")
	s.volume.users = nil
	for _, err := range []error{s.fencer.Unpublish(s.volume, "a", handle), s.publish("b")} {
		if !errors.Is(err, volume.ErrUnavailable) {
			t.Fatalf("with no MDS: got %v", err)
		}
	}
	s.open(holder)
	s.volume.mdsErr, s.volume.done = nil, nil
	s.must(s.publish("b"))
	if steps := strings.Join(s.volume.done, " "); strings.Count(steps, "barrier") != 2 || strings.Contains(steps, "lock") {
		t.Errorf("the steps were %q, want the MDS asked until the session has gone", steps)
	}
}

func TestAForeignMountOfCephFSIsNoObstacle(t *testing.T) {
	s := newCephFSScene(t)
	s.must(s.fencer.Unpublish(s.volume, "a", handle))
	s.open(other)
	s.must(s.publish("b"))
	_, err := s.fencer.BeginStage(s.volume, fencing.Staging{Node: "b", Handle: handle})
	s.must(err)
}
