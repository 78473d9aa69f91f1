package delivery

import "time"

// Pace works out from a user's speed how many batches to ask for at once.
type Pace struct {
	// Credit is that number. It starts as 1.
	Credit int
	// The reader adds to these the batches that the user takes, and the time spent waiting for them.
	Taken  int
	Waited time.Duration
	// Busy is about the longest that a recent delivery kept the user away.
	Busy time.Duration

	since time.Time
}

// Measure sets the credit to the number of batches that the user takes in a period. The time that
// the user spent waiting for batches does not count.
func (p *Pace) Measure(now time.Time, period time.Duration) {
	if busy := max(now.Sub(p.since)-p.Waited, 1); !p.since.IsZero() {
		p.Busy = max(busy, p.Busy-p.Busy/8)
		fits := period * time.Duration(p.Taken) / busy
		// One burst or one stall can at most double or halve it.
		p.Credit = max(1, p.Credit/2, min(int(fits), 2*p.Credit, MaxBatches))
	}
	p.since, p.Taken, p.Waited = now, 0, 0
}
