// Package stopwatch measures every silence: for how long a heartbeat, a lease or a condition has stayed as it is.
// It goes by the observer's clock alone, so no other machine's clock matters. The caller passes the time in.
package stopwatch

import "time"

// Gaps says what a pause between two observations counts for. An observer that could not look has seen no silence.
// The zero value counts every pause in full.
type Gaps struct {
	// Counted is the longest pause that counts as silence.
	Counted time.Duration
	// Restart is the pause after which the silence counts from zero again, as the other side needs time to recover too.
	Restart time.Duration
}

// Stopwatch measures for how long an observed value has not changed. It is for one goroutine at a time.
type Stopwatch[V comparable] struct {
	Gaps Gaps

	value    V
	observed time.Time
	elapsed  time.Duration
}

// Observe takes the value as it is now, and returns for how long it has been so. That is zero for a new value.
func (s *Stopwatch[V]) Observe(value V, now time.Time) time.Duration {
	pause := now.Sub(s.observed)
	switch {
	case !s.Shows(value), s.Gaps.Restart > 0 && pause > s.Gaps.Restart:
		s.elapsed = 0
	case s.Gaps.Counted == 0 || pause <= s.Gaps.Counted:
		s.elapsed += pause
	}
	s.value, s.observed = value, now
	return s.elapsed
}

// Shows reports whether that is the value which was last observed.
func (s *Stopwatch[V]) Shows(value V) bool { return s.Started() && s.value == value }

// Started reports whether anything has been observed.
func (s *Stopwatch[V]) Started() bool { return !s.observed.IsZero() }

// Elapsed returns what Observe last did.
func (s *Stopwatch[V]) Elapsed() time.Duration { return s.elapsed }

// Rounds times many conditions, for an observer that looks at all of them in each round.
// A condition is forgotten after a round that does not observe it. The zero value is ready for use.
type Rounds[C comparable] struct {
	now               time.Time
	previous, current map[C]Stopwatch[C]
}

// Begin starts a round.
func (r *Rounds[C]) Begin(now time.Time) {
	r.now, r.previous, r.current = now, r.current, map[C]Stopwatch[C]{}
}

// Restart counts every condition from this round.
func (r *Rounds[C]) Restart() { r.previous = nil }

// Observe notes that a condition holds, and returns for how long it has. That is zero in its first round.
func (r *Rounds[C]) Observe(condition C) time.Duration {
	watch := r.previous[condition]
	elapsed := watch.Observe(condition, r.now)
	r.current[condition] = watch
	return elapsed
}

// HeldBefore reports whether the previous round observed the condition.
func (r *Rounds[C]) HeldBefore(condition C) bool {
	_, held := r.previous[condition]
	return held
}
