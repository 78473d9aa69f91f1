package feed

import "time"

// deliveryTime is how long one delivery should keep a user busy. It is long enough to
// hide a call's cost, and short enough that a slow trainer is sent one batch at a time.
const deliveryTime = 2 * time.Millisecond

// pace works out from a user's speed how many batches to ask for at once.
type pace struct {
	appetite int
	since    time.Time
	taken    int
	waited   time.Duration
}

// measure closes a period. The time that the user waited for batches does not count.
func (p *pace) measure(now time.Time) {
	if busy := max(now.Sub(p.since)-p.waited, 1); !p.since.IsZero() {
		fits := deliveryTime * time.Duration(p.taken) / busy
		p.appetite = int(max(1, min(fits, time.Duration(2*p.appetite), maxDeliveryBatches)))
	}
	p.since, p.taken, p.waited = now, 0, 0
}
