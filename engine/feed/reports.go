package feed

import "slices"

// A reader tells its workers two things between receipts: how far its user has got in a
// delivery, and that its user is starved.

// reportEachUpTo is the largest credit at which a reader reports every batch as it is taken.
// Batches that the worker has not heard of are repeated if the trainer is killed, but a user
// with more credit is too fast for a call each, and reports once in a period.
const reportEachUpTo = 16

// reportProgress tells the workers how far the user has got. It runs at once for the first batch
// after a pause, and then whenever its alarm rings.
func (r *Reader) reportProgress() {
	r.progressAlarm.delay = r.service.period()
	for _, a := range r.unreported {
		if a.request != nil {
			a.reported = a.taken
			a.from.report(report{delivery: a.sequence, taken: a.taken})
		}
		r.progressAlarm.set()
	}
	r.unreported = slices.Delete(r.unreported, 0, len(r.unreported))
}

func (r *Reader) watchStarvation() {
	if !r.starvationAlarm.isSet {
		r.watchedAt = r.wantedAt
		r.starvationAlarm.set()
	}
}

// checkStarvation tells the workers if the user has been waiting for the same batch since the alarm was set.
func (r *Reader) checkStarvation() {
	switch {
	case r.wantedAt != r.taken+1 || len(r.ready) > 0: // the wait is over
	case r.wantedAt != r.watchedAt: // a later wait has begun
		r.watchStarvation()
	case r.lockstep != nil:
		if u := r.lockstep.awaited(); u != nil && len(u.waiting) == 0 {
			u.reportStarved()
		}
	default:
		for _, w := range r.workers {
			if w.upstream != nil {
				w.upstream.reportStarved()
			}
		}
	}
}

func (u *upstream) report(m report) {
	m.received = u.received
	if !u.paused {
		m.recalled = u.recalled
	}
	u.reader().mu.Later(func() { methodReport.Post(u.session, addressTo(u.route, m)) })
}

// reportStarved tells the worker once for each delivery that is waited for.
func (u *upstream) reportStarved() {
	if u.ending == nil && !u.retired && u.starvedAt != u.received+1 {
		u.starvedAt, u.paused = u.received+1, false
		u.report(report{starved: true})
	}
}
