package fencing_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/palisade-csi/palisade/internal/ceph/entity"
	"github.com/palisade-csi/palisade/internal/fencing"
	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// These read as the step lists of docs/fencing.md. The exhaustive check, in test/model, has the interleavings.

const (
	handle                       = "handle"
	holder, other entity.Address = "10.0.0.1:0/1", "10.0.0.9:0/9"
)

// scene is a volume that node a holds and has mapped.
type scene struct {
	*testing.T
	volume  *fakeVolume
	fencer  *fencing.Fencer
	silence time.Duration
	events  []fencing.EventKind
}

func newScene(t *testing.T) *scene {
	v := &fakeVolume{blocklist: map[entity.Address]record.BlocklistStatus{}, now: time.Unix(1e9, 0)}
	s := &scene{T: t, volume: v}
	s.fencer = &fencing.Fencer{
		TakeoverAfter: time.Minute,
		Heartbeat: func(string) record.Heartbeat {
			return record.Heartbeat{Known: true, Age: s.silence, Silence: s.silence}
		},
		Observers: []func(fencing.Event){func(event fencing.Event) { s.events = append(s.events, event.Kind) }},
		Clock:     func() time.Time { return v.now },
	}
	s.must(v.Save(record.New(volume.Spec{Pool: "rbd", Image: "image"}, volume.Used, "0")))
	s.must(s.publish("a"))
	_, err := fencing.Update(v, func(rec *record.Record) error {
		return rec.Register(rec.Holders[0].Ticket(), record.Client{Address: holder})
	})
	s.must(err)
	s.open(holder)
	return s
}

func (s *scene) open(address entity.Address) {
	s.volume.users = append(s.volume.users, entity.User{Address: address, Name: string(address), Watching: true, Locking: true})
}

func (s *scene) publish(node string) error {
	request := record.Request{Node: node, Handle: handle, Access: volume.Access{Mode: volume.SingleNodeWriter}}
	_, err := s.fencer.Publish(s.volume, request, func(*record.Record) error { return nil })
	return err
}

func (s *scene) unpublish() error { return s.fencer.Unpublish(s.volume, "a", handle) }

func (s *scene) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scene) wantError(err error, kind volume.Kind, words string) {
	s.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		s.Fatalf("got %v, want %s with %q", err, kind, words)
	}
}

// wantSteps checks what was done to Ceph since it was last called.
func (s *scene) wantSteps(want string) {
	s.Helper()
	if got := strings.Join(s.volume.done, " "); got != want {
		s.Fatalf("the steps were %q, want %q", got, want)
	}
	s.volume.done = nil
}

func TestOnlyAHolderThatIsSilentAndNotWatchingIsTakenOver(t *testing.T) {
	s := newScene(t)
	s.wantError(s.publish("b"), volume.ErrRefused, `node "a"`)
	s.silence = time.Minute
	s.wantError(s.publish("b"), volume.ErrRefused, string(holder))
	s.wantSteps("")
	s.volume.users[0].Watching = false
	s.must(s.publish("b"))
	s.wantSteps("ledger block map unlock")
	if want := []fencing.EventKind{fencing.Refused, fencing.Refused, fencing.Fenced}; !slices.Equal(s.events, want) {
		t.Errorf("the events were %v, want %v", s.events, want)
	}
}

func TestAVolumeStaysClosedUntilItsFenceIsConfirmed(t *testing.T) {
	s := newScene(t)
	s.volume.blockErr = volume.ErrDenied
	s.wantError(s.unpublish(), volume.ErrDenied, "stays closed")
	s.wantError(s.publish("b"), volume.ErrDenied, "stays closed")
	_, err := s.fencer.Delete(s.volume)
	s.wantError(err, volume.ErrDenied, "stays closed")
	s.volume.blockErr, s.volume.done = nil, nil
	_, err = s.fencer.Delete(s.volume)
	s.must(err)
	s.wantSteps("ledger block map unlock")
	s.wantError(s.publish("b"), volume.ErrNotFound, "deleted")
}

func TestAShortEntryIsReplacedAfterAnAbandonedRepairRunsOut(t *testing.T) {
	s := newScene(t)
	s.volume.blocklist[holder] = record.ListedBriefly
	_, err := fencing.Apply(s.volume, func(rec *record.Record) { rec.BeginRepair() })
	s.must(err)
	began := s.volume.now
	s.must(s.unpublish())
	s.wantSteps("ledger unblock block ledger map unlock")
	if waited := s.volume.now.Sub(began); waited < fencing.RepairTimeout {
		t.Errorf("it waited %s for the other repair", waited)
	}
}

func TestAReleasedNodeIsRefusedUntilItIsRegranted(t *testing.T) {
	s := newScene(t)
	s.must(s.fencer.Release(s.volume, "a", "", "released by a test"))
	s.wantSteps("ledger block map unlock")
	s.wantError(s.publish("a"), volume.ErrRefused, "released by a test")
	s.must(s.fencer.Regrant(s.volume, 1))
	s.must(s.publish("a"))
}

func TestAForeignClientIsFencedOnlyByName(t *testing.T) {
	s := newScene(t)
	s.must(s.unpublish())
	s.volume.done = nil
	s.open(other)
	s.wantError(s.publish("b"), volume.ErrRefused, "--client "+string(other))
	s.wantSteps("")
	s.must(s.fencer.Condemn(s.volume, record.Target{Client: record.Client{Address: other}}))
	s.must(s.publish("b"))
}

func TestMaintenanceEvictsADeadControllerAndNeverAHolder(t *testing.T) {
	s := newScene(t)
	s.open(other)
	s.volume.controllers, s.volume.mute = []entity.Address{other}, []entity.Address{other, holder}
	_, err := s.fencer.ClearForMaintenance(s.volume)
	s.wantError(err, volume.ErrUnavailable, "does not answer")
	if s.volume.blocklist[other] == record.Unlisted || s.volume.blocklist[holder] != record.Unlisted {
		t.Errorf("the blocklist is %v", s.volume.blocklist)
	}
	s.volume.mute = nil
	_, _, err = s.fencer.ClearForPause(s.volume)
	s.must(err)
}

func TestExamineNamesEachTroubleAndChangesNothing(t *testing.T) {
	for want, spoil := range map[volume.Reason]func(*scene){
		"":                   func(*scene) {},
		volume.ForeignClient: func(s *scene) { s.open(other) },
		volume.PoolFull:      func(s *scene) { s.volume.full = volume.ErrExhausted },
		volume.HolderSilent:  func(s *scene) { s.silence = time.Minute },
		volume.MappingFenced: func(s *scene) { s.volume.users, s.volume.blocklist[holder] = nil, record.ListedBriefly },
		volume.FenceUnconfirmed: func(s *scene) {
			s.volume.blockErr = volume.ErrUnavailable
			s.wantError(s.unpublish(), volume.ErrUnavailable, "")
		},
	} {
		s := newScene(t)
		spoil(s)
		before := s.volume.stored
		health, err := s.fencer.Examine(s.volume)
		s.must(err)
		var got volume.Reason
		for _, condition := range health {
			got += condition.Reason
		}
		if got != want || s.volume.stored != before {
			t.Errorf("got %+v, want %q and the record as it was", health, want)
		}
	}
}
