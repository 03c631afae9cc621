package schedule

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // for CRON_TZ=, whatever the image has

	"github.com/robfig/cron/v3"
)

const shortestInterval = 10 * time.Second

// turns are the times at which a schedule makes a snapshot.
type turns struct{ cron.Schedule }

// The library knows Sunday only as 0, and crontabs also have it as 7.
var (
	sunday       = regexp.MustCompile(`(^|,)7(,|$)`)
	toSunday     = regexp.MustCompile(`(^|,)([0-6])-7(,|$)`)
	zonePrefixes = regexp.MustCompile(`^(CRON_)?TZ=`)
)

func parseTurns(line string) (turns, error) {
	fields := strings.Fields(strings.Trim(line, `"'`))
	zone := "TZ=UTC"
	if len(fields) > 0 && zonePrefixes.MatchString(fields[0]) {
		zone, fields = fields[0], fields[1:]
	}
	// The library accepts such a field, and then searches five years for a match, a minute at a time.
	if slices.ContainsFunc(fields, func(field string) bool { return strings.Trim(field, ",") == "" }) {
		return turns{}, errors.New("a field is empty")
	}
	if len(fields) == 5 {
		fields[4] = toSunday.ReplaceAllString(sunday.ReplaceAllString(fields[4], "${1}0$2"), "$1$2-6,0$3")
	}
	parsed, err := cron.ParseStandard(zone + " " + strings.ToLower(strings.Join(fields, " ")))
	if err != nil {
		return turns{}, err
	}
	if delay, isInterval := parsed.(cron.ConstantDelaySchedule); isInterval {
		if delay.Delay < shortestInterval {
			return turns{}, fmt.Errorf("the interval is under %s", shortestInterval)
		}
		parsed = interval(delay.Delay)
	}
	if parsed.Next(time.Now()).IsZero() {
		return turns{}, errors.New("that day never comes")
	}
	return turns{parsed}, nil
}

// interval counts from a fixed time, so that every controller has the same turns. The library's counts from now.
type interval time.Duration

func (i interval) Next(after time.Time) time.Time {
	return after.Truncate(time.Duration(i)).Add(time.Duration(i))
}

// due reports whether a turn has come after since.
func (t turns) due(since, now time.Time) bool {
	next := t.Next(since)
	return !next.IsZero() && !next.After(now)
}

// latest returns the last turn that has come. One must be due.
func (t turns) latest(since, now time.Time) time.Time {
	// Cron can only count forwards, and a year can have half a million turns. So start close to now.
	for back := time.Minute; now.Add(-back).After(since); back *= 2 {
		if t.due(now.Add(-back), now) {
			since = now.Add(-back)
		}
	}
	for t.due(since, now) {
		since = t.Next(since)
	}
	return since.UTC()
}
