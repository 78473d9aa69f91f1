package syncx

import (
	"context"
	"slices"
	"sync"
)

// Cond is a condition variable whose waits also end with a context. Every method
// needs the lock that is passed to Wait. The zero value has no waiters.
type Cond struct {
	asleep  []chan struct{} // oldest first; each has room for one wake-up
	spare   []chan struct{} // saves an allocation for each wait
	waiting int
}

// Wait unlocks l, waits until it is woken or ctx ends, and locks l again. The
// caller then checks its condition, and after that ctx.
func (c *Cond) Wait(ctx context.Context, l sync.Locker) {
	var wake chan struct{}
	if last := len(c.spare) - 1; last >= 0 {
		wake, c.spare = c.spare[last], c.spare[:last]
	} else {
		wake = make(chan struct{}, 1)
	}
	c.asleep = append(c.asleep, wake)
	c.waiting++
	// The work that Unlock runs may panic, and the caller still expects the lock.
	defer c.finishWait(ctx, l, wake)
	l.Unlock()
	if done := ctx.Done(); done == nil {
		<-wake
	} else {
		select {
		case <-wake:
		case <-done:
		}
	}
}

func (c *Cond) finishWait(ctx context.Context, l sync.Locker, wake chan struct{}) {
	l.Lock()
	c.waiting--
	if i := slices.Index(c.asleep, wake); i >= 0 {
		c.asleep = slices.Delete(c.asleep, i, i+1)
	} else if ctx.Err() != nil {
		c.Signal() // this waiter may leave without using its wake-up
	}
	if len(wake) > 0 {
		<-wake
	}
	c.spare = append(c.spare, wake)
}

// Signal wakes the waiter that has slept longest, if there is one.
func (c *Cond) Signal() {
	if len(c.asleep) > 0 {
		c.asleep[0] <- struct{}{}
		c.asleep = slices.Delete(c.asleep, 0, 1)
	}
}

// Broadcast wakes all waiters.
func (c *Cond) Broadcast() {
	for _, wake := range c.asleep {
		wake <- struct{}{}
	}
	c.asleep = c.asleep[:0]
}

// Waiting returns the number of Wait calls that have not returned.
func (c *Cond) Waiting() int { return c.waiting }
