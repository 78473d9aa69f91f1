package pod

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/syncx"
	"podlink/engine/status"
)

// quota bounds the memory that transfers use. Transfers of one program share
// their part, and one that is larger than the whole quota runs alone.
//
// Transfers start in order of arrival, even those that would share or fit. Otherwise
// a large one might never find room.
type quota struct {
	// front is taken by the transfer that is next. The semaphore cannot count the bytes
	// itself, since the limit changes and programs are shared.
	front *semaphore.Weighted

	mu      sync.Mutex
	room    syncx.Cond // the transfer at the front waits here
	limit   int64
	used    int64
	sharers map[any]int
}

func newQuota(limit int64) *quota {
	return &quota{front: semaphore.NewWeighted(1), limit: limit, sharers: map[any]int{}}
}

func (q *quota) setLimit(limit int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.limit = limit
	q.room.Signal()
}

// acquire waits for room for the program that key stands for.
func (q *quota) acquire(ctx context.Context, key any, size int) (release func(), err error) {
	if q.front.Acquire(ctx, 1) == nil {
		defer q.front.Release(1)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; ctx.Err() == nil; q.room.Wait(ctx, &q.mu) {
		if q.admit(key, int64(size)) {
			return func() { q.release(key, int64(size)) }, nil
		}
	}
	return nil, status.Annotate(status.FromContext(ctx), "wait for %d bytes of the server's memory quota", size)
}

// admit needs the lock.
func (q *quota) admit(key any, size int64) bool {
	if q.sharers[key] == 0 {
		if q.used > 0 && size > q.limit-q.used {
			return false
		}
		q.used += size
	}
	q.sharers[key]++
	return true
}

func (q *quota) release(key any, size int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sharers[key]--; q.sharers[key] == 0 {
		delete(q.sharers, key)
		q.used -= size
		q.room.Signal()
	}
}
