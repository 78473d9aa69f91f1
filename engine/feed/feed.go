package feed

import (
	"context"
	"sync"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// policy shares batches out among some of a feed's subscriptions. Every method needs the feed's lock.
type policy interface {
	// join admits a new subscription, or says why not.
	join(s *subscription) error
	// settled takes over a delivery's elements, of which the user took the first d.taken.
	settled(s *subscription, d *sent)
	// left says that a subscription gets no more deliveries. Earlier ones may still settle.
	left(s *subscription, why error)
	// advance sends whatever can be sent now.
	advance()
	// exhausted reports whether the source is over and none of its batches is left to send.
	exhausted() bool
	// discard releases the batches that were not sent, when the feed closes.
	discard()
}

// Feed is a stream of batches that a node serves by name. Its methods may be called
// from any goroutine.
type Feed struct {
	service  *Service
	name     string
	mode     mode
	id       identity
	serial   int64
	window   int // bounds the weight of the unsettled deliveries to one reader
	pool     *memory.Pool
	source   *taskrunner.Source
	runner   taskrunner.Runner
	fetchers sync.WaitGroup
	// taking is read-locked from the start of a take until its failure is recorded; see takeUnlocked.
	taking  sync.RWMutex
	closing sync.Once

	mu            syncx.Mutex
	changed       syncx.Cond
	policies      map[string]policy // by trainer id, which is "" in the other modes
	subscriptions map[*subscription]struct{}
	departed      int   // subscriptions that are over
	failure       error // the source's first error
	closed        bool

	taken, returned, dropped int64
}

func (s *Service) serveOpen(ctx context.Context, from *rpc.Session, m opening) (identity, error) {
	f, err := s.find(m.name)
	if err != nil {
		return 0, err
	}
	if f.evictDeadConsumers(ctx, from, &m); ctx.Err() != nil {
		return 0, status.FromContext(ctx)
	}
	return f.id, f.subscribe(from, &m)
}

func (f *Feed) subscribe(session *rpc.Session, m *opening) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.closed:
		return errNotServed
	case m.mode != f.mode:
		return status.Errorf(status.FailedPrecondition, "the feed's mode is %q, but the reader's is %q; read it %s", f.mode, m.mode, f.mode.howToRead())
	case f.policies[m.trainer] != nil: // the policy exists already
	case len(f.policies) >= MaxTrainers:
		return status.Errorf(status.ResourceExhausted, "the feed has seen %d trainer ids, which is the limit", MaxTrainers)
	default:
		f.policies[m.trainer] = newGroup(f, m.trainer)
	}
	s := &subscription{route: route{session, m.id}, feed: f, policy: f.policies[m.trainer], consumer: m.consumer, window: f.window, credit: 1}
	s.wanted, s.cancelDeliveries = context.WithCancel(context.Background())
	if session.Info().Lends {
		s.window = min(s.window, delivery.NearbyWindowWeight)
	}
	if err := f.service.subscriptions.add(s.route, s); err != nil {
		return err
	}
	if err := s.policy.join(s); err != nil {
		f.service.subscriptions.remove(s.route)
		return err
	}
	f.subscriptions[s] = struct{}{}
	s.stopWatching = context.AfterFunc(session.Context(), func() {
		defer status.Recover(f.service.logBug)
		s.update(func() { s.leave(session.Err()) })
	})
	s.policy.advance()
	return nil
}

// isConsumed reports whether the feed has been read to its end and has no readers left.
func (f *Feed) isConsumed() bool { return len(f.subscriptions) == 0 && f.isExhausted() }

func (f *Feed) isExhausted() bool {
	for _, p := range f.policies {
		if p.exhausted() {
			return true
		}
	}
	return false
}

// isReplaceable reports whether a new feed may take the name. It is like isConsumed, but ignores
// late readers that are only being told of the end.
func (f *Feed) isReplaceable() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for s := range f.subscriptions {
		if !s.over || len(s.unsettled) > 0 {
			return false
		}
	}
	return f.isExhausted()
}

// Wait returns once the source is over, users have taken its batches, and every reader
// has been told. It also waits until the given number of readers have come and gone. Then
// the worker may exit. It returns the source's error, if there was one.
func (f *Feed) Wait(ctx context.Context, readers int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for ; f.departed < readers || !f.isConsumed(); f.changed.Wait(ctx, &f.mu) {
		if f.closed {
			return status.Errorf(status.Cancelled, "wait for feed %q: it was closed before it had been read to its end", f.name)
		}
		if ctx.Err() != nil {
			err := status.Annotate(status.FromContext(ctx), "wait for feed %q, which has %d readers and has had %d more", f.name, len(f.subscriptions), f.departed)
			return withWaitReason(err, f.waitReason())
		}
	}
	return status.Annotate(f.failure, "the source of feed %q failed", f.name)
}

// Close stops the source and frees the name. Readers keep what has reached them, and
// count the worker as lost unless they have it all. Close may be repeated.
func (f *Feed) Close() { f.closing.Do(f.close) }

func (f *Feed) close() {
	s := f.service
	s.mu.Lock()
	if s.feeds[f.name] == f {
		delete(s.feeds, f.name)
	}
	s.mu.Unlock()

	f.mu.Lock()
	f.closed = true
	for sub := range f.subscriptions {
		sub.end(ending{kind: withdrawn, err: status.Errorf(status.Unavailable, "the worker closed the feed before its end")})
	}
	for _, p := range f.policies {
		p.discard()
	}
	f.changed.Broadcast()
	f.mu.Unlock()

	f.runner.Close()
	f.fetchers.Wait()
	f.awaitInformed()
	f.pool.Close()
}

// awaitInformed gives the readers a moment to hear that the feed has ended.
func (f *Feed) awaitInformed() {
	ctx, cancel := context.WithTimeout(context.Background(), timers.FeedFarewell)
	defer cancel()
	f.mu.Lock()
	defer f.mu.Unlock()
	for s := range f.subscriptions {
		for !s.informed && ctx.Err() == nil {
			f.changed.Wait(ctx, &f.mu)
		}
	}
}
