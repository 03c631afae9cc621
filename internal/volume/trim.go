package volume

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strings"
	"time"
)

// TrimPeriod is how often a mounted filesystem is trimmed. Zero leaves it to the node.
type TrimPeriod time.Duration

// The periods that have a name.
const (
	TrimNever  = TrimPeriod(-1)
	TrimWeekly = TrimPeriod(7 * day)
)

const shortestTrimPeriod = 5 * time.Second

// ParseTrimPeriod reads a duration, or a word for one.
func ParseTrimPeriod(name, value string) (TrimPeriod, error) {
	word := strings.ToLower(Clean(value))
	period, ok := parseDuration(word)
	switch {
	case ok && period == 0, slices.Contains([]string{"never", "off", "false", "no", "none"}, word):
		return TrimNever, nil
	case word == "daily":
		return TrimPeriod(day), nil
	case word == "weekly":
		return TrimWeekly, nil
	case ok && period >= shortestTrimPeriod:
		return TrimPeriod(period), nil
	}
	return 0, ErrInvalid.Errorf("%s is %.32q: allowed are never, and durations such as 12h or 7d, from %s to %dd",
		name, value, shortestTrimPeriod, longestDays)
}

// TurnAfter returns a volume's first turn after a time. Turns are a period apart, and the handle decides where in
// the period they lie. So volumes that were made together are not trimmed together, on one node or on many.
func (p TrimPeriod) TurnAfter(last time.Time, handle string) time.Time {
	period := time.Duration(p)
	digest := sha256.Sum256([]byte(handle))
	offset := time.Duration(binary.BigEndian.Uint64(digest[:]) % uint64(period))
	return last.Add(-offset).Truncate(period).Add(offset + period)
}
