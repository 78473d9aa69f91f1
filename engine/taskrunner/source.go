package taskrunner

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"podlink/engine/internal/syncx"
	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

// The cardinalities that are not counts.
const (
	InfiniteCardinality = -1
	UnknownCardinality  = -2
)

// closeGrace is how long Close gives a pull to notice the cancellation.
const closeGrace = 250 * time.Millisecond

// Iterator is a producer that a runner pulls from, on one goroutine.
type Iterator interface {
	// Next hands over an element, or returns ErrEnd or another error. Every call
	// gets the same context, which ends when the runner is cancelled.
	Next(ctx context.Context) (tensor.Batch, error)
	// Close is called once, after the last Next has returned.
	Close()
}

// Source is the stream of one runner. It is filled either from an Iterator or
// by a producer that calls Put.
type Source struct {
	cardinality int64
	iterator    Iterator
	ctx         context.Context //nolint:containedctx // ends when the source is cancelled
	stop        context.CancelFunc
	failed      context.Context //nolint:containedctx // see Failed
	markFailed  context.CancelCauseFunc
	closing     chan struct{} // closed by Close
	finished    chan struct{} // closed once the iterator is closed
	pool        atomic.Pointer[memory.Pool]

	mu syncx.ReleasingMutex[tensor.Batch]
	// Readers wait for an outcome, and producers for room in the queue.
	readers, room syncx.Cond
	queue         queue
	runner        listener
	stopAtEnd     bool
	stopAtError   bool
	cancelled     error
	taken, closed bool
	blocked       int // producers that wait for room
	busy          metrics.Stopwatch
}

// listener is a runner as its source sees it. Every method needs the lock.
type listener interface {
	// sourceChanged follows every addition to the queue.
	sourceChanged()
	// sourceCancelled releases the elements that the runner still has.
	sourceCancelled()
}

// Pull returns a source that reads an iterator in the background, once a runner has the source.
func Pull(it Iterator, cardinality int64) *Source {
	s := Push(cardinality)
	s.iterator = it
	return s
}

// Push returns a source for a producer that the engine must not call. Its
// elements go straight from Put to the runner's readers.
func Push(cardinality int64) *Source {
	s := &Source{cardinality: cardinality, closing: make(chan struct{}), finished: make(chan struct{})}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.failed, s.markFailed = context.WithCancelCause(context.Background())
	s.queue.setLimits(Options{}, 1)
	return s
}

// Cardinality returns what the source was made with.
func (s *Source) Cardinality() int64 { return s.cardinality }

// Pool returns the pool from which a producer should take its buffers, so that large ones
// reach readers on this host without a copy. It is nil until a feed has the source.
func (s *Source) Pool() *memory.Pool { return s.pool.Load() }

// SetPool is for whoever takes the source over. Only the first call counts.
func (s *Source) SetPool(pool *memory.Pool) { s.pool.CompareAndSwap(nil, pool) }

// Put waits for room and then adds all the batches, taking their references
// over. If it fails it takes none. CANCELLED means that the runner has stopped,
// and FAILED_PRECONDITION that the stream is over.
func (s *Source) Put(ctx context.Context, batches ...tensor.Batch) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.awaitRoom(ctx); err != nil {
		return err
	}
	for i := range batches {
		s.queue.addElement(&batches[i])
	}
	s.changed()
	return nil
}

// PutError is Put for a failure, which one call gets in place of an element.
// With ErrEnd it adds an end of sequence after which the stream may go on.
func (s *Source) PutError(ctx context.Context, failure error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.isFinal(failure) {
		if err := s.awaitRoom(ctx); err != nil {
			return err
		}
	}
	if s.isFinal(failure) { // asked again, since a runner may have come during the wait
		s.finish(failure)
		return s.cancelled
	}
	s.queue.addFailure(unwrapEnd(failure))
	s.noteFailure(failure)
	s.changed()
	return nil
}

// End finishes the stream: once the queue is read, every call gets the end. It
// does not wait, and does nothing if the stream is over already.
func (s *Source) End() { s.Fail(ErrEnd) }

// Fail is End with an error that every later call gets.
func (s *Source) Fail(failure error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finish(failure)
}

func unwrapEnd(failure error) error {
	if errors.Is(failure, ErrEnd) {
		return ErrEnd
	}
	return failure
}

func (s *Source) isFinal(failure error) bool {
	return s.stopAtError || s.stopAtEnd && errors.Is(failure, ErrEnd)
}

func (s *Source) finish(failure error) {
	if s.queue.final == nil && s.cancelled == nil {
		s.queue.final = unwrapEnd(failure)
		s.noteFailure(failure)
		s.timeProducer()
		s.room.Broadcast()
		s.changed()
	}
}

func (s *Source) noteFailure(failure error) {
	if !errors.Is(failure, ErrEnd) {
		s.markFailed(failure)
	}
}

// Failed returns a context that ends at the stream's first error, with that error as its cause.
// It ends when the error is queued, which may be long before a call gets it.
func (s *Source) Failed() context.Context { return s.failed }

func (s *Source) changed() {
	if s.runner != nil {
		s.runner.sourceChanged()
	}
}

// awaitRoom lets a producer go on at once unless the queue is full. Then it waits until the queue is low.
func (s *Source) awaitRoom(ctx context.Context) error {
	for mustWait := s.queue.full(); ; mustWait = !s.queue.low() {
		switch {
		case s.cancelled != nil:
			return s.cancelled
		case s.queue.final != nil:
			return status.Errorf(status.FailedPrecondition, "put: the stream is over: %v", s.queue.final)
		case !mustWait, ctx.Err() != nil && !s.queue.full():
			return nil
		case ctx.Err() != nil:
			return status.Annotate(status.FromContext(ctx), "wait for room in a source")
		}
		s.blocked++
		s.timeProducer()
		s.room.Wait(ctx, &s.mu)
		s.blocked--
		s.timeProducer()
	}
}

// timeProducer follows every change to whether the producer is free to work. Timing the pauses,
// and not each element, keeps the clock off the path of a put that finds room.
func (s *Source) timeProducer() {
	s.busy.Set(s.runner != nil && s.blocked == 0 && s.queue.final == nil && s.cancelled == nil)
}

// Busy returns how long the producer has spent making elements: the time from the runner's start
// to the end of the stream, less that in which it waited for room.
func (s *Source) Busy() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.busy.Total(time.Now())
}

// pop takes the next outcome, which must be ready.
func (s *Source) pop(into *Element) error {
	err := s.queue.pop(into)
	if s.room.Waiting() > 0 && s.queue.low() {
		s.room.Broadcast()
	}
	return err
}

// popElement is pop where the next outcome is known to be an element.
func (s *Source) popElement() (e Element) {
	_ = s.pop(&e)
	return e
}

// interruption returns why a read must take nothing, or nil. A deadline that has passed is
// no such reason, since it only forbids waiting.
func (s *Source) interruption(ctx context.Context) error {
	if s.cancelled == nil && ctx.Err() == context.Canceled {
		return waitError(ctx)
	}
	return s.cancelled
}

// awaitChange blocks a read until something may have changed, or says why not.
func (s *Source) awaitChange(ctx context.Context) error {
	if ctx.Err() != nil {
		return waitError(ctx)
	}
	s.readers.Wait(ctx, &s.mu)
	return s.interruption(ctx)
}

func waitError(ctx context.Context) error {
	return status.Annotate(status.FromContext(ctx), "wait for an element")
}

func (s *Source) stats() Stats {
	return Stats{
		Produced: s.queue.produced, PrefetchedElements: s.queue.elements(), PrefetchedBytes: s.queue.bytes,
		Waiting: s.readers.Waiting(),
	}
}

// take claims the source for one runner.
func (s *Source) take() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.taken || s.closed {
		return status.Errorf(status.FailedPrecondition, "create task runner: the source is closed or has a runner already; make a new one")
	}
	s.taken = true
	return nil
}

// refuse disposes of a source for which no runner can be made.
func (s *Source) refuse(reason error) error {
	s.CloseUnused()
	return reason
}

// start gives the source to a runner that reads roundSize elements at a time,
// or single outcomes if that is 0.
func (s *Source) start(runner listener, options Options, roundSize int64) error {
	if options.PrefetchElements < 0 || options.PrefetchBytes < 0 {
		return s.refuse(status.Errorf(status.InvalidArgument,
			"create task runner: a prefetch of %d elements and %d bytes is negative", options.PrefetchElements, options.PrefetchBytes))
	}
	if err := s.take(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.cancelled
	}
	s.runner, s.stopAtEnd, s.stopAtError = runner, options.StopAtEnd, roundSize > 0
	s.queue.setLimits(options, max(1, roundSize))
	// A producer may have been quicker than the runner.
	if failure := s.queue.lastFailure(); failure != nil && s.isFinal(failure) {
		s.queue.makeLastFailureFinal()
	}
	s.timeProducer()
	s.room.Broadcast()
	if s.iterator != nil {
		go s.run()
	}
	return nil
}

// run is the goroutine of a source that has an iterator.
func (s *Source) run() {
	defer close(s.finished)
	defer status.Recover(s.Fail)
	s.pullAll()
	<-s.closing
	s.iterator.Close()
}

func (s *Source) pullAll() {
	defer status.Recover(s.Fail)
	for s.ctx.Err() == nil {
		batch, failure := s.iterator.Next(s.ctx)
		if failure != nil {
			if s.PutError(context.Background(), failure) != nil || s.isFinal(failure) {
				return
			}
		} else if s.Put(context.Background(), batch) != nil {
			batch.Release()
			return
		}
	}
}

func (s *Source) cancel(reason error) {
	defer s.stop() // only after the reason is set, or a reader could get the cancelled iterator's error
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cancelled != nil {
		return
	}
	s.cancelled = reason
	s.timeProducer()
	for s.queue.outcomes.count > 0 {
		s.mu.ReleaseLater(s.popElement().Batch)
	}
	if s.runner != nil {
		s.runner.sourceCancelled()
	}
	s.readers.Broadcast()
	s.room.Broadcast()
}

// Stopped is closed once the runner is cancelled or closed.
func (s *Source) Stopped() <-chan struct{} { return s.ctx.Done() }

// Close cancels the source and its runner, and closes the iterator. If a pull
// is stuck, Close returns after a quarter of a second, and the iterator is
// closed when the pull returns. Close may be repeated.
func (s *Source) Close() {
	s.cancel(errCancelled)
	s.mu.Lock()
	first, running := !s.closed, s.runner != nil
	s.closed = true
	s.mu.Unlock()
	if !first || s.iterator == nil {
		return
	}
	if !running {
		s.iterator.Close()
		return
	}
	close(s.closing)
	select {
	case <-s.finished:
	case <-time.After(closeGrace):
	}
}

// CloseUnused closes a source that no runner has taken, and reports whether it did.
func (s *Source) CloseUnused() bool {
	unused := s.take() == nil
	if unused {
		s.Close()
	}
	return unused
}
