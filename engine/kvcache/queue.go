package kvcache

import (
	"context"
	"sync"

	"podlink/engine/status"
)

// Queue hands each item to one taker, in order. Put never waits.
type Queue[T any] struct {
	mu      sync.Mutex
	items   []T
	err     error
	changed chan struct{} // nil while nobody waits
}

// NewQueue returns an empty queue.
func NewQueue[T any]() *Queue[T] { return new(Queue[T]) }

// Put adds an item, unless the queue is closed.
func (q *Queue[T]) Put(item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.items = append(q.items, item)
		q.wake()
	}
}

// Close makes Take fail with cause once the queue is empty.
func (q *Queue[T]) Close(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.err = cause
	q.wake()
}

func (q *Queue[T]) wake() {
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}

// Len returns the number of items.
func (q *Queue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.items)
}

// Take waits for an item and returns up to limit of them. It returns what is
// there even if ctx has ended.
func (q *Queue[T]) Take(ctx context.Context, limit int) ([]T, error) {
	for {
		items, changed, err := q.poll(limit)
		if changed == nil {
			return items, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, status.FromContext(ctx)
		}
	}
}

// Wait is Take that takes nothing.
func (q *Queue[T]) Wait(ctx context.Context) error {
	_, err := q.Take(ctx, 0)
	return err
}

func (q *Queue[T]) poll(limit int) (items []T, changed <-chan struct{}, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.items) > 0 {
		n := min(limit, len(q.items))
		items, q.items = q.items[:n:n], q.items[n:]
		return items, nil, nil
	}
	if q.err != nil {
		return nil, nil, q.err
	}
	if q.changed == nil {
		q.changed = make(chan struct{})
	}
	return nil, q.changed, nil
}
