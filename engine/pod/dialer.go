package pod

import (
	"context"
	"sync/atomic"
	"time"

	"podlink/engine/internal/backoff"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// DefaultPatience is how long a call waits for a server that is out of reach.
const DefaultPatience = timers.PodHost

// dialer keeps a link to one server, even across the server's restarts.
type dialer struct {
	hub     *rpc.Hub
	address string
	timeout time.Duration // negative for no limit
	peer    atomic.Pointer[rpc.Peer]
	closed  atomic.Bool
}

// current returns nil while the server is out of reach.
func (d *dialer) current() *rpc.Session {
	if peer := d.peer.Load(); peer != nil {
		return peer.Current()
	}
	return nil
}

// session waits for the server, which may start late or come back.
func (d *dialer) session(ctx context.Context) (s *rpc.Session, err error) {
	if s = d.current(); s != nil {
		return s, nil
	}
	// Dial tries until its context ends, so any earlier failure of it is final.
	// A link that ends while it is waited for can be made again.
	var final bool
	timedOut, err := backoff.Retry(ctx, d.timeout, func(error) bool { return !final }, func(ctx context.Context) error {
		peer, err := d.hub.Dial(ctx, d.address)
		if err != nil {
			final = ctx.Err() == nil
			return err
		}
		d.setPeer(peer)
		s, err = peer.Await(ctx, -1)
		return err
	})
	switch {
	case timedOut:
		return nil, status.Errorf(status.Unavailable, "the pod's host %q was out of reach for %v: %w", d.address, d.timeout, err)
	case err != nil && ctx.Err() != nil:
		return nil, stoppedWaiting(ctx, err)
	}
	return s, err
}

// stoppedWaiting gives the error of the last attempt the code of ctx, which has ended.
func stoppedWaiting(ctx context.Context, last error) error {
	cause := status.FromContext(ctx)
	if status.CodeOf(last) == status.CodeOf(cause) {
		return last
	}
	return status.Errorf(status.CodeOf(cause), "%w; %w", cause, last)
}

// setPeer takes over a result of Dial, whose link is restored for as long as the
// dialer keeps it. peer may be nil.
func (d *dialer) setPeer(peer *rpc.Peer) {
	if earlier := d.peer.Swap(peer); earlier != nil {
		earlier.Release()
	}
	if peer != nil && d.closed.Load() {
		d.setPeer(nil)
	}
}

func (d *dialer) hangUp() {
	d.closed.Store(true)
	d.setPeer(nil)
}
