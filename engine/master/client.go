package master

import (
	"cmp"
	"context"
	"time"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// NoLimit is the limit of a call that may take any time, whatever the default.
const NoLimit time.Duration = -1

// Client is the LocalMaster of TensorFlow, for a master in this process or
// another. Its methods are those of Master, with a limit on the call's time: 0
// for the master's default, or less for none.
//
// A call to a master in this process runs on the caller's goroutine and shares
// its values. At the limit it is cancelled, and returns once the master no
// longer uses the request. A call to another node returns at the limit.
type Client struct {
	master       Master
	defaultLimit time.Duration
	remote       *remote // nil for a master in this process
}

// NewClient calls a master in this process without registering it.
func NewClient(m Master, defaultLimit time.Duration) *Client {
	return &Client{master: m, defaultLimit: defaultLimit}
}

// Local reports whether calls go straight to the master.
func (c *Client) Local() bool { return c.remote == nil }

// Pool returns the memory from which feeds reach the master without a copy, or
// nil if no memory is better than another.
func (c *Client) Pool() *memory.Pool {
	if c.remote == nil {
		return nil
	}
	return PoolFor(c.remote.peer)
}

// Close releases the link, if there is one. It closes no session.
func (c *Client) Close() {
	if c.remote != nil {
		c.remote.close()
	}
}

func (c *Client) limited(ctx context.Context, limit time.Duration) (_ context.Context, stop func()) {
	if limit == 0 {
		limit = c.defaultLimit
	} else if c.remote != nil {
		ctx = context.WithValue(ctx, ownLimitKey{}, true)
	}
	if limit <= 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, limit)
}

// ownLimitKey marks a remote call to which the master's default does not apply.
type ownLimitKey struct{}

// invoke reports success whenever the master does, even past the limit, because
// a failure would hide what the call has made.
func invoke[Q, R any](ctx context.Context, c *Client, limit time.Duration, operation string,
	method func(Master, context.Context, Q) (R, error), request Q,
) (response R, err error) {
	ctx, stop := c.limited(ctx, limit)
	defer stop()
	if err = ended(ctx); err == nil {
		response, err = method(c.master, ctx, request)
	}
	return response, c.explain(ctx, operation, err)
}

// tearDown starts even if ctx has ended, since the work goes on in the background.
func tearDown[Q any](ctx context.Context, c *Client, limit time.Duration, operation string,
	method func(Master, context.Context, Q) error, request Q,
) error {
	ctx, stop := c.limited(ctx, limit)
	defer stop()
	return c.explain(ctx, operation, method(c.master, ctx, request))
}

// explain adds the operation's name to an error, unless a remote master has done so.
// If ctx has ended, its cause replaces whatever error the master gave.
func (c *Client) explain(ctx context.Context, operation string, err error) error {
	switch {
	case err == nil || c.remote != nil:
		return err
	case ctx.Err() != nil:
		err = status.FromContext(ctx)
	}
	return status.Annotate(err, "%s", operation)
}

// Settle is for a Master to end a step with. If ctx has ended, it releases the
// result and returns the cause instead.
func Settle(ctx context.Context, result Result, err error) (Result, error) {
	if why := ended(ctx); why != nil {
		ReleaseAll(result.Values)
		return Result{}, why
	}
	return result, err
}

// checkCount refuses, and releases, a result that lacks one value for each fetch.
func (r *Result) checkCount(fetches int) error {
	if len(r.Values) == fetches {
		return nil
	}
	err := status.Errorf(status.Internal, "%d values were fetched, but %d came back", fetches, len(r.Values))
	ReleaseAll(r.Values)
	*r = Result{}
	return err
}

func checkFed(values []Value, feeds int) error {
	if len(values) != feeds {
		return status.Errorf(status.InvalidArgument, "%d feeds are named, but %d values are given", feeds, len(values))
	}
	return nil
}

// CreateSession is Master.CreateSession. A session on another node is closed
// when the link to that node is lost for good.
func (c *Client) CreateSession(ctx context.Context, limit time.Duration, request CreateSessionRequest) (CreateSessionResponse, error) {
	return invoke(ctx, c, limit, "create session", Master.CreateSession, request)
}

// ExtendSession is Master.ExtendSession. Since an extension cannot be undone, a
// remote one waits up to VerdictPatience past its limit to hear what became of
// it, and then gives UNKNOWN.
func (c *Client) ExtendSession(ctx context.Context, limit time.Duration, request ExtendSessionRequest) (int64, error) {
	return invoke(ctx, c, limit, "extend session", Master.ExtendSession, request)
}

// RunStep is Master.RunStep.
func (c *Client) RunStep(ctx context.Context, limit time.Duration, request RunStepRequest) (result Result, err error) {
	// This avoids invoke, which would copy the large request and slow every step down.
	ctx, stop := c.limited(ctx, limit)
	defer stop()
	if err = cmp.Or(ended(ctx), checkFed(request.Values, len(request.Feeds))); err == nil {
		if result, err = c.master.RunStep(ctx, request); err == nil {
			err = result.checkCount(len(request.Fetches))
		}
	}
	return result, c.explain(ctx, "run step", err)
}

// PartialRunSetup is Master.PartialRunSetup.
func (c *Client) PartialRunSetup(ctx context.Context, limit time.Duration, request PrepareRequest) (string, error) {
	return invoke(ctx, c, limit, "set up partial run", Master.PartialRunSetup, request)
}

// CloseSession is Master.CloseSession. Past its limit it goes on in the background.
func (c *Client) CloseSession(ctx context.Context, limit time.Duration, session string) error {
	return tearDown(ctx, c, limit, "close session", Master.CloseSession, session)
}

// ListDevices is Master.ListDevices.
func (c *Client) ListDevices(ctx context.Context, limit time.Duration, session string) (Devices, error) {
	return invoke(ctx, c, limit, "list devices", Master.ListDevices, session)
}

// Reset is Master.Reset. Past its limit it goes on in the background.
func (c *Client) Reset(ctx context.Context, limit time.Duration, request ResetRequest) error {
	return tearDown(ctx, c, limit, "reset", Master.Reset, request)
}

// MakeCallable is Master.MakeCallable.
func (c *Client) MakeCallable(ctx context.Context, limit time.Duration, request PrepareRequest) (int64, error) {
	return invoke(ctx, c, limit, "make callable", Master.MakeCallable, request)
}

// RunCallable is Master.RunCallable.
func (c *Client) RunCallable(ctx context.Context, limit time.Duration, request RunCallableRequest) (Result, error) {
	return invoke(ctx, c, limit, "run callable", Master.RunCallable, request)
}

// ReleaseCallable is Master.ReleaseCallable.
func (c *Client) ReleaseCallable(ctx context.Context, limit time.Duration, callable Callable) error {
	return tearDown(ctx, c, limit, "release callable", Master.ReleaseCallable, callable)
}
