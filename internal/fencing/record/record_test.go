package record_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/palisade-csi/palisade/internal/fencing/record"
	"github.com/palisade-csi/palisade/internal/volume"
)

// A swap goes by value. If these steps left the record as it was, a swap that was decided on before them would pass.
func TestRecordNeverComesBack(t *testing.T) {
	for name, c := range map[string]struct{ before, steps []string }{
		"a repair, which may have lifted a fence": {[]string{"register 7", "revoke 1"}, []string{"repair", "repaired"}},
		"a client that came and went":             {nil, []string{"register 7", "deregister 7"}},
		"an intent that is repeated":              {[]string{"intend"}, []string{"intend"}},
	} {
		before := append([]string{"grant a", "ticket a"}, c.before...)
		if newStory(t, before...).stored == newStory(t, append(before, c.steps...)...).stored {
			t.Errorf("%s leaves no trace", name)
		}
	}
}

func TestUnchangedRecordNeedsNoWrite(t *testing.T) {
	if once, twice := newStory(t, "grant a"), newStory(t, "grant a", "grant a"); once.stored != twice.stored {
		t.Fatalf("a repeated grant changed %s to %s", once.stored, twice.stored)
	}
}

func TestAnyOrderOfStepsKeepsTheInvariants(t *testing.T) {
	steps := []string{
		"grant %c", "grant %c reader", "ticket %c", "retire %c", "retire %c rebooted", "intend", "register %d", "register %d",
		"deregister %d", "advance %d formatting", "advance %d used", "revoke %d", "release %d", "confirm %d", "repair", "repaired", "repaired",
	}
	for seed := range uint64(25) {
		random, s := rand.New(rand.NewPCG(seed, 0)), newStory(t)
		for range 100 {
			old := s.load()
			step := strings.NewReplacer("%c", string(rune('a'+random.IntN(2))), "%d", fmt.Sprint(1+random.Uint64N(old.Epoch+1))).
				Replace(steps[random.IntN(len(steps))])
			_ = s.do(step) // most are refused
			if err := checkStep(old, s.load(), step); err != nil {
				t.Fatalf("seed %d: %s took %q to %q: %v", seed, step, summary(old), summary(s.load()), err)
			}
		}
	}
}

func checkStep(old, next *record.Record, step string) error {
	switch {
	case next.Epoch < old.Epoch, next.Stored() != old.Stored() && next.Revision <= old.Revision:
		return errors.New("a counter did not rise")
	case old.Content == volume.Used && next.Content != volume.Used:
		return errors.New("a used volume can be formatted")
	case next.Epoch > old.Epoch && !old.Settled():
		return errors.New("a grant was made during a fence")
	}
	for _, holder := range next.Holders {
		for _, rival := range next.Rivals(holder.Access) {
			if holder.State == record.Granted && (rival.State == record.Granted || rival.Client != nil) && rival.Epoch != holder.Epoch {
				return errors.New("two rivals hold the volume")
			}
		}
	}
	for _, target := range old.Targets() {
		if step != "confirm "+strings.TrimPrefix(string(target.Address), addressPrefix) && next.Settled() {
			return errors.New("a fence ended unconfirmed")
		}
	}
	return nil
}

func TestUnreadableRecordsAreRefused(t *testing.T) {
	good := newStory(t, "grant a", "ticket a", "register 7").stored
	for stored, want := range map[string]string{
		good[:len(good)/2]: "unexpected end",
		"null":             "no format version",
		strings.Replace(good, `"format":1`, `"format":6`, 1): "upgrade",
		strings.Replace(good, `"ready"`, `"odd"`, 1):         "unknown phase",
		strings.Replace(good, `"blank"`, `""`, 1):            "unknown content",
		strings.Replace(good, `"granted"`, `"odd"`, 1):       `state "odd"`,
		strings.Replace(good, `"epoch":1`, `"epoch":0`, 1):   "at epoch 1 of 0",
		strings.Replace(good, ":0/7", ":0/0", 1):             "whole host",
		good + strings.Repeat(" ", record.MaxRecordSize):     "at most 1048576",
	} {
		_, err := record.Decode(stored)
		if !errors.Is(err, record.ErrUnreadable) || volume.KindOf(err) != volume.ErrRefused || !strings.Contains(err.Error(), want) {
			t.Errorf("%.300s: got %v, want a refusal with %q", stored, err, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(`{"format":1,"epoch":2,"phase":"ready","content":"used","holders":[{"node":"a","epoch":2,"state":"revoking",` +
		`"client":{"address":"10.0.0.1:0/7"}}],"strays":[{"address":"[fd00::1]:0/8"}],"snapshots":[{"token":"1"}]}`)
	f.Fuzz(func(t *testing.T, stored string) {
		rec, err := record.Decode(stored)
		if err != nil {
			if !errors.Is(err, record.ErrUnreadable) {
				t.Fatal(err)
			}
			return
		}
		for _, target := range rec.Targets() {
			if err := target.Address.CheckSingle(); err != nil {
				t.Fatal(err)
			}
		}
		if encoded, err := rec.Encode(); err == nil {
			if again, err := record.Decode(encoded); err != nil || summary(again) != summary(rec) {
				t.Fatalf("%s does not read back: %v", encoded, err)
			}
		}
	})
}
