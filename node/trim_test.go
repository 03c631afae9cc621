package node

import (
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/palisade-csi/palisade/internal/volume"
)

func TestWhatIsTrimmed(t *testing.T) {
	const hourly = volume.TrimPeriod(time.Hour)
	for name, c := range map[string]struct {
		change       func(*attachment)
		ofNode, want volume.TrimPeriod
	}{
		"by default":       {func(*attachment) {}, 0, volume.TrimWeekly},
		"off on the node":  {func(*attachment) {}, volume.TrimNever, volume.TrimNever},
		"on in the class":  {func(a *attachment) { a.Options.TrimEvery = hourly }, volume.TrimNever, hourly},
		"off in the class": {func(a *attachment) { a.Options.TrimEvery = volume.TrimNever }, hourly, volume.TrimNever},
		"block":            {func(a *attachment) { a.Access.Block = true }, hourly, volume.TrimNever},
		"read-only":        {func(a *attachment) { a.Access.ReadOnly = true }, hourly, volume.TrimNever},
		"mounted ro":       {func(a *attachment) { a.MountFlags = []string{"ro"} }, hourly, volume.TrimNever},
		"notrim":           {func(a *attachment) { a.Options.MapOptions = []string{"notrim"} }, hourly, volume.TrimNever},
		"being unstaged":   {func(a *attachment) { a.Phase = phaseUnstaging }, hourly, volume.TrimNever},
	} {
		a := stagedAt("/staging")
		c.change(a)
		if got := a.trimPeriod(c.ofNode); got != c.want {
			t.Errorf("%s: the period is %d, want %d", name, got, c.want)
		}
	}
}

func TestTrimsInChunksAndRests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The second chunk touches a free extent of three, and the filesystem ends before its device does.
		discards := []int64{1, 3 * trimChunk, 3 * trimChunk}
		var starts []int64
		began := time.Now()
		total, err := inChunks(t.Context(), 9*trimChunk, func(start, _ int64) (int64, error) {
			starts = append(starts, start/trimChunk)
			if len(starts) > len(discards) {
				return 0, io.EOF
			}
			time.Sleep(time.Second)
			return discards[len(starts)-1], nil
		})
		must(t, err)
		if !slices.Equal(starts, []int64{0, 1, 2, 5}) || total != 1+6*trimChunk || time.Since(began) != 6*time.Second {
			t.Errorf("the chunks began at %v, discarded %d bytes and took %s", starts, total, time.Since(began))
		}
	})
}
