package feed

import (
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Batches that lie unused at one reader move to another that is starved. The worker asks for
// them, and the reader chooses the moment. Three rules make every feed end:
//
//   - A reader settles each recalled delivery after a bounded time, without its user's help. So a
//     user who has stopped delays nobody for long, and is sent nothing more until it is back.
//   - That time runs from the delivery's arrival, and a user who is waiting gets the first batch.
//     So no link is slow enough to keep a batch on the move.
//   - While no user takes anything, the worker waits twice as long before each recall from the
//     same reader. So a user who only polls now and then finds a batch in the end, even if
//     its reader gives batches back at once.

// recallForStarved recalls the batches that have been out longest, if a reader needs them.
// It does so at most once in timers.FeedRecall, as the first recall is often enough.
func (g *group) recallForStarved() {
	if g.recallAlarm.isSet || !slices.ContainsFunc(g.readers, func(s *subscription) bool { return s.starved }) {
		return
	}
	var oldest *subscription
	for _, s := range g.readers {
		if len(s.unsettled) > 0 && s.recalled < s.sent && (oldest == nil || s.recallDue().Before(oldest.recallDue())) {
			oldest = s
		}
	}
	if oldest == nil {
		return
	}
	if !time.Now().Before(oldest.recallDue()) {
		oldest.recall()
	}
	g.recallAlarm.set()
}

func (s *subscription) recallDue() time.Time {
	return s.unsettled[0].sentAt.Add(timers.FeedRecall << s.fruitlessRecalls)
}

func (s *subscription) recall() {
	m := addressTo(s.route, s.sent)
	s.recalled = s.sent
	s.fruitlessRecalls++
	s.feed.mu.Later(func() { methodRecall.Post(s.session, m) })
}

func (u *upstream) serveRecall(request *rpc.Incoming, deliveries uint64) error {
	r := u.reader()
	if r.lockstep != nil {
		return status.Errorf(status.InvalidArgument, "malformed message: rounds cannot be recalled")
	}
	defer methodRecall.Answer(request, call.None{})
	r.mu.Lock()
	defer r.mu.Unlock()
	if deliveries > u.recalled {
		u.recalled, u.paused, u.starvedAt = deliveries, true, 0
		r.paused = append(r.paused, u)
		r.returnRecalled()
		r.changed.Broadcast()
	}
	return nil
}

// returnRecalled gives back the recalled deliveries that have lain long enough, and sets the
// alarm for the others.
func (r *Reader) returnRecalled() {
	now := time.Now()
	var previous *arrival
	var due []*arrival
	for _, s := range r.ready {
		if a := s.arrival; a != previous && a.sequence < a.from.recalled {
			if r.keeps(a, now) {
				r.recallAlarm.set()
			} else {
				due = append(due, a)
			}
		}
		previous = s.arrival
	}
	for _, a := range due {
		a.settle()
	}
	if len(due) > 0 {
		r.dropSettled()
	}
}

// keeps reports whether a recalled delivery stays for now, because the user is likely to come for it soon.
func (r *Reader) keeps(a *arrival, now time.Time) bool {
	if a == r.ready[0].arrival {
		// A binding decodes what it has peeked at before it takes the first.
		decoding := r.peeked > 0 && !r.peekedAt.IsZero() && now.Sub(r.peekedAt) < timers.FeedLongestKeep+2*r.decoding
		if decoding || r.waiting > 0 {
			return true
		}
	}
	return now.Sub(a.arrivedAt) < min(max(2*r.pace.Busy, timers.FeedRecall), timers.FeedLongestKeep)
}

// resumeRecalled tells the workers that recalled their batches that the user is back.
func (r *Reader) resumeRecalled() {
	for _, u := range r.paused {
		if u.paused = false; len(r.ready) == 0 {
			u.reportStarved()
		} else {
			u.report(report{})
		}
	}
	r.paused = nil
}
