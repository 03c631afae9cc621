package blockdev

import "testing"

func TestDiscardsAndFlushesCountAsWrites(t *testing.T) {
	reads, writes, err := parseActivity("  2  3", "10 7 7 7 200 7 7 7 7 7 7 30 7 7 7 4 7")
	if err != nil || reads != (Activity{Waiting: 2, Ended: 10}) || writes != (Activity{Waiting: 3, Ended: 234}) {
		t.Errorf("got %+v, %+v, %v", reads, writes, err)
	}
	if _, _, err := parseActivity("", ""); err == nil {
		t.Error("an empty file counts as an idle device")
	}
}
