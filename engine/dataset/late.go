package dataset

import (
	"cmp"
	"slices"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// lateness compares an attempt with what the best worker would have done.
type lateness struct {
	// since is when the wait for its next answer began. Its worker then owed queued batches.
	since  time.Time
	queued int
	// debt adds up the delays of earlier answers, so that a split also leaves a worker that is always a little late.
	debt time.Duration
	late bool
	// blocked says that it waits for its worker to be free, and yielding that its split is moving to a new worker.
	blocked, yielding bool
}

func (a *attempt) startClock(now time.Time) { a.since, a.queued = now, max(a.worker.owed, 1) }

func (a *attempt) block(now time.Time) {
	if a.orders == 0 && !a.blocked {
		a.blocked = true
		a.startClock(now)
		a.track.dataset().checkLater()
	}
}

func (a *attempt) delay(now time.Time) time.Duration {
	typical := cmp.Or(a.track.dataset().typical, timers.DatasetPatience)
	return a.debt + now.Sub(a.since) - muchSlower*typical*time.Duration(a.queued)
}

// patience grows fourfold with each worker that was asked in vain, since the batch itself may be slow. A split
// is also given the time that another worker would need to reach its position.
func (t *track) patience() time.Duration {
	patience := timers.DatasetPatience << min(2*t.hedges, 16)
	if t.split >= 0 {
		patience += time.Duration(min(float64(t.next)*float64(t.dataset().typical), float64(time.Hour)))
	}
	return patience
}

func (a *attempt) noteAnswer(now time.Time) {
	a.judge(now)
	a.debt = max(0, a.delay(now))
	a.startClock(now)
}

// judge keeps an attempt late until it has made up its delay, although the patience has grown meanwhile.
func (a *attempt) judge(now time.Time) {
	delay := a.delay(now)
	a.late = delay > a.track.patience() || a.late && delay > 0
}

// couldUse reports whether a worker might do better on the track than those that are at it. One that
// has been silent for about as long as they have would not.
func (t *track) couldUse(w *worker, now time.Time) bool {
	return !slices.ContainsFunc(t.attempts, func(a *attempt) bool {
		return a.inReach() && (a.worker == w || w.owed > 0 && now.Sub(w.since) > (a.debt+now.Sub(a.since))/2)
	})
}

// tracks yields those of every pass that may have orders out.
func (d *Dataset) tracks(yield func(*track) bool) {
	passes := d.passes
	if d.ahead != nil {
		passes = append(slices.Clip(passes), d.ahead)
	}
	for _, p := range passes {
		for _, t := range p.tracks {
			if !yield(t) {
				return
			}
		}
	}
}

// checkLater has lookForLate run soon. That also wakes the user, whose wait may depend on the time.
func (d *Dataset) checkLater() {
	switch {
	case d.checkIsSet || d.closed != nil:
	case d.check == nil:
		d.check = time.AfterFunc(timers.DatasetCheck, func() {
			defer status.Recover(d.service.logBug)
			d.update(d.lookForLate)
		})
	default:
		d.check.Reset(timers.DatasetCheck)
	}
	d.checkIsSet = true
}

func (d *Dataset) lookForLate() {
	d.checkIsSet = false
	now := time.Now()
	for t := range d.tracks {
		for _, a := range t.attempts {
			if a.orders > 0 || a.blocked {
				a.judge(now)
				d.checkLater()
			}
		}
	}
	for _, w := range d.usable {
		if w.newcomer {
			w.newcomer = d.moveSplitTo(w)
			d.checkLater()
		}
	}
}

// moveSplitTo gives a worker that has joined a split of the busiest one, if that makes them more even.
// Splits may be as long as the epoch, so it might otherwise get none. The old worker goes on until the
// new one has caught up.
func (d *Dataset) moveSplitTo(w *worker) bool {
	kept := map[*worker]int{}
	var movable []*attempt
	for t := range d.tracks {
		for _, a := range t.attempts {
			if t.split >= 0 && !a.yielding {
				kept[a.worker]++
				if len(t.attempts) == 1 && !t.isSuspect() {
					movable = append(movable, a)
				}
			}
		}
	}
	if len(movable) == 0 {
		return false
	}
	a := slices.MinFunc(movable, func(a, b *attempt) int {
		return cmp.Or(cmp.Compare(kept[b.worker], kept[a.worker]), cmp.Compare(a.track.next, b.track.next))
	})
	if kept[a.worker] < kept[w]+2 {
		return false
	}
	a.yielding = true
	a.track.addAttempt(w)
	return true
}
