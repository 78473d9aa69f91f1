package master

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"podlink/engine/status"
)

type detachedKey struct{}

// Detach marks the context of work that runs on one of the engine's goroutines,
// and not on its caller's.
func Detach(ctx context.Context) context.Context { return context.WithValue(ctx, detachedKey{}, true) }

// Detached reports whether ctx belongs to a peer's request or to background work,
// and so not to a thread of the host.
func Detached(ctx context.Context) bool { return ForPeer(ctx) || ctx.Value(detachedKey{}) != nil }

type interruptKey struct{}

const interruptPeriod = 25 * time.Millisecond

// WithInterrupt lets a host interrupt a call that is waiting for another call. The
// waiting goroutine polls interrupted, and gives up once that returns true.
func WithInterrupt(ctx context.Context, interrupted func() bool) context.Context {
	return context.WithValue(ctx, interruptKey{}, interrupted)
}

// acquire takes one unit of a semaphore, unless ctx ends or the host interrupts the wait.
func acquire(ctx context.Context, slots *semaphore.Weighted) error {
	if err := ended(ctx); err != nil || slots.TryAcquire(1) {
		return err
	}
	interrupted, _ := ctx.Value(interruptKey{}).(func() bool)
	for {
		wait, stop := ctx, func() {}
		if interrupted != nil {
			wait, stop = context.WithTimeout(ctx, interruptPeriod)
		}
		err := slots.Acquire(wait, 1)
		stop()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return status.FromContext(ctx)
		case interrupted():
			return status.Errorf(status.Cancelled, "interrupted while waiting for another call")
		}
	}
}

// ended returns why ctx ended, or nil. A timer can be a millisecond late, so it
// waits for a context whose deadline has passed.
func ended(ctx context.Context) error {
	if deadline, limited := ctx.Deadline(); limited && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	if ctx.Err() == nil {
		return nil
	}
	return status.FromContext(ctx)
}
