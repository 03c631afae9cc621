package rbd

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// Librbd reports a clone's extents and its parent's in any order, overlapping, and past the window.
func TestMergedExtentsCoverTheSameBytesOfTheWindow(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(longest int64) Extent { return Extent{Offset: random.Int64N(40), Length: random.Int64N(longest)} }
	for range 2000 {
		window, extents := pick(40), make([]Extent, random.IntN(8))
		for i := range extents {
			extents[i] = pick(10)
		}
		var want []Extent
		for at := window.Offset; at < window.end(); at++ {
			switch last := len(want) - 1; {
			case !slices.ContainsFunc(extents, func(e Extent) bool { return e.Offset <= at && at < e.end() }):
			case last >= 0 && want[last].end() == at:
				want[last].Length++
			default:
				want = append(want, Extent{Offset: at, Length: 1})
			}
		}
		if got := merge(slices.Clone(extents), window); !slices.Equal(got, want) {
			t.Fatalf("%v in %v gave %v, want %v", extents, window, got, want)
		}
	}
}
