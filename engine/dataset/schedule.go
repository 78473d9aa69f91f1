package dataset

import (
	"cmp"
	"slices"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/timers"
)

const (
	// maxAheadBytes bounds a pass's default window, however many workers there are.
	maxAheadBytes = 1 << 30
	// A worker that has been idle for staleAfter of its answers is tried as if it were fast. If it
	// is still slow, that costs the user one part in as many.
	staleAfter = 20
	// stretch is how many windows ahead idle workers go while the next batch is missing.
	stretch = 8
	// muchSlower is the ratio of paces from which a worker counts as slow.
	muchSlower = 4
)

// schedule orders whatever can be ordered now.
func (d *Dataset) schedule() {
	if d.closed != nil || !d.isGathered() || d.options.checkAgainst(*d.spec) != nil || d.checkAgreement() != nil {
		return
	}
	now := time.Now()
	// What the current pass does not need goes to the next epoch.
	spare := 0
	if len(d.passes) == 0 && d.ahead != nil {
		spare = d.ahead.budget()
	}
	for _, p := range d.passes {
		if !p.planned {
			p.plan()
		}
		if left := p.schedule(p.budget(), now); p == d.current && p.start.epoch < MaxNumber && !d.spec.Keyed {
			if spare = left; spare > 0 && d.ahead == nil {
				d.ahead = &Pass{dataset: d, start: position{epoch: p.start.epoch + 1}}
				d.ahead.plan()
			}
		}
	}
	if d.ahead != nil && spare > 0 {
		d.ahead.schedule(spare, now)
	}
}

// budget is how much of the pass may be ahead of the user, in batches or else in splits.
func (p *Pass) budget() int {
	d := p.dataset
	if d.spec.Splits {
		return p.width
	}
	_, window := d.limits(d.threads())
	return window
}

// schedule returns what is left of the budget once the pass has ordered all that it needs.
func (p *Pass) schedule(budget int, now time.Time) (spare int) {
	if p.dataset.spec.Splits {
		return p.scheduleSplits(budget, now)
	}
	return p.scheduleRuns(budget, now)
}

func (d *Dataset) threads() int {
	threads := 0
	for _, w := range d.usable {
		threads += w.threads
	}
	return max(threads, 1)
}

// chunk is how many batches to order at once: what the user takes in a moment, the source makes in
// one, and one delivery holds.
func (d *Dataset) chunk() int {
	return max(1, min(d.pace.Credit, int(timers.FeedDelivery/max(d.sourceTime, 1)), delivery.MaxWeight/max(d.weight, 1)))
}

// limits returns the size of an order, and how many batches may be ahead of the user for that many sources.
func (d *Dataset) limits(sources int) (chunk, window int) {
	chunk = d.chunk()
	if prefetch := d.options.Prefetch; prefetch > 0 {
		return max(1, min(chunk, prefetch/2)), prefetch * sources
	}
	weight := chunk * max(d.weight, 1)
	orders := max(2, min(delivery.Window, delivery.WindowWeight/weight))
	if d.weight == 0 {
		orders = 2 // the first batches may be huge
	}
	return chunk, chunk * max(2, min(orders*sources, maxAheadBytes/weight))
}

// scheduleRuns orders strictly from the front, so that no batch waits for a worker that a later one took.
func (p *Pass) scheduleRuns(window int, now time.Time) (spare int) {
	d := p.dataset
	chunk, _ := d.limits(1)
	for i := 0; i < len(p.tracks); i++ {
		t := p.tracks[i]
		if t.failure != nil {
			return 0
		}
		if !t.needsAttempt() {
			continue
		}
		alone := t.isSuspect()
		n := int(min(int64(chunk), t.limit-t.next))
		if alone {
			n = 1
		}
		ahead := t.next - p.step + int64(n)
		if t.next == p.step {
			ahead = 0 // the window may have shrunk
		}
		if ahead > int64(p.stretched(window)) || !t.mayRetry(now) {
			return 0
		}
		w := d.choose(t, now, func(w *worker, pace time.Duration) time.Duration { return time.Duration(w.owed+n) * pace })
		if w == nil && len(t.attempts) > 0 {
			continue
		}
		if w == nil || alone && w.owed > 0 || ahead > int64(window) && w.owed >= 2*chunk*w.threads {
			return 0
		}
		if t.next+int64(n) < t.limit {
			p.tracks = slices.Insert(p.tracks, i+1, t.cut(n))
		}
		t.addAttempt(w).order(n, alone, now)
	}
	return window - int(min(p.steps-p.step, int64(window)))
}

// stretched is the window for workers that would otherwise be idle.
func (p *Pass) stretched(window int) int {
	d, first := p.dataset, p.tracks[0]
	if d.options.Prefetch > 0 || d.weight == 0 || p == d.ahead || len(first.held) > 0 || !first.needsWork() {
		return window
	}
	return max(window, min(stretch*window, min(d.threads()*delivery.WindowWeight, maxAheadBytes)/d.weight))
}

// scheduleSplits keeps up to slots splits open. One whose end has arrived leaves its slot to the next,
// which is then ready by its turn.
func (p *Pass) scheduleSplits(slots int, now time.Time) (spare int) {
	if p.lacksKeys() {
		return 0
	}
	chunk, window := p.dataset.limits(1)
	for i := 0; slots > 0 && i < 2*p.width && p.step < p.steps; i++ {
		if p.openSplits(i + 1); i == len(p.tracks) {
			break
		}
		if t := p.tracks[i]; t.next < t.limit {
			slots--
			t.scheduleSplit(chunk, window, now)
		}
	}
	switch {
	case p.steps-p.step <= int64(window*p.width):
		return p.width
	case p.steps == endless && len(p.unopened) == 0:
		return slots
	default:
		return 0
	}
}

func (t *track) scheduleSplit(chunk, window int, now time.Time) {
	if !t.needsWork() || !t.mayRetry(now) {
		return
	}
	d := t.dataset()
	if t.needsAttempt() {
		// A split stays with its worker, so small differences in pace are not trusted.
		w := d.choose(t, now, func(w *worker, pace time.Duration) time.Duration {
			return time.Duration(w.streams+1) * max(pace, d.typical*3/2)
		})
		if w != nil {
			t.addAttempt(w)
		}
	}
	alone := t.isSuspect()
	if alone {
		chunk, window = 1, len(t.held)+min(1, window-len(t.held))
	}
	for _, a := range t.attempts {
		for a.inReach() && (t.arrived()+a.owed+chunk <= window || len(t.held)+a.owed == 0) {
			if w := a.worker; w.isFull() || alone && w.owed > 0 {
				a.block(now)
				break
			}
			a.order(chunk, alone, now)
		}
	}
}

// needsAttempt reports whether no worker can be counted on for the track's next batch.
func (t *track) needsAttempt() bool {
	return t.needsWork() && !slices.ContainsFunc(t.attempts, func(a *attempt) bool {
		return !a.late && (a.inReach() || a.refused && a.session.Err() == nil) // a worker that drains makes what it has accepted
	})
}

// choose returns the worker that would be done soonest with a track, by a cost that grows with its
// pace. Those that are nearly as good take turns, so that all are used. It may return nil.
func (d *Dataset) choose(t *track, now time.Time, cost func(w *worker, pace time.Duration) time.Duration) (chosen *worker) {
	var least time.Duration
	for _, final := range []bool{false, true} {
		for _, w := range d.usable {
			if w.isFull() || !t.couldUse(w, now) {
				continue
			}
			switch c := max(cost(w, w.paceAt(now)), 1); {
			case !final:
				least = min(cmp.Or(least, c), c)
			case c <= least+least/8 && (chosen == nil || w.placed < chosen.placed):
				chosen = w
			}
		}
	}
	return chosen
}

// paceAt is about how long the worker takes for a batch.
func (w *worker) paceAt(now time.Time) time.Duration {
	typical := cmp.Or(w.dataset.typical, timers.DatasetPatience)
	silence := now.Sub(w.since)
	switch {
	case w.owed > 0:
		return max(cmp.Or(w.pace, typical), silence/time.Duration(w.owed))
	case w.pace == 0 || silence > staleAfter*min(w.latency, timers.DatasetPatience):
		return typical
	default:
		return w.pace
	}
}

// measure takes in what an answer says of its worker and of the batches.
func (d *Dataset) measure(w *worker, got *arrival, reply *made, now time.Time) {
	w.latency, w.since = now.Sub(w.since), now
	w.batches += int64(len(got.batches))
	w.spent += max(reply.spent, 0)
	if count := time.Duration(reply.count); count > 0 {
		// One slow answer says more about its batches, or about warming up, than about the worker.
		sample := max(w.latency/count, 1)
		w.pace, w.lastPace = blend(w.pace, min(sample, cmp.Or(w.lastPace, d.typical, sample))), sample
		d.sourceTime = blend(d.sourceTime, max(reply.spent/count, 1))
		d.typical = w.pace
		for _, other := range d.usable {
			d.typical = min(d.typical, cmp.Or(other.pace, w.pace))
		}
	}
	if n := len(got.batches); n > 0 {
		total := 0
		for i := range got.batches {
			total += delivery.Weight(got.batches[i])
		}
		d.weight = max(total/n, blend(d.weight, total/n), 1)
	}
}

// blend moves an average a quarter of the way to a sample.
func blend[T int | time.Duration](average, sample T) T {
	return sample + (cmp.Or(average, sample)-sample)*3/4
}
