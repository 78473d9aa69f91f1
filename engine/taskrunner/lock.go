package taskrunner

import (
	"context"
	"sync"

	"podlink/engine/tensor"
)

// lock is a mutex that puts off releasing batches until it is unlocked, because
// the last Release may run the host's code.
type lock struct {
	sync.Mutex
	dropped []tensor.Batch
}

func (l *lock) releaseLater(b tensor.Batch) { l.dropped = append(l.dropped, b) }

// Unlock also releases what was passed to releaseLater.
func (l *lock) Unlock() {
	if len(l.dropped) == 0 {
		l.Mutex.Unlock()
		return
	}
	l.unlockAndRelease()
}

func (l *lock) unlockAndRelease() {
	var few [4]tensor.Batch
	dropped := few[:copy(few[:], l.dropped)]
	if len(dropped) < len(l.dropped) {
		dropped, l.dropped = l.dropped, nil
	} else {
		clear(l.dropped)
		l.dropped = l.dropped[:0]
	}
	l.Mutex.Unlock()
	for _, b := range dropped {
		b.Release()
	}
}

// condition is a sync.Cond whose waits also end with a context.
type condition struct {
	sync.Cond
	waiting int
}

// wait may return early, so the caller checks ctx and its own condition again.
func (c *condition) wait(ctx context.Context) {
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() {
			c.L.Lock()
			defer c.L.Unlock()
			c.Broadcast()
		})()
	}
	c.waiting++
	c.Wait()
	c.waiting--
}
