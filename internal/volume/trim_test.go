package volume

import (
	"errors"
	"fmt"
	"testing"
	"time"
)

func TestTrimEvery(t *testing.T) {
	for value, want := range map[string]TrimPeriod{
		"": 0, "7d": TrimWeekly, "Weekly": TrimWeekly, "168h\n": TrimWeekly, "1 d": TrimPeriod(day), "daily": TrimPeriod(day),
		"never": TrimNever, "Off": TrimNever, "false": TrimNever, "0": TrimNever, "0d": TrimNever,
	} {
		class, err := ParseClass(map[string]string{"pool": "rbd", "trimEvery": value})
		if err != nil || class.Node.TrimEvery != want {
			t.Errorf("trimEvery %q gave %d and %v, want %d", value, class.Node.TrimEvery, err, want)
		}
	}
	for _, value := range []string{"7", "1s", "-1h", "1w", "true", "4000d"} {
		if _, err := ParseClass(map[string]string{"pool": "rbd", "trimEvery": value}); !errors.Is(err, ErrInvalid) {
			t.Errorf("trimEvery %q gave %v", value, err)
		}
	}
}

func TestTrimsAreSpreadOverThePeriod(t *testing.T) {
	const volumes, week = 700, time.Duration(TrimWeekly)
	made := time.Date(2027, 1, 1, 12, 0, 0, 0, time.UTC)
	var byDay [7]int
	for i := range volumes {
		handle := fmt.Sprint("v1:ceph:1::10", i)
		first := TrimWeekly.TurnAfter(made, handle)
		// A trim that ends late does not shift the next.
		second := TrimWeekly.TurnAfter(first.Add(time.Hour), handle)
		if !first.After(made) || first.Sub(made) > week || second.Sub(first) != week {
			t.Fatalf("the turns of %s after %s are %s and %s", handle, made, first, second)
		}
		byDay[first.Weekday()]++
	}
	for _, count := range byDay {
		if count < volumes/7*2/3 {
			t.Fatalf("the turns fall on the days as %v", byDay)
		}
	}
}
