package feed

import (
	"context"
	"math"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// A worker that dies may have sent its last rounds to some consumers only. So each
// consumer tells every other worker what it has, and the first to hear from all of them
// answers. The ballots are the same everywhere, so all the answers are too.

// agreementPatience is how far apart consumers may be in noticing a loss.
const agreementPatience = 30 * time.Second

// poll gathers the ballots about one lost worker. The feed's lock guards it.
type poll struct {
	verdict
	voted   map[int]bool
	waiting int
}

func (s *Service) serveAgree(ctx context.Context, request *rpc.Incoming) (rpc.Message, error) {
	request.Release()
	var m ballot
	if err := decode(wire.NewReader(request.Body), &m); err != nil {
		return rpc.Message{}, err
	}
	f, err := s.find(m.name)
	if err != nil {
		return rpc.Message{}, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	r, isCoordinated := f.policies[""].(*rounds)
	if !isCoordinated || f.id != m.arbiter || m.consumer >= len(r.seats) {
		return rpc.Message{}, errNotServed
	}
	result, err := r.vote(ctx, &m)
	return rpc.Message{Body: encode(&result)}, err
}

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
	for r.feed.mu.broadcast(); len(p.voted) < len(r.seats); r.feed.mu.wait(ctx) {
		if ctx.Err() != nil || r.feed.closed {
			return verdict{}, status.Errorf(status.Unavailable, "only %d of %d consumers have noticed", len(p.voted), len(r.seats))
		}
	}
	return p.verdict, nil
}

// agree ends a lost upstream at the same delivery for every consumer, or fails it.
// It takes the reader's lock.
func (l *lockstep) agree(u *upstream, cause error) {
	r := l.reader
	ctx, cancel := context.WithTimeout(r.ctx, agreementPatience)
	defer cancel()
	result, err := askAny(ctx, l.ballots(u))
	if err == nil && result.begun > result.received {
		err = status.Errorf(status.DataLoss, "its last round reached only some of them")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.mu.broadcast()
	if err != nil {
		u.ending = &ending{kind: failed, err: status.Errorf(status.Unavailable, "%w; the consumers cannot go on in step: %v", cause, err)}
		u.settleFrom(u.begun)
	} else {
		u.ending = &ending{kind: withdrawn, err: cause}
		u.settleFrom(result.received)
		r.noteLoss(u.worker, cause)
	}
	u.undecided = false
}

// ballots stops the use of u's deliveries, and says what to tell each other worker.
func (l *lockstep) ballots(u *upstream) map[*rpc.Session][]byte {
	r := l.reader
	r.mu.Lock()
	defer r.mu.Unlock()
	u.undecided = true
	ballots := map[*rpc.Session][]byte{}
	for _, w := range r.workers {
		if other := w.upstream; other != nil && other != u && l.turns != nil {
			ballots[other.session] = encode(&ballot{r.name, other.feed, u.feed, r.opening.consumer, u.received, u.begun})
		}
	}
	return ballots
}

func askAny(ctx context.Context, ballots map[*rpc.Session][]byte) (result verdict, err error) {
	type answer struct {
		body []byte
		err  error
	}
	answers := make(chan answer, len(ballots))
	deadline, _ := ctx.Deadline()
	// The other calls are left to run, since another consumer may depend on them.
	for session, body := range ballots {
		session.Start(rpc.Request{Method: methodAgree, Message: rpc.Message{Body: body}, Deadline: deadline}, func(reply rpc.Message, err error) {
			reply.Release()
			answers <- answer{reply.Body, err}
		})
	}
	err = status.Errorf(status.Unavailable, "no other worker is left")
	for range ballots {
		select {
		case a := <-answers:
			if err = a.err; err == nil {
				err = decode(wire.NewReader(a.body), &result)
				return result, err
			}
		case <-ctx.Done():
			return result, status.FromContext(ctx)
		}
	}
	return result, err
}
