package pod

import (
	"context"
	"sync/atomic"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// DefaultPatience is how long a call waits for a server that is out of reach.
	DefaultPatience = 10 * time.Second
	// retryPause spaces the attempts on a node that is there but does not serve.
	retryPause = 20 * time.Millisecond
)

// dialer keeps a link to one server, through all its lives.
type dialer struct {
	hub      *rpc.Hub
	address  string
	patience time.Duration // negative for no limit
	peer     atomic.Pointer[rpc.Peer]
	closed   atomic.Bool
}

// current returns nil while the server is out of reach.
func (d *dialer) current() *rpc.Session {
	if peer := d.peer.Load(); peer != nil {
		return peer.Current()
	}
	return nil
}

func (d *dialer) patiently(ctx context.Context) (context.Context, context.CancelFunc) {
	if d.patience < 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, d.patience)
}

// session waits for the server, which may start late or come back.
func (d *dialer) session(ctx context.Context) (*rpc.Session, error) {
	if s := d.current(); s != nil {
		return s, nil
	}
	patience, stop := d.patiently(ctx)
	defer stop()
	for {
		peer, err := d.hub.Dial(patience, d.address)
		if err == nil {
			d.hold(peer)
			var s *rpc.Session
			if s, err = peer.Session(patience); err == nil {
				return s, nil
			}
			if pause(patience) {
				continue // the link was ended, so make another
			}
		}
		if ctx.Err() == nil && patience.Err() != nil {
			return nil, status.Errorf(status.Unavailable, "the pod's host %q was out of reach for %v: %w", d.address, d.patience, err)
		}
		return nil, err
	}
}

// hold keeps the link coming back. peer may be nil.
func (d *dialer) hold(peer *rpc.Peer) {
	if earlier := d.peer.Swap(peer); earlier != nil {
		earlier.Release()
	}
	if peer != nil && d.closed.Load() {
		d.hold(nil)
	}
}

func (d *dialer) hangUp() {
	d.closed.Store(true)
	d.hold(nil)
}

// pause reports false if ctx ends first.
func pause(ctx context.Context) bool {
	select {
	case <-time.After(retryPause):
		return true
	case <-ctx.Done():
		return false
	}
}
