package feed

import (
	"time"

	"podlink/engine/internal/timers"
)

// period is how long one delivery should keep the user busy. It grows with the node's open readers,
// because a user who takes from many in turn looks slow to each, and would pay a call for every batch.
func (s *Service) period() time.Duration {
	return timers.FeedDelivery * time.Duration(max(1, s.activeReaders.Load()))
}

// pace works out from a user's speed how many batches to ask for at once.
type pace struct {
	credit int
	since  time.Time
	taken  int
	waited time.Duration
	// busy is about the longest that a recent delivery kept the user away.
	busy time.Duration
	// decoding is how long the user last took from a Peek to its first Take.
	decoding time.Duration
}

// measure sets the credit to the number of batches that the user takes in a period. The time that
// the user spent waiting for batches does not count.
func (p *pace) measure(now time.Time, period time.Duration) {
	if busy := max(now.Sub(p.since)-p.waited, 1); !p.since.IsZero() {
		p.busy = max(busy, p.busy-p.busy/8)
		fits := period * time.Duration(p.taken) / busy
		// One burst or one stall can at most double or halve it.
		p.credit = max(1, p.credit/2, min(int(fits), 2*p.credit, maxDeliveryBatches))
	}
	p.since, p.taken, p.waited = now, 0, 0
}
