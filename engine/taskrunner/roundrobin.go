package taskrunner

import (
	"context"
	"time"

	"podlink/engine/status"
)

// SkipAfter is how long a round that may be skipped waits for its elements.
const SkipAfter = 100 * time.Millisecond

const noRound = -1

// RoundRobin serves N consumers in lockstep. A round starts when all have asked
// for it, and gives the next N elements to them in order. Its outcome can be
// asked for again until the next round starts.
type RoundRobin struct {
	base
	consumers int64

	pending  barrier
	arrivals uint64

	round    int64
	state    roundState
	elements []Element
	skip     *time.Timer
}

type roundState uint8

const (
	filled roundState = iota
	filling
	skipped
)

// NewRoundRobin returns a runner for that many consumers, which takes the source
// over. Unlike Create it accepts a finite source.
func NewRoundRobin(source *Source, consumers int64, options Options) (*RoundRobin, error) {
	if consumers < 1 {
		return nil, source.refuse(status.Errorf(status.InvalidArgument, "create round-robin runner: there are %d consumers, but there must be at least 1", consumers))
	}
	r := &RoundRobin{base: base{source}, consumers: consumers, pending: barrier{}, round: noRound}
	if err := source.start(r, options, consumers); err != nil {
		return nil, err
	}
	return r, nil
}

// GetNext returns the consumer's element of a round, or a skip. Once the source
// has failed, every round that cannot be filled gets its error; for the end of
// the source, that is a FAILED_PRECONDITION that wraps ErrEnd.
func (r *RoundRobin) GetNext(ctx context.Context, request Request) (Result, error) {
	if request.ConsumerIndex < 0 || request.ConsumerIndex >= r.consumers || request.RoundIndex < 0 {
		return Result{}, status.Errorf(status.FailedPrecondition,
			"read round %d as consumer %d: rounds count from 0, and the consumers are 0 to %d", request.RoundIndex, request.ConsumerIndex, r.consumers-1)
	}
	s := r.source
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.interruption(ctx); err != nil {
		return Result{}, err
	}
	if r.decided(request.RoundIndex) {
		return r.outcome(request)
	}
	r.arrivals++
	c := &call{Request: request, order: r.arrivals}
	if c.AllowSkip {
		c.arrival = time.Now()
	}
	r.pending.add(c)
	for r.advance(); !c.answered; {
		if err := s.awaitChange(ctx); err != nil && !c.answered {
			r.pending.remove(c)
			r.advance()
			return Result{}, err
		}
	}
	return c.result, c.err
}

// Leftover returns how many elements will never be delivered because the source
// failed or ended before it filled their round. It is 0 until then.
func (r *RoundRobin) Leftover() int {
	r.source.mu.Lock()
	defer r.source.mu.Unlock()
	if !r.exhausted() {
		return 0
	}
	return r.source.queue.elements()
}

func (r *RoundRobin) enoughElements() bool { return int64(r.source.queue.elements()) >= r.consumers }

// exhausted reports whether no further round can be filled.
func (r *RoundRobin) exhausted() bool { return r.source.queue.final != nil && !r.enoughElements() }

// decided reports whether a request for the round has an outcome now.
func (r *RoundRobin) decided(round int64) bool {
	return round < r.round || round == r.round && r.state != filling || r.exhausted()
}

func (r *RoundRobin) outcome(request Request) (Result, error) {
	switch current := request.RoundIndex == r.round; {
	case request.RoundIndex < r.round:
		return Result{}, status.Errorf(status.FailedPrecondition,
			"read round %d as consumer %d: round %d has started already; a consumer that restarts needs a new runner, as do the others",
			request.RoundIndex, request.ConsumerIndex, r.round)
	case current && r.state == skipped:
		return Result{Skip: true}, nil
	case current && r.state == filled:
		e := r.elements[request.ConsumerIndex]
		e.Retain()
		return Result{Element: e}, nil
	case isEnd(r.source.queue.final):
		return Result{}, status.Errorf(status.FailedPrecondition,
			"read round %d: %w with %d elements left for %d consumers, but coordinated reads need an endless one; repeat it",
			request.RoundIndex, ErrEnd, r.source.queue.elements(), r.consumers)
	default:
		return Result{}, r.source.queue.final
	}
}

// advance does all that the waiting calls and the queue now allow. Calls are
// answered here, under the lock, so none can see the data of another round.
func (r *RoundRobin) advance() {
	for r.source.cancelled == nil {
		// A round whose calls were all withdrawn takes no elements until one returns.
		awaited := r.state == filling && r.pending[r.round] != nil
		if awaited && r.enoughElements() {
			r.fill()
			awaited = false
		}
		r.answerDecided()
		if awaited || !r.startNext() {
			return
		}
	}
}

func (r *RoundRobin) answerDecided() {
	for round, present := range r.pending {
		if !r.decided(round) {
			continue
		}
		for _, calls := range present {
			for _, c := range calls {
				c.result, c.err = r.outcome(c.Request)
				c.answered = true
			}
		}
		delete(r.pending, round)
		r.source.readers.Broadcast()
	}
}

// startNext starts a round that all consumers ask for, or the one that a restart has split.
// It reports whether it did.
func (r *RoundRobin) startNext() bool {
	if round, full := r.pending.lowestAbove(r.round, r.consumers); full {
		r.begin(round)
		if !r.enoughElements() {
			if last := r.pending[round].lastArrival(); last.AllowSkip {
				r.skip = time.AfterFunc(SkipAfter-time.Since(last.arrival), func() { r.skipIfFilling(round) })
			}
		}
		return true
	}
	if r.round != noRound {
		return false
	}
	round, firstAhead := r.pending.splitRound(r.consumers)
	if firstAhead == nil {
		return false
	}
	r.begin(round)
	if firstAhead.SkippedPreviousRound {
		r.state = skipped
	}
	return true
}

func (r *RoundRobin) begin(round int64) {
	r.discardRound()
	r.round, r.state = round, filling
}

func (r *RoundRobin) fill() {
	r.stopSkipTimer()
	for range r.consumers {
		r.elements = append(r.elements, r.source.popElement())
	}
	r.state = filled
}

func (r *RoundRobin) skipIfFilling(round int64) {
	defer status.Recover(r.source.cancel)
	r.source.mu.Lock()
	defer r.source.mu.Unlock()
	// A round that has failed stays so, or consumers would disagree on it.
	if r.round == round && !r.decided(round) {
		r.state = skipped
		r.advance()
	}
}

func (r *RoundRobin) stopSkipTimer() {
	if r.skip != nil {
		r.skip.Stop()
		r.skip = nil
	}
}

func (r *RoundRobin) discardRound() {
	r.stopSkipTimer()
	for _, e := range r.elements {
		r.source.mu.ReleaseLater(e.Batch)
	}
	clear(r.elements)
	r.elements = r.elements[:0]
}

func (r *RoundRobin) sourceChanged() {
	if r.state == filling && r.enoughElements() || r.exhausted() {
		r.advance()
	}
}

func (r *RoundRobin) sourceCancelled() { r.discardRound() }
