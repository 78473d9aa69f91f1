package syncx

import "context"

// Join returns a context that has the caller's values, and ends when the caller or
// the owner does, with the same cause. Call stop when the work is done. That only
// frees the context, and need not end it.
func Join(caller, owner context.Context) (_ context.Context, stop func()) {
	switch {
	case caller == context.Background():
		return owner, func() {}
	case caller.Done() == nil:
		return &withValues{owner, caller}, func() {}
	}
	ctx, cancel := context.WithCancelCause(caller)
	if owner.Err() != nil {
		cancel(context.Cause(owner)) // AfterFunc would do it too late for the first check
	}
	unwatch := context.AfterFunc(owner, func() { cancel(context.Cause(owner)) })
	return ctx, func() {
		unwatch()
		cancel(nil)
	}
}

// withValues adds the values of a context that never ends. It needs no watching,
// which makes it far cheaper than the general case.
type withValues struct {
	context.Context
	values context.Context
}

func (c *withValues) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}
