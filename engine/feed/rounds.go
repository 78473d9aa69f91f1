package feed

import (
	"cmp"
	"slices"

	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// rounds is the policy of a coordinated feed. A round is the source's next batch for
// each consumer, as in taskrunner.RoundRobin. That runner starts a round when all have
// asked for it; this sends rounds ahead, so that a step costs no round trip.
//
// Every consumer is sent the same sequence of rounds, skips and ending. So all of
// them, taking turns among their workers, come to the same order.
type rounds struct {
	supply
	seats   []*subscription
	first   *subscription // the one that has been seated longest
	started bool
	ended   bool // a whole set has been told of the source's end
	skip    int

	// sent holds the rounds that no consumer is known to have begun. It has its own
	// references, and starts at round firstSent.
	sent      []taskrunner.Element
	firstSent int64
	// taken counts each consumer's batches. It outlives the seats until all is settled.
	taken     []int64
	unsettled int // deliveries

	// breach is why the latest set of consumers broke up, if it did.
	breach error
	polls  map[identity]*poll
}

func newRounds(f *Feed, consumers int) *rounds {
	r := &rounds{seats: make([]*subscription, consumers), taken: make([]int64, consumers), skip: 1, polls: map[identity]*poll{}}
	r.supply = supply{feed: f, policy: r}
	return r
}

func (r *rounds) join(s *subscription) error {
	if s.consumer >= len(r.seats) {
		return status.Errorf(status.FailedPrecondition, "there is no consumer %d: the feed's consumers are 0 to %d", s.consumer, len(r.seats)-1)
	}
	if other := r.seats[s.consumer]; other != nil {
		return status.Errorf(status.AlreadyExists, "consumer %d is reading already, from %s; give each its own index", s.consumer, other.session)
	}
	r.seats[s.consumer], r.first = s, cmp.Or(r.first, s)
	return nil
}

func (r *rounds) left(s *subscription, why error) {
	if r.seats[s.consumer] != s || r.feed.closed {
		return
	}
	r.breach = status.Errorf(status.Aborted, "consumer %d at %s is gone, so there are no more rounds: %v", s.consumer, s.session, why)
	r.feed.changed.Broadcast()
	if s.session.Err() != nil {
		r.dismiss(ending{kind: split, err: r.breach})
	} else {
		r.dismiss(ending{kind: failed, err: r.breach})
	}
}

// dismiss ends every consumer's subscription. A new set may then join.
func (r *rounds) dismiss(m ending) {
	seats := r.seats
	r.seats, r.first, r.started = make([]*subscription, len(seats)), nil, false
	for _, s := range seats {
		if s != nil {
			s.end(m)
		}
	}
}

func (r *rounds) settled(s *subscription, d *delivery) {
	r.unsettled--
	r.feed.release(d.elements)
	r.taken[s.consumer] += int64(d.taken)
	if begun := int(r.taken[s.consumer]-r.firstSent) * len(r.seats); begun > 0 {
		r.feed.release(r.sent[:begun])
		r.sent, r.firstSent = r.sent[begun:], r.taken[s.consumer]
	}
}

// regroup follows the last delivery of a set of consumers. The rounds that none of
// them began are kept for the next set.
func (r *rounds) regroup() {
	for consumer, taken := range r.taken {
		r.drop(int(r.firstSent - taken))
		r.taken[consumer] = 0
	}
	r.putBack(r.sent)
	r.sent, r.firstSent = nil, 0
}

func (r *rounds) drop(batches int) {
	r.feed.dropped += int64(batches)
	r.feed.service.meters.dropped.Add(batches)
}

func (r *rounds) exhausted() bool { return r.final != nil && len(r.queue) == 0 && len(r.sent) == 0 }

func (r *rounds) advance() {
	if !r.started && r.unsettled == 0 {
		if r.firstSent > 0 || len(r.sent) > 0 {
			r.regroup()
		}
		r.start()
	}
	n := len(r.seats)
	for r.started && len(r.queue) >= n && !slices.ContainsFunc(r.seats, func(s *subscription) bool { return !s.hasRoom() }) {
		r.sendRounds()
	}
	switch {
	case len(r.queue) >= n:
		r.want(0)
	case r.final != nil:
		r.drop(len(r.queue))
		r.feed.release(r.pop(len(r.queue)))
		if r.started || r.ended && r.unsettled == 0 {
			r.ended = true
			r.dismiss(endingOf(r.final))
		}
	default:
		r.want(n*r.appetite() - len(r.queue))
		if r.started && slices.ContainsFunc(r.seats, func(s *subscription) bool { return s.hungry }) {
			r.sendSkip()
		}
	}
}

func (r *rounds) start() {
	if slices.ContainsFunc(r.seats, func(s *subscription) bool { return s == nil || s.roster == 0 }) {
		return
	}
	if other := slices.IndexFunc(r.seats, func(s *subscription) bool { return s.roster != r.seats[0].roster }); other > 0 {
		r.dismiss(ending{kind: broken, err: status.Errorf(status.FailedPrecondition,
			"consumers 0 and %d read from different sets of workers; give all of them the same addresses", other)})
		return
	}
	r.started, r.breach = true, nil
}

// appetite is in rounds.
func (r *rounds) appetite() int {
	if !r.started {
		return 1
	}
	least := maxDeliveryBatches
	for _, s := range r.seats {
		least = min(least, s.appetite)
	}
	return least
}

func (r *rounds) sendRounds() {
	n := len(r.seats)
	count := min(r.appetite(), len(r.queue)/n)
	for consumer := range n {
		count = r.seats[consumer].fitting(r.queue[consumer:], n, count)
	}
	elements := r.pop(count * n)
	r.sent = append(r.sent, elements...)
	for consumer, s := range r.seats {
		own := make([]taskrunner.Element, count)
		for round := range own {
			own[round] = elements[round*n+consumer]
			own[round].Retain()
		}
		s.send(label{}, own)
	}
	r.unsettled += n
	r.skip = max(1, r.skip/2)
}

// sendSkip lets the consumers go on to other workers: for longer, the more often it
// is needed.
func (r *rounds) sendSkip() {
	for _, s := range r.seats {
		s.send(label{skip: r.skip}, nil)
	}
	r.unsettled += len(r.seats)
	r.skip = min(2*r.skip, maxSkip)
}

func (r *rounds) discard() {
	if !r.exhausted() {
		r.final = nil // it was not read to its end
	}
	r.feed.release(r.pop(len(r.queue)))
	r.feed.release(r.sent)
	r.sent = nil
}
