package pod

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"podlink/engine/status"
)

// quota bounds the memory that transfers hold. Transfers of one program share
// their part, and one that is larger than the whole quota runs alone.
//
// They get in by order of arrival, even those that would share or fit, or a large
// one might never find room.
type quota struct {
	// front is held by the transfer that is next. It cannot count the bytes itself,
	// since the limit changes and programs are shared.
	front *semaphore.Weighted

	mu      sync.Mutex
	limit   int64
	used    int64
	sharers map[any]int
	changed chan struct{} // closed, and replaced, when there may be room
}

func newQuota(limit int64) *quota {
	return &quota{front: semaphore.NewWeighted(1), limit: limit, sharers: map[any]int{}, changed: make(chan struct{})}
}

func (q *quota) setLimit(limit int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.limit = limit
	q.wake()
}

func (q *quota) wake() {
	close(q.changed)
	q.changed = make(chan struct{})
}

// acquire waits for room for the program that key stands for.
func (q *quota) acquire(ctx context.Context, key any, size int) (release func(), err error) {
	if q.front.Acquire(ctx, 1) == nil {
		defer q.front.Release(1)
	}
	for ctx.Err() == nil {
		changed, admitted := q.admit(key, int64(size))
		if admitted {
			return func() { q.release(key, int64(size)) }, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return nil, status.Annotate(status.FromContext(ctx), "wait for %d bytes of the server's memory quota", size)
}

func (q *quota) admit(key any, size int64) (changed <-chan struct{}, admitted bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sharers[key] == 0 {
		if q.used > 0 && size > q.limit-q.used {
			return q.changed, false
		}
		q.used += size
	}
	q.sharers[key]++
	return nil, true
}

func (q *quota) release(key any, size int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sharers[key]--; q.sharers[key] == 0 {
		delete(q.sharers, key)
		q.used -= size
		q.wake()
	}
}
