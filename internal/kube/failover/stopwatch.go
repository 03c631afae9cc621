package failover

import "time"

// stopwatches time conditions by this controller's clock, so that no other machine's clock matters.
// A condition is asked about in each round for as long as it holds, and forgotten in the first that it does not.
type stopwatches struct {
	now           time.Time
	earlier, runs map[condition]time.Time
}

// A condition is what is true of a subject, such as a node or a pod. The detail tells one spell from the next.
type condition struct{ what, subject, detail string }

// nextRound with restart counts every condition from now.
func (s *stopwatches) nextRound(now time.Time, restart bool) {
	s.now, s.earlier, s.runs = now, s.runs, map[condition]time.Time{}
	if restart {
		s.earlier = nil
	}
}

// ran reports whether a condition held in the round before.
func (s *stopwatches) ran(c condition) bool {
	_, running := s.earlier[c]
	return running
}

// elapsed returns for how long a condition has held, which is zero in its first round.
func (s *stopwatches) elapsed(holds bool, c condition) time.Duration {
	if !holds {
		return 0
	}
	since, running := s.earlier[c]
	if !running {
		since = s.now
	}
	s.runs[c] = since
	return s.now.Sub(since)
}
