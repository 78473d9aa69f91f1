package taskrunner

import (
	"context"
	"slices"
)

// FCFS gives each outcome of its source to exactly one call, in order.
type FCFS struct{ base }

// NewFCFS returns a first-come-first-served runner, which takes the source over.
func NewFCFS(source *Source, options Options) (*FCFS, error) {
	r := &FCFS{base{source}}
	if err := source.start(r, options, 0); err != nil {
		return nil, err
	}
	return r, nil
}

// sourceChanged wakes one reader, which wakes the next if it leaves anything.
func (r *FCFS) sourceChanged() {
	if r.source.readers.Waiting() > 0 && r.source.queue.ready() {
		r.source.readers.Signal()
	}
}

func (r *FCFS) sourceCancelled() {}

// await reports whether an outcome is ready.
func (r *FCFS) await(ctx context.Context, noWait bool) (bool, error) {
	s := r.source
	err := s.interruption(ctx)
	for err == nil && !s.queue.ready() && !noWait {
		err = s.awaitChange(ctx)
	}
	return err == nil && s.queue.ready(), err
}

func (r *FCFS) unlock() {
	r.sourceChanged()
	r.source.mu.Unlock()
}

// GetNext returns the next outcome: an element, an end or the source's error.
func (r *FCFS) GetNext(ctx context.Context, request Request) (result Result, err error) {
	r.source.mu.Lock()
	defer r.unlock()
	if ready, err := r.await(ctx, request.AllowSkip); !ready {
		return Result{Skip: err == nil}, err
	}
	if err = r.source.pop(&result.Element); isEnd(err) {
		result.EndOfSequence, err = true, nil
	}
	return result, err
}

// Take waits for the next outcome and appends to into the elements that are
// ready. It returns either elements or an error, which is ErrEnd at the end.
func (r *FCFS) Take(ctx context.Context, quota Quota, into []Element) ([]Element, error) {
	s := r.source
	s.mu.Lock()
	defer r.unlock()
	if ready, err := r.await(ctx, quota.NoWait); !ready {
		return into, err
	}
	first := s.queue.nextElement()
	if first == nil {
		return into, s.pop(new(Element))
	}
	into = quota.makeRoom(into, s.queue.outcomes.count, first.bytes)
	for taken, bytes := 0, 0; ; taken++ {
		next := s.queue.nextElement()
		if next == nil || !quota.admits(taken, bytes, next.bytes) {
			return into, nil
		}
		bytes += next.bytes
		into = append(into, s.popElement())
	}
}

// GiveBack takes over elements that were read and not used. They are served
// next, in the order given and with their indices, even after an end.
func (r *FCFS) GiveBack(elements ...Element) {
	s := r.source
	s.mu.Lock()
	defer r.unlock()
	for _, e := range slices.Backward(elements) {
		if s.cancelled != nil {
			s.mu.ReleaseLater(e.Batch)
		} else {
			s.queue.putBack(e)
		}
	}
}
