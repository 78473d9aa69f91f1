package link

import (
	"cmp"
	"context"
	"errors"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/backoff"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// sharedDial is a link in the making. The handler's lock guards it.
type sharedDial struct {
	done    chan struct{} // closed once link and err are set
	link    *Link
	err     error
	lastErr error // why the latest attempt failed
	waiters int
	cancel  context.CancelFunc
}

// Link returns the dialed link to an address, and makes it if there is none.
// While the peer is UNAVAILABLE it tries again until ctx ends. Concurrent callers
// share one dial. A link that exists is returned even if it is reconnecting.
func (h *Handler) Link(ctx context.Context, address string) (*Link, error) {
	if !h.enter() {
		return nil, status.Annotate(ErrHandlerClosed, "link to %q", address)
	}
	defer h.workers.Done()
	for {
		l, busy, err := h.linkOnce(ctx, address)
		if busy == nil {
			return l, status.Annotate(err, "link to %q", address)
		}
		select {
		case <-busy:
		case <-ctx.Done():
			return nil, status.Annotate(status.FromContext(ctx), "link to %q", address)
		}
	}
}

// linkOnce returns busy if an unlink or an abandoned dial has to end first.
func (h *Handler) linkOnce(ctx context.Context, address string) (l *Link, busy <-chan struct{}, err error) {
	to := target{address: address}
	h.mu.Lock()
	dial := h.dialing[to]
	if dial == nil {
		if l = h.dialedTo(address); l != nil {
			defer h.mu.Unlock()
			if l.unlinking {
				return nil, l.ctx.Done(), nil
			}
			signal(l.hurry)
			return l, nil, nil
		}
		dial = h.startDial(to)
	} else if dial.waiters == 0 {
		h.mu.Unlock()
		return nil, dial.done, nil
	}
	dial.waiters++
	h.mu.Unlock()

	select {
	case <-dial.done:
		return dial.link, nil, dial.err
	case <-ctx.Done():
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if dial.waiters--; dial.waiters == 0 {
		dial.cancel()
	}
	return nil, nil, gaveUp(ctx, dial.lastErr)
}

func (h *Handler) dialedTo(address string) *Link {
	for _, l := range h.links {
		if l.dialed && l.route.Remote == address {
			return l
		}
	}
	return nil
}

// startDial needs the lock.
func (h *Handler) startDial(to target) *sharedDial {
	ctx, cancel := context.WithCancel(h.ctx)
	dial := h.reserve(to)
	dial.cancel = cancel
	h.spawn(func() {
		defer cancel()
		start := time.Now()
		h.dial(ctx, dial, to, fabric.Route{Remote: to.address}, h.config.ClusterID)
		h.tallies.links.Record(dial.err == nil, time.Since(start))
	})
	return dial
}

// reserve claims a target for a call of dial. The caller holds the lock.
func (h *Handler) reserve(to target) *sharedDial {
	dial := &sharedDial{done: make(chan struct{})}
	h.dialing[to] = dial
	return dial
}

// gaveUp says that ctx ended, and what had stood in the way.
func gaveUp(ctx context.Context, lastErr error) error {
	err := status.FromContext(ctx)
	if lastErr == nil {
		return err
	}
	return status.Errorf(status.CodeOf(err), "%w; the last attempt gave: %w", err, lastErr)
}

// dial makes a link to a reserved target, and leaves the outcome in dial.
func (h *Handler) dial(ctx context.Context, dial *sharedDial, to target, route fabric.Route, helloID uint64) {
	defer func() {
		h.mu.Lock()
		delete(h.dialing, to)
		h.mu.Unlock()
		close(dial.done)
	}()
	defer status.Recover(func(err error) { dial.err = err })
	start := time.Now()
	h.mu.Lock()
	route.LinkToken = uint64(h.newToken(to))
	h.mu.Unlock()

	c, err := h.connectRetrying(ctx, dial, route, helloID)
	if err != nil {
		dial.err = err
		return
	}
	l := h.newLink(c, route, c.info.ClusterID)
	if to.requested {
		l.clusterID = to.clusterID
	}
	l.helloID, l.requested, l.linkTime = helloID, to.requested, time.Since(start)
	h.mu.Lock()
	dial.err = h.insert(l)
	h.mu.Unlock()
	if dial.err != nil {
		c.drop(dial.err)
		return
	}
	select {
	case <-c.ready:
		dial.link = l
	case <-l.ctx.Done():
		dial.err = context.Cause(l.ctx)
	}
}

func (h *Handler) connectRetrying(ctx context.Context, dial *sharedDial, route fabric.Route, helloID uint64) (*connection, error) {
	pause := h.redialPause(nil)
	for {
		c, err := h.connect(ctx, route, helloID)
		switch {
		case err == nil:
			return c, nil
		case ctx.Err() != nil:
			return nil, gaveUp(ctx, dial.lastErr)
		case status.CodeOf(err) != status.Unavailable || errors.Is(err, errHelloFailed):
			return nil, err
		}
		h.mu.Lock()
		dial.lastErr = err
		h.mu.Unlock()
		if !pause.Wait(ctx) {
			return nil, gaveUp(ctx, err)
		}
	}
}

// errHelloFailed marks a failure that LLM-DataDist does not try again after.
var errHelloFailed = errors.New("the hello failed")

// connect makes one attempt at a connection.
func (h *Handler) connect(ctx context.Context, route fabric.Route, helloID uint64) (*connection, error) {
	conn, err := h.config.Fabric.Dial(ctx, route)
	if err != nil {
		return nil, err
	}
	c := h.newConnection(conn, true)
	h.spawn(c.serve)
	if err := c.hello(ctx, helloID); err != nil {
		c.drop(err)
		if !c.info.Native {
			return nil, status.Errorf(status.CodeOf(err), "%w: %w", errHelloFailed, err)
		}
		return nil, status.Annotate(err, "the peer did not take the hello")
	}
	return c, nil
}

// redial dials until it has a connection for the link's owner, or the link is gone.
func (l *Link) redial(pause backoff.Backoff) {
	h := l.handler
	for pause.Sleep(l.ctx) {
		h.mu.Lock()
		failed := l.dialFailed
		l.dialFailed = nil
		h.mu.Unlock()
		ctx, cancel := context.WithTimeout(l.ctx, timers.Redial(h.config.PeerTimeout))
		c, err := h.connect(ctx, l.route, l.helloID)
		cancel()
		if err == nil {
			h.mu.Lock()
			unwanted := l.offer(c)
			h.mu.Unlock()
			unwanted.drop(ErrUnlinked)
			return
		}
		if failed != nil {
			close(failed)
		}
		h.log.Debug("redial failed", "peer", l.Address(), "error", err)
		pause.Grow()
	}
}

// ReturnPatience is the time-out of AwaitReturn.
const ReturnPatience = timers.Return

// AwaitReturn gives a broken connection to a native peer one chance to come back:
// it dials at once, if this side does, and waits for the outcome. It reports whether
// the link has a connection.
func (l *Link) AwaitReturn(ctx context.Context) bool {
	mu := &l.handler.mu
	mu.Lock()
	if up := l.connection.err() == nil; up || !l.connection.info.Native {
		mu.Unlock()
		return up
	}
	l.adopted, l.dialFailed = cmp.Or(l.adopted, make(chan struct{})), cmp.Or(l.dialFailed, make(chan struct{}))
	adopted, failed := l.adopted, l.dialFailed
	mu.Unlock()
	signal(l.hurry)
	select {
	case <-adopted:
		return true
	case <-failed:
	case <-l.ctx.Done():
	case <-ctx.Done():
	case <-time.After(ReturnPatience):
	}
	return false
}

// redialPause returns a fresh pause for the dials of one link. hurry may be nil.
func (h *Handler) redialPause(hurry <-chan struct{}) backoff.Backoff {
	return backoff.Backoff{Longest: timers.RedialPause(h.config.PeerTimeout), Hurry: hurry}
}
