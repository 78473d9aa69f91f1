package feed

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/internal/delivery"
	"podlink/engine/status"
	"podlink/engine/taskrunner"
)

// backlog has the batches that a policy has taken from the runner and not yet sent.
// The feed's lock guards it.
type backlog struct {
	feed    *Feed
	trainer string
	policy  policy

	queue []taskrunner.Element
	// final is why the runner has no more: taskrunner.ErrEnd or the source's error.
	final     error
	nextIndex int64
	missed    int64 // batches that left a cross-trainer cache before this backlog came to them

	// wanted is how many batches to ask the runner for next.
	wanted   int
	fetching bool
}

// want asks for up to n more batches in the background. The policy advances when they come.
func (b *backlog) want(n int) {
	b.wanted = n
	if n > 0 && !b.fetching && b.final == nil {
		b.fetching = true
		b.feed.fetchers.Go(b.fetch)
	}
}

func (b *backlog) fetch() {
	f := b.feed
	defer status.Recover(f.service.logBug)
	f.mu.Lock()
	defer f.mu.Unlock()
	for b.wanted > 0 && b.final == nil && !f.closed {
		elements, err := b.takeUnlocked(b.wanted)
		if f.closed {
			f.release(elements)
			break
		}
		b.add(elements)
		if err != nil {
			b.final = cmp.Or(f.failure, err)
			f.changed.Broadcast()
		}
		b.policy.advance()
	}
	b.fetching = false
}

func (b *backlog) add(elements []taskrunner.Element) {
	if len(elements) == 0 {
		return
	}
	b.missed += elements[0].Index - b.nextIndex
	b.nextIndex = elements[len(elements)-1].Index + 1
	if len(b.queue) > 0 {
		elements = append(b.queue, elements...)
	}
	b.queue = elements
}

// takeUnlocked unlocks the feed while it waits for the runner.
func (b *backlog) takeUnlocked(n int) ([]taskrunner.Element, error) {
	f := b.feed
	f.mu.Unlock()
	defer f.mu.Lock()
	defer f.service.meters.sourceWait.Since(time.Now())
	elements, err := f.take(b.trainer, n)
	if errors.Is(err, taskrunner.ErrEnd) {
		// A runner gives an error to one caller only, and the others may then see a clean end.
		// Waiting for every take in progress makes sure that such an error is recorded first.
		f.taking.Lock()
		defer f.taking.Unlock()
	}
	return elements, err
}

// take waits for the runner. The source's first error is the end of the feed.
func (f *Feed) take(trainer string, n int) (elements []taskrunner.Element, err error) {
	f.taking.RLock()
	defer f.taking.RUnlock()
	share := max(delivery.TensorWeight, min(f.window/delivery.Window, delivery.MaxWeight))
	quota := taskrunner.Quota{Elements: min(n, share/delivery.TensorWeight), Bytes: share}
	switch runner := f.runner.(type) {
	case *taskrunner.FCFS:
		elements, err = runner.Take(context.Background(), quota, nil)
	case *taskrunner.Caching:
		elements, err = runner.Take(context.Background(), trainer, quota, nil)
	}
	if err = f.checkEnd(err); err != nil && !errors.Is(err, taskrunner.ErrEnd) {
		f.source.Fail(err)
		f.fail(err)
	}
	return elements, err
}

// pop removes the first n batches.
func (b *backlog) pop(n int) (first []taskrunner.Element) {
	first, b.queue = b.queue[:n:n], b.queue[n:]
	return first
}

// putBack queues batches that no user took, to be sent again in the source's order.
func (b *backlog) putBack(elements []taskrunner.Element) {
	if len(elements) == 0 {
		return
	}
	b.feed.returned += int64(len(elements))
	b.feed.service.meters.returned.Add(len(elements))
	b.queue = slices.Concat(elements, b.queue)
	slices.SortFunc(b.queue, func(x, y taskrunner.Element) int { return cmp.Compare(x.Index, y.Index) })
}

// release releases the elements once the lock is unlocked.
func (f *Feed) release(elements []taskrunner.Element) {
	if len(elements) > 0 {
		f.mu.Later(func() {
			for i := range elements {
				elements[i].Release()
			}
		})
	}
}
