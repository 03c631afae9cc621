package fencing

import (
	"errors"
	"testing"

	"github.com/palisade-csi/palisade/internal/lab"
	"github.com/palisade-csi/palisade/test/harness"
)

func TestRacingControllersGrantOneNode(t *testing.T) {
	takeTurn(t)
	const rounds, roundsPerWrite = 200, 40
	v := create(t, block)
	nodes := [2]string{steadyA, steadyB}
	sides := [2]*harness.Volume{v, v.Via(startController(t, lab.Driver{}))}
	var wins [2]int
	var epoch uint64
	data := make([]byte, pageSize)
	for round := range rounds {
		start := make(chan struct{})
		var results [2]<-chan error
		for i := range sides {
			results[i] = inBackground(func() error { <-start; return sides[i].Publish(nodes[i]) })
		}
		close(start)
		errs := [2]error{<-results[0], <-results[1]}
		winner := 0
		if errs[0] != nil {
			winner = 1
		}
		if errs[winner] != nil {
			t.Fatalf("round %d has no winner: %v", round, errors.Join(errs[:]...))
		}
		wins[winner]++
		wantInUse(t, errs[1-winner], v, nodes[winner])
		wantHolders(t, v, nodes[winner]+":granted")
		if now := recordOf(t, v).Epoch; now != epoch+1 {
			t.Fatalf("round %d took the epoch from %d to %d", round, epoch, now)
		}
		epoch++

		if round%roundsPerWrite == 0 {
			if v.Stage(nodes[1-winner]) == nil {
				t.Fatalf("the loser of round %d staged the volume", round)
			}
			pod := v.Attach(nodes[winner])
			if round > 0 || !isEncrypted(v) { // dm-crypt makes noise of zeroes
				pod.Want(0, data)
			}
			data = pod.Fill(0)
			lockHolder(t, v, nodes[winner])
			pod.Detach()
		}
		harness.Must(t, sides[round%2].Unpublish(nodes[winner]))
	}
	t.Log("wins of each controller:", wins)
}

// The closest race there can be: one controller has found the volume free, and the other grants it.
func TestPublishThatLostTheRaceIsRefused(t *testing.T) {
	takeTurn(t)
	slow, v := startController(t, lab.Driver{}), create(t, block)
	reached, resume := env.PauseAt(t, slow, "publish.checked")
	late := inBackground(func() error { return v.Via(slow).Publish(steadyA) })
	reached()
	winner := use(t, v, steadyB)
	resume()
	wantInUse(t, <-late, v, steadyB, winner.client)
	winner.wantWorking(t)
}
