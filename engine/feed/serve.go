package feed

import (
	"context"

	"podlink/engine/internal/delivery"
	"podlink/engine/internal/random"
	"podlink/engine/memory"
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
		service: s, name: name, id: identity(random.Uint64()), window: delivery.WindowWeight, pool: options.Pool, source: source,
		serial: s.lastSerial.Add(1), policies: map[string]policy{}, subscriptions: map[*subscription]struct{}{},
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
		f.window = int(min(options.CacheBytes/4, delivery.WindowWeight))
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

// publish gives a feed its name, and first closes a finished feed that still has it.
func (s *Service) publish(f *Feed) error {
	if earlier, _ := s.find(f.name); earlier != nil && earlier.isReplaceable() {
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
