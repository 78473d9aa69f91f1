package feed

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// supply is the batches that a policy has taken from the runner and not yet sent.
// The feed's lock guards it.
type supply struct {
	feed    *Feed
	trainer string
	policy  policy

	queue []taskrunner.Element
	// final is why the runner has no more: taskrunner.ErrEnd or the source's error.
	final     error
	nextIndex int64
	missed    int64

	// wanted is how many batches to ask the runner for next.
	wanted  int
	filling bool
}

// want has up to n more batches fetched, and the policy advanced when they come.
func (s *supply) want(n int) {
	s.wanted = n
	if n > 0 && !s.filling && s.final == nil {
		s.filling = true
		s.feed.fillers.Go(s.fill)
	}
}

func (s *supply) fill() {
	f := s.feed
	defer status.Recover(f.service.logBug)
	f.mu.Lock()
	defer f.mu.Unlock()
	for s.wanted > 0 && s.final == nil && !f.closed {
		elements, err := s.takeUnlocked(s.wanted)
		if f.closed {
			f.release(elements)
			break
		}
		s.add(elements)
		if err != nil {
			s.final = cmp.Or(f.failure, err)
			f.changed.Broadcast()
		}
		s.policy.advance()
	}
	s.filling = false
}

func (s *supply) add(elements []taskrunner.Element) {
	if len(elements) == 0 {
		return
	}
	s.missed += elements[0].Index - s.nextIndex
	s.nextIndex = elements[len(elements)-1].Index + 1
	if len(s.queue) > 0 {
		elements = append(s.queue, elements...)
	}
	s.queue = elements
}

func (s *supply) takeUnlocked(n int) ([]taskrunner.Element, error) {
	f := s.feed
	f.mu.Unlock()
	defer f.mu.Lock()
	defer f.service.meters.sourceWait.Since(time.Now())
	elements, err := f.take(s.trainer, n)
	if errors.Is(err, taskrunner.ErrEnd) {
		// A runner gives an error to one caller only. Whoever got one records it first.
		f.taking.Lock()
		defer f.taking.Unlock()
	}
	return elements, err
}

// take waits for the runner. The source's first error is the end of the feed.
func (f *Feed) take(trainer string, n int) (elements []taskrunner.Element, err error) {
	f.taking.RLock()
	defer f.taking.RUnlock()
	share := max(tensorWeight, min(f.window/windowDeliveries, maxDeliveryWeight))
	quota := taskrunner.Quota{Elements: min(n, share/tensorWeight), Bytes: share}
	elements = make([]taskrunner.Element, 0, min(n, 16))
	switch runner := f.runner.(type) {
	case *taskrunner.FCFS:
		elements, err = runner.Take(context.Background(), quota, elements)
	case *taskrunner.Caching:
		elements, err = runner.Take(context.Background(), trainer, quota, elements)
	}
	if err = f.checkEnd(err); err != nil && !errors.Is(err, taskrunner.ErrEnd) {
		f.source.Fail(err)
		f.fail(err)
	}
	return elements, err
}

// pop removes the first n batches.
func (s *supply) pop(n int) (first []taskrunner.Element) {
	first, s.queue = s.queue[:n:n], s.queue[n:]
	return first
}

// putBack has batches that no user took sent again, in the source's order.
func (s *supply) putBack(elements []taskrunner.Element) {
	if len(elements) == 0 {
		return
	}
	s.feed.returned += int64(len(elements))
	s.feed.service.meters.returned.Add(len(elements))
	s.queue = slices.Concat(elements, s.queue)
	slices.SortFunc(s.queue, func(a, b taskrunner.Element) int { return cmp.Compare(a.Index, b.Index) })
}

// release needs the lock.
func (f *Feed) release(elements []taskrunner.Element) {
	if len(elements) > 0 {
		f.mu.Later(func() {
			for i := range elements {
				elements[i].Release()
			}
		})
	}
}
