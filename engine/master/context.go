package master

import (
	"context"
	"time"

	"podlink/engine/status"
)

// join returns a context with the caller's values that ends when either does.
func join(caller, owner context.Context) (_ context.Context, stop func()) {
	if caller.Done() == nil {
		return inherit(owner, caller), func() {}
	}
	ctx, cancel := context.WithCancelCause(caller)
	unwatch := context.AfterFunc(owner, func() { cancel(context.Cause(owner)) })
	return ctx, func() {
		unwatch()
		cancel(nil)
	}
}

// inherit is owner with the values of a caller that never ends.
func inherit(owner, caller context.Context) context.Context {
	if caller == context.Background() {
		return owner
	}
	return &inherited{owner, caller}
}

type detachedKey struct{}

// Detach marks the context of work on a goroutine that its caller did not bring.
func Detach(ctx context.Context) context.Context { return context.WithValue(ctx, detachedKey{}, true) }

// Detached reports whether ctx belongs to a peer's request or to background work,
// and so not to a thread of the host.
func Detached(ctx context.Context) bool { return ForPeer(ctx) || ctx.Value(detachedKey{}) != nil }

type interruptKey struct{}

const interruptPeriod = 25 * time.Millisecond

// WithInterrupt has a call that waits for another ask interrupted now and then,
// on the caller's goroutine, and give up if it says so.
func WithInterrupt(ctx context.Context, interrupted func() bool) context.Context {
	return context.WithValue(ctx, interruptKey{}, interrupted)
}

type inherited struct {
	context.Context
	caller context.Context
}

func (c *inherited) Value(key any) any {
	if value := c.caller.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

// turns admits as many holders as it has capacity. Waiting for one can be cancelled.
type turns chan struct{}

func (t turns) take(ctx context.Context) error {
	if err := ended(ctx); err != nil {
		return err
	}
	select {
	case t <- struct{}{}:
		return nil
	default:
	}
	var ticks <-chan time.Time
	interrupted, _ := ctx.Value(interruptKey{}).(func() bool)
	if interrupted != nil {
		ticks = time.Tick(interruptPeriod)
	}
	for {
		select {
		case t <- struct{}{}:
			return nil
		case <-ctx.Done():
			return status.FromContext(ctx)
		case <-ticks:
			if interrupted() {
				return status.Errorf(status.Cancelled, "interrupted while waiting for another call")
			}
		}
	}
}

func (t turns) give() { <-t }
