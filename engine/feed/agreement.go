package feed

import (
	"context"
	"math"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// A worker that dies may have sent its last rounds to some consumers only. So each consumer
// sends every other worker a ballot that says what it has. A worker that has heard from all
// consumers answers with the verdict, and a consumer acts on the first verdict that it gets.
// Every worker sees the same ballots, so the verdicts are all the same.

// veto is the ballot of a consumer that still reaches a worker which has lost another consumer.
// It spares that other consumer a long wait for a verdict. Every worker may report the loss at
// once, so each veto goes to only vetoArbiters of them.
var veto = verdict{received: 0, begun: math.MaxUint64}

const vetoArbiters = 3

// poll gathers the ballots about one lost worker. The feed's lock guards it.
type poll struct {
	verdict
	voted   map[int]bool
	waiting int
}

func (s *Service) serveAgree(ctx context.Context, _ *rpc.Session, m ballot) (verdict, error) {
	f, err := s.find(m.name)
	if err != nil {
		return verdict{}, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	r, isCoordinated := f.policies[""].(*rounds)
	if !isCoordinated || f.id != m.arbiter || m.consumer >= len(r.consumers) {
		return verdict{}, errNotServed
	}
	return r.vote(ctx, &m)
}

// vote adds a ballot to its poll, and waits until every consumer has voted.
func (r *rounds) vote(ctx context.Context, m *ballot) (verdict, error) {
	p := r.polls[m.lost]
	if p == nil {
		p = &poll{verdict: verdict{received: math.MaxUint64}, voted: map[int]bool{}}
		r.polls[m.lost] = p
	}
	p.received, p.begun, p.voted[m.consumer] = min(p.received, m.received), max(p.begun, m.begun), true
	p.waiting++
	defer func() {
		if p.waiting--; p.waiting == 0 {
			delete(r.polls, m.lost)
		}
	}()
	for r.feed.changed.Broadcast(); len(p.voted) < len(r.consumers); r.feed.changed.Wait(ctx, &r.feed.mu) {
		if r.breakup != nil {
			return verdict{}, r.breakup
		}
		if ctx.Err() != nil || r.feed.closed {
			return verdict{}, status.Errorf(status.Unavailable, "only %d of %d consumers have noticed", len(p.voted), len(r.consumers))
		}
	}
	return p.verdict, nil
}

// agree ends a lost upstream at the same delivery for every consumer, or fails it.
// It takes the reader's lock.
func (l *lockstep) agree(u *upstream, cause error) {
	r := l.reader
	r.mu.Lock()
	u.undecided = true
	answers, asked := l.cast(u, verdict{u.received, u.begun}, len(r.workers))
	r.mu.Unlock()
	result, err := firstVerdict(r.ctx, answers, asked)

	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.changed.Broadcast()
	u.undecided = false
	switch {
	case err != nil:
	case result == veto:
		err = status.Errorf(status.Aborted, "the others still reach it, and it has stopped for them too")
	case result.begun > result.received:
		err = status.Errorf(status.DataLoss, "its last round reached only some of them")
	default:
		u.ending = &ending{kind: withdrawn, err: cause}
		u.settleFrom(result.received)
		r.noteLoss(u.worker, cause)
		return
	}
	u.ending = &ending{kind: failed, err: status.Errorf(status.Unavailable, "%w; the consumers cannot go on in step: %v", cause, err)}
	u.settleFrom(u.begun)
}

type answer struct {
	verdict verdict
	err     error
}

// cast sends a ballot about u to other workers, at most limit of them. The calls are
// never cancelled, since another consumer may depend on them.
func (l *lockstep) cast(u *upstream, own verdict, limit int) (_ <-chan answer, asked int) {
	r := l.reader
	answers := make(chan answer, limit)
	for _, w := range r.workers {
		arbiter := w.upstream
		if arbiter == nil || arbiter == u || l.turns == nil || asked == limit {
			continue
		}
		asked++
		m := ballot{r.name, arbiter.feed, u.feed, r.opening.consumer, own}
		options := call.Options{Deadline: time.Now().Add(timers.FeedAgreement)}
		r.mu.Later(func() {
			methodAgree.Start(arbiter.session, m, options, func(v verdict, err error) { answers <- answer{v, err} })
		})
	}
	return answers, asked
}

func firstVerdict(ctx context.Context, answers <-chan answer, asked int) (result verdict, err error) {
	err = status.Errorf(status.Unavailable, "no other worker is left")
	for range asked {
		select {
		case a := <-answers:
			if err = a.err; err == nil {
				return a.verdict, nil
			}
		case <-ctx.Done():
			return result, status.FromContext(ctx)
		}
	}
	return result, err
}
