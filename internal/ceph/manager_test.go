package ceph

import (
	"testing"
	"time"
)

func TestAManagerThatAnswersNothingGetsNoMoreCalls(t *testing.T) {
	var calls managerCalls
	start := time.Now()
	at := func(stalls float64) time.Time { return start.Add(time.Duration(stalls * float64(managerStall))) }
	if !calls.begin(at(0)) || !calls.begin(at(0.5)) || calls.begin(at(1.5)) {
		t.Fatal("it is to take calls until it has stalled, and none after")
	}
	if calls.end(at(2)); !calls.begin(at(2.5)) {
		t.Error("one answer did not end the stall")
	}
	calls.end(at(3))
	if calls.end(at(3)); !calls.begin(at(100)) {
		t.Error("an idle manager counts as stalled")
	}
}
