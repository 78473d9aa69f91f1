package feed

import (
	"context"
	"sync"

	"podlink/engine/internal/random"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// ServeOptions chooses a feed's mode. The zero value is first come, first served.
type ServeOptions struct {
	// Consumers, if positive, makes a coordinated feed for that many.
	Consumers int
	// CacheBytes, if positive, makes a cross-trainer feed with a window of that size.
	CacheBytes int64
	// The source is read ahead until either bound is reached; see taskrunner.Options.
	PrefetchElements int
	PrefetchBytes    int64
	// Pool is the shared pool that Source.Pool gives the producer. If it is nil, the feed
	// makes one. The feed closes it either way.
	Pool *memory.Pool
}

// policy shares batches out among some of a feed's subscriptions. The feed's lock
// is held in every call.
type policy interface {
	join(s *subscription) error
	// settled takes over a delivery's elements, of which the user took the first d.taken.
	settled(s *subscription, d *delivery)
	// left follows a subscription's last new delivery. Earlier ones may still settle.
	left(s *subscription, why error)
	// advance sends whatever can be sent now.
	advance()
	// exhausted reports whether the source is over and all its batches were sent.
	exhausted() bool
	// discard releases the batches that are held.
	discard()
}

// Feed is a stream of batches that a node serves by name. Its methods may be called
// from any goroutine.
type Feed struct {
	service *Service
	name    string
	mode    mode
	id      identity
	window  int
	pool    *memory.Pool
	source  *taskrunner.Source
	runner  taskrunner.Runner
	fillers sync.WaitGroup
	// taking is shared from the start of a take until its failure is recorded.
	taking  sync.RWMutex
	closing sync.Once

	// A call may complete at once, and a release may run the host's code, so both go through mu.Later.
	mu            syncx.Mutex
	changed       syncx.Cond
	policies      map[string]policy // by trainer id, which is "" in the other modes
	subscriptions map[*subscription]struct{}
	departed      int
	failure       error // the source's first
	closed        bool

	taken, returned, dropped int64
}

// Serve offers a source's batches under a name, and takes the source over even if
// it fails. The name of a feed that has been read to its end may be used again. A
// source that ends before its cardinality has failed.
func (s *Service) Serve(name string, source *taskrunner.Source, options ServeOptions) (*Feed, error) {
	f, err := s.newFeed(name, source, options)
	if err == nil {
		if err = s.publish(f); err != nil {
			f.Close()
		}
	}
	if err != nil {
		source.CloseUnused()
		return nil, status.Annotate(err, "serve feed %.100q", name)
	}
	// Readers learn of a failure after the batches before it. Monitoring must not wait for them.
	context.AfterFunc(source.Failed(), func() {
		defer status.Recover(s.logBug)
		f.fail(context.Cause(source.Failed()))
	})
	return f, nil
}

func (s *Service) newFeed(name string, source *taskrunner.Source, options ServeOptions) (_ *Feed, err error) {
	f := &Feed{
		service: s, name: name, id: identity(random.Uint64()), window: maxWindowWeight, pool: options.Pool, source: source,
		policies: map[string]policy{}, subscriptions: map[*subscription]struct{}{},
	}
	if err := checkName("its name", name); err != nil {
		return nil, err
	}
	if f.mode, err = options.mode(); err != nil {
		return nil, err
	}
	if f.pool == nil {
		f.pool = memory.NewSharedPool()
	}
	source.SetPool(f.pool) // before the runner starts to pull
	tuning := taskrunner.Options{PrefetchElements: options.PrefetchElements, PrefetchBytes: options.PrefetchBytes, StopAtEnd: true}
	if f.mode == crossTrainer {
		// What one trainer fetches ahead must not push out what another is about to.
		f.window = int(min(options.CacheBytes/4, maxWindowWeight))
		f.runner, err = taskrunner.NewCaching(source, options.CacheBytes, tuning)
		return f, err
	}
	f.runner, err = taskrunner.NewFCFS(source, tuning)
	if f.mode == coordinated {
		f.policies[""] = newRounds(f, options.Consumers)
	} else {
		f.policies[""] = newGroup(f, "")
	}
	return f, err
}

func (s *Service) publish(f *Feed) error {
	if earlier, _ := s.find(f.name); earlier != nil && earlier.isSpent() {
		earlier.Close()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return errNodeClosed
	case s.feeds[f.name] != nil:
		return status.Errorf(status.AlreadyExists, "this node serves that name already; close the other feed first")
	}
	s.feeds[f.name] = f
	return nil
}

var errNotServed = status.Errorf(status.NotFound, "the worker serves no feed of that name")

func (s *Service) find(name string) (*Feed, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := s.feeds[name]; f != nil {
		return f, nil
	}
	var some []string
	for name := range s.feeds {
		if some = append(some, name); len(some) == 8 {
			break
		}
	}
	return nil, status.Errorf(status.NotFound, "%w; its feeds include %.100q", errNotServed, some)
}

func (s *Service) serveOpen(ctx context.Context, from *rpc.Session, m opening) (identity, error) {
	f, err := s.find(m.name)
	if err != nil {
		return 0, err
	}
	if f.clearSeats(ctx, from, &m); ctx.Err() != nil {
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
	case f.policies[m.trainer] != nil:
	case len(f.policies) >= MaxTrainers:
		return status.Errorf(status.ResourceExhausted, "the feed has seen %d trainer ids, which is the limit", MaxTrainers)
	default:
		f.policies[m.trainer] = newGroup(f, m.trainer)
	}
	s := &subscription{route: route{session, m.id}, feed: f, policy: f.policies[m.trainer], consumer: m.consumer, window: f.window, appetite: 1}
	s.wanted, s.giveUp = context.WithCancel(context.Background())
	if session.Info().Lends {
		s.window = min(s.window, nearbyWindowWeight)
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

// isConsumed needs the lock.
func (f *Feed) isConsumed() bool { return len(f.subscriptions) == 0 && f.isExhausted() }

func (f *Feed) isExhausted() bool {
	for _, p := range f.policies {
		if p.exhausted() {
			return true
		}
	}
	return false
}

// isSpent is isConsumed, but for latecomers that are only being told of the end.
func (f *Feed) isSpent() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for s := range f.subscriptions {
		if !s.over || len(s.unsettled) > 0 {
			return false
		}
	}
	return f.isExhausted()
}

// Wait returns once the source is over, users have taken its batches, and every
// reader has been told, of which there must have been at least that many. Then the
// worker may exit. It returns the source's error, if there was one.
func (f *Feed) Wait(ctx context.Context, readers int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for ; f.departed < readers || !f.isConsumed(); f.changed.Wait(ctx, &f.mu) {
		if f.closed {
			return status.Errorf(status.Cancelled, "wait for feed %q: it was closed before it had been read to its end", f.name)
		}
		if ctx.Err() != nil {
			err := status.Annotate(status.FromContext(ctx), "wait for feed %q, which has %d readers and has had %d more", f.name, len(f.subscriptions), f.departed)
			return withHoldup(err, f.holdup())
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
	f.fillers.Wait()
	f.awaitFarewells()
	f.pool.Close()
}

func (f *Feed) awaitFarewells() {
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

// ServedStats describes a feed at one moment.
type ServedStats struct {
	Name    string `json:"name"`
	Mode    string `json:"mode"`
	Readers int    `json:"readers"`
	// Produced counts batches from the source, and Taken those that reached a user.
	Produced int64 `json:"produced"`
	Taken    int64 `json:"taken"`
	// InFlight were sent, and are not yet known to be taken. Returned came back untaken.
	InFlight int   `json:"in_flight"`
	Returned int64 `json:"returned"`
	// Dropped counts the batches of a coordinated feed's incomplete rounds.
	Dropped    int64 `json:"dropped"`
	CacheBytes int64 `json:"cache_bytes"`
	// Finished is true once the feed has been read to a clean end.
	Finished bool `json:"finished"`
	// Error is the source's, if it has failed.
	Error string `json:"error"`
}

// Stats returns the current figures.
func (f *Feed) Stats() ServedStats {
	runner := f.runner.Stats()
	f.mu.Lock()
	defer f.mu.Unlock()
	stats := ServedStats{
		Name: f.name, Mode: f.mode.String(), Readers: len(f.subscriptions), Produced: runner.Produced,
		Taken: f.taken, Returned: f.returned, Dropped: f.dropped, CacheBytes: runner.WindowBytes,
	}
	if f.failure != nil {
		stats.Error = f.failure.Error()
	} else {
		stats.Finished = f.isConsumed()
	}
	for s := range f.subscriptions {
		for _, d := range s.unsettled {
			stats.Taken += int64(d.taken)
			stats.InFlight += len(d.elements) - d.taken
		}
	}
	return stats
}
