package kvcache

import (
	"context"
	"sync"

	"podlink/engine/internal/syncx"
	"podlink/engine/status"
)

// Queue hands each item to one taker, in order. Put never waits.
type Queue[T any] struct {
	mu      sync.Mutex
	items   []T
	err     error
	changed syncx.Cond
}

// NewQueue returns an empty queue.
func NewQueue[T any]() *Queue[T] { return new(Queue[T]) }

// Put adds an item, unless the queue is closed.
func (q *Queue[T]) Put(item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.items = append(q.items, item)
		q.changed.Broadcast()
	}
}

// Close makes Take fail with cause once the queue is empty.
func (q *Queue[T]) Close(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.err = cause
	q.changed.Broadcast()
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
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.items) == 0 {
		if q.err != nil {
			return nil, q.err
		}
		if ctx.Err() != nil {
			return nil, status.FromContext(ctx)
		}
		q.changed.Wait(ctx, &q.mu)
	}
	n := min(limit, len(q.items))
	items := q.items[:n:n]
	q.items = q.items[n:]
	return items, nil
}

// Wait is Take that takes nothing.
func (q *Queue[T]) Wait(ctx context.Context) error {
	_, err := q.Take(ctx, 0)
	return err
}
