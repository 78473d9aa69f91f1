package feed

import (
	"cmp"
	"slices"

	"podlink/engine/internal/delivery"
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
	backlog
	consumers []*subscription // by index; nil where nobody has joined
	first     *subscription   // the one of them that joined first
	started   bool            // all have joined, and they read the same workers
	ended     bool            // a whole set of consumers has been told of the source's end
	skip      int             // how many turns the next skip gives up

	// sent has the rounds that no consumer is known to have begun. It has its own
	// references, and starts at round firstSent.
	sent      []taskrunner.Element
	firstSent int64
	// taken counts each consumer's batches. It is reset only when all their deliveries have settled.
	taken     []int64
	unsettled int // deliveries that are out at consumers

	// breakup is why the latest set of consumers broke up, if it did.
	breakup error
	polls   map[identity]*poll
}

func newRounds(f *Feed, consumers int) *rounds {
	r := &rounds{consumers: make([]*subscription, consumers), taken: make([]int64, consumers), skip: 1, polls: map[identity]*poll{}}
	r.backlog = backlog{feed: f, policy: r}
	return r
}

func (r *rounds) join(s *subscription) error {
	if s.consumer >= len(r.consumers) {
		return status.Errorf(status.FailedPrecondition, "there is no consumer %d: the feed's consumers are 0 to %d", s.consumer, len(r.consumers)-1)
	}
	if other := r.consumers[s.consumer]; other != nil {
		return status.Errorf(status.AlreadyExists, "consumer %d is reading already, from %s; give each its own index", s.consumer, other.session)
	}
	r.consumers[s.consumer], r.first = s, cmp.Or(r.first, s)
	return nil
}

func (r *rounds) left(s *subscription, why error) {
	if r.consumers[s.consumer] != s || r.feed.closed {
		return
	}
	r.breakup = status.Errorf(status.Aborted, "consumer %d at %s is gone, so there are no more rounds: %v", s.consumer, s.session, why)
	r.feed.changed.Broadcast()
	if s.session.Err() != nil {
		r.endAll(ending{kind: consumerLost, err: r.breakup})
	} else {
		r.endAll(ending{kind: failed, err: r.breakup})
	}
}

// endAll ends every consumer's subscription. A new set may then join.
func (r *rounds) endAll(m ending) {
	consumers := r.consumers
	r.consumers, r.first, r.started = make([]*subscription, len(consumers)), nil, false
	for _, s := range consumers {
		if s != nil {
			s.end(m)
		}
	}
}

func (r *rounds) settled(s *subscription, d *sent) {
	r.unsettled--
	r.feed.release(d.elements)
	r.taken[s.consumer] += int64(d.taken)
	if begun := int(r.taken[s.consumer]-r.firstSent) * len(r.consumers); begun > 0 {
		r.feed.release(r.sent[:begun])
		r.sent, r.firstSent = r.sent[begun:], r.taken[s.consumer]
	}
}

// reclaimRounds runs once a set of consumers has gone and its deliveries have settled. The rounds
// that none of them began are kept for the next set, and the rest of those begun are dropped.
func (r *rounds) reclaimRounds() {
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
			r.reclaimRounds()
		}
		r.start()
	}
	n := len(r.consumers)
	for r.started && len(r.queue) >= n && !slices.ContainsFunc(r.consumers, func(s *subscription) bool { return !s.hasRoom() }) {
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
			r.endAll(endingOf(r.final))
		}
	default:
		r.want(n*r.credit() - len(r.queue))
		if r.started && slices.ContainsFunc(r.consumers, func(s *subscription) bool { return s.starved }) {
			r.sendSkip()
		}
	}
}

// start begins the rounds if every consumer has joined and has said which workers it reads.
func (r *rounds) start() {
	if slices.ContainsFunc(r.consumers, func(s *subscription) bool { return s == nil || s.workerSet == 0 }) {
		return
	}
	if other := slices.IndexFunc(r.consumers, func(s *subscription) bool { return s.workerSet != r.consumers[0].workerSet }); other > 0 {
		r.endAll(ending{kind: broken, err: status.Errorf(status.FailedPrecondition,
			"consumers 0 and %d read from different sets of workers; give all of them the same addresses", other)})
		return
	}
	r.started, r.breakup = true, nil
}

// credit returns how many rounds may go into one delivery.
func (r *rounds) credit() int {
	if !r.started {
		return 1
	}
	least := delivery.MaxBatches
	for _, s := range r.consumers {
		least = min(least, s.credit)
	}
	return least
}

func (r *rounds) sendRounds() {
	n := len(r.consumers)
	count := min(r.credit(), len(r.queue)/n)
	for consumer := range n {
		count = r.consumers[consumer].fitting(r.queue[consumer:], n, count)
	}
	elements := r.pop(count * n)
	r.sent = append(r.sent, elements...)
	for consumer, s := range r.consumers {
		own := make([]taskrunner.Element, count)
		for round := range own {
			own[round] = elements[round*n+consumer]
			own[round].Retain()
		}
		s.send(header{}, own)
	}
	r.unsettled += n
	r.skip = max(1, r.skip/2)
}

// sendSkip lets the consumers go on to other workers while this one has no round. The skips grow
// longer the more often they are needed.
func (r *rounds) sendSkip() {
	for _, s := range r.consumers {
		s.send(header{skip: r.skip}, nil)
	}
	r.unsettled += len(r.consumers)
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
