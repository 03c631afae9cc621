package chaos

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"
)

const (
	blockSize = 4096
	// Each slot of a block volume is in an object of its own, so the slots lie on different OSDs.
	slots      = 3
	slotStride = 4 << 20
)

// What the checks can find.
var (
	errLateWrite = errors.New("a write of an earlier holder landed after a later holder's turn began")
	errLostWrite = errors.New("an acknowledged write is lost")
	errGarbage   = errors.New("a block holds what nobody wrote to it")
)

// stamp names one write. A block holds it over and over, and the zero stamp is a block never written.
type stamp struct{ volume, pod, serial, slot uint32 }

func (s stamp) String() string { return fmt.Sprintf("write %d of pod %d", s.serial, s.pod) }

func (s stamp) block() []byte {
	var one []byte
	for _, field := range []uint32{s.volume, s.pod, s.serial, s.slot} {
		one = binary.BigEndian.AppendUint32(one, field)
	}
	return bytes.Repeat(one, blockSize/len(one))
}

func stampOf(block []byte) (s stamp, whole bool) {
	field := func(i int) uint32 { return binary.BigEndian.Uint32(block[4*i:]) }
	s = stamp{field(0), field(1), field(2), field(3)}
	return s, bytes.Equal(block, s.block())
}

// access is a read that succeeded, or an attempt to write and fsync.
type access struct {
	slot         int
	value        stamp
	write, acked bool
	torn         bool
	// cached is set for a write that succeeded, and whose fsync was left for later.
	cached bool
	// began and ended are the ticks of the tenant around a write.
	began, ended int64
}

// checkHistory takes the accesses of a volume's pods, in the order of their grants, each in its own order.
//
// It requires that one register for each slot, used by one pod after the other, explains them all. A write that
// failed may have landed, but only before the slot is next read or written. That is stricter than linearizability,
// which lets such a write land at any later time, and it needs no clock.
func checkHistory(pods [][]access) error {
	var known [slots]stamp
	var doubtful [slots][]stamp
	written := map[stamp]bool{{}: true}
	for _, a := range slices.Concat(pods...) {
		written[a.value] = written[a.value] || a.write
	}
	for i, accesses := range pods {
		var touched [slots]bool
		for _, a := range accesses {
			if a.write && !a.acked {
				doubtful[a.slot] = append(doubtful[a.slot], a.value)
				continue
			}
			if want := known[a.slot]; !a.write && (a.torn || a.value != want && !slices.Contains(doubtful[a.slot], a.value)) {
				kind := errLostWrite
				switch {
				case a.torn || !written[a.value] || a.value != (stamp{}) && int(a.value.slot) != a.slot:
					kind = errGarbage
				case touched[a.slot] && a.value.pod != uint32(i+1), a.value.pod > uint32(i+1):
					kind = errLateWrite
				}
				return fmt.Errorf("%w: pod %d read %s in slot %d, after %s", kind, i+1, a.value, a.slot, want)
			}
			known[a.slot], doubtful[a.slot], touched[a.slot] = a.value, nil, true
		}
	}
	return nil
}

func TestChecker(t *testing.T) {
	first, second, third := stamp{1, 1, 1, 0}, stamp{1, 1, 2, 0}, stamp{1, 2, 1, 0}
	read := func(s stamp) access { return access{value: s} }
	acked := func(s stamp) access { return access{value: s, write: true, acked: true} }
	failed := func(s stamp) access { return access{value: s, write: true} }
	for name, c := range map[string]struct {
		pods [][]access
		want error
	}{
		"a failed write may land":      {[][]access{{acked(first), failed(second)}, {read(second)}}, nil},
		"or not":                       {[][]access{{acked(first), failed(second)}, {read(first)}}, nil},
		"but not after the next read":  {[][]access{{acked(first), failed(second)}, {read(first), read(second)}}, errLateWrite},
		"nor over the next write":      {[][]access{{failed(second)}, {acked(third), read(second)}}, errLateWrite},
		"an acknowledged write stays":  {[][]access{{acked(first), acked(second)}, {read(first)}}, errLostWrite},
		"and is never formatted away":  {[][]access{{acked(first)}, {}, {read(stamp{})}}, errLostWrite},
		"a fenced pod sees no heir":    {[][]access{{read(third)}, {acked(third)}}, errLateWrite},
		"another volume's write shows": {[][]access{{read(stamp{2, 1, 1, 0})}}, errGarbage},
		"and so does half a block":     {[][]access{{acked(first), {value: first, torn: true}}}, errGarbage},
	} {
		if err := checkHistory(c.pods); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
