package metrics

import "time"

// Stopwatch adds up the time in which it has been started more often than stopped. It has no lock.
type Stopwatch struct {
	running int
	since   time.Time
	sum     time.Duration
}

// Start begins a run, which may overlap others.
func (s *Stopwatch) Start(now time.Time) {
	if s.running++; s.running == 1 {
		s.since = now
	}
}

// Stop ends a run.
func (s *Stopwatch) Stop(now time.Time) {
	if s.running--; s.running == 0 {
		s.sum += now.Sub(s.since)
	}
}

// Set is Start or Stop for runs that never overlap. It reads the clock only if there is a change.
func (s *Stopwatch) Set(running bool) {
	if running && s.running == 0 {
		s.Start(time.Now())
	} else if !running && s.running > 0 {
		s.Stop(time.Now())
	}
}

// Total returns the time so far, with that of a run which has not ended.
func (s *Stopwatch) Total(now time.Time) time.Duration {
	if s.running > 0 {
		return s.sum + now.Sub(s.since)
	}
	return s.sum
}
