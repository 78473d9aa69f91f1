package link

import (
	"context"
	"errors"
	"strconv"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/backoff"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// Link is a lasting tie to one peer. Its methods may be called from any goroutine.
type Link struct {
	handler *Handler
	dialed  bool
	// route is where a dialed link dials. An accepted one has only Remote.
	route fabric.Route
	// helloID is what a dialed link says in its hello.
	helloID uint64
	// requested is true if a packed request made the link, and so named the peer.
	requested bool
	linkTime  time.Duration

	// ctx ends, with the reason, when the link leaves the table.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// offered tells the owner that next is set.
	offered chan struct{}
	// hurry cuts short the pause between two dials.
	hurry chan struct{}

	// The handler's lock guards the rest.
	clusterID  uint64
	endpoint   Endpoint    // set before the first connection is ready
	connection *connection // the latest
	next       *connection // past its hello, and waiting to replace the latest
	// AwaitReturn makes these two. adopted is closed when next becomes the latest
	// connection, and dialFailed when the next dial to begin fails.
	adopted, dialFailed chan struct{}
	lost                bool
	unlinking           bool
	superseded          bool // the peer seems to have started anew
	reconnections       int
	use                 use
	phases              map[string]*Timing
}

func (h *Handler) newLink(first *connection, route fabric.Route, clusterID uint64) *Link {
	return &Link{
		handler: h, dialed: first.dialed, route: route, clusterID: clusterID, connection: first,
		offered: make(chan struct{}, 1), hurry: make(chan struct{}, 1),
	}
}

// Address returns the address that was dialed, or that the peer first came from.
func (l *Link) Address() string { return l.route.Remote }

// String returns the quoted address.
func (l *Link) String() string { return strconv.Quote(l.route.Remote) }

// Dialed reports whether this side made the link.
func (l *Link) Dialed() bool { return l.dialed }

// ClusterID returns the id that the link is filed under.
func (l *Link) ClusterID() uint64 {
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	return l.clusterID
}

// Info describes the latest connection.
func (l *Link) Info() fabric.Info { return l.latest().info }

// Endpoint returns what Config.Attach gave, or nil if the peer is not native.
func (l *Link) Endpoint() Endpoint {
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	return l.endpoint
}

func (l *Link) latest() *connection {
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	return l.connection
}

// Reconnect drops the current connection. A link to a native peer comes back.
func (l *Link) Reconnect() {
	l.latest().drop(status.Errorf(status.Unavailable, "the connection was dropped on request"))
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// run is the goroutine that owns the link. It serves one connection after another.
func (l *Link) run(c *connection) {
	defer l.finish()
	defer status.Recover(func(err error) {
		l.handler.logBug(err)
		l.discard(err)
	})
	if attach := l.handler.config.Attach; attach != nil && c.info.Native {
		endpoint := attach(l)
		l.handler.mu.Lock()
		l.endpoint = endpoint
		l.handler.mu.Unlock()
	}
	for pause := l.handler.redialPause(l.hurry); c != nil; {
		l.serve(c)
		if !c.info.Native {
			<-l.ctx.Done() // it stays listed, and its connection open, until it is unlinked or replaced
			return
		}
		// A peer that hangs up without a word is not dialed in a tight loop.
		if pause.Grow(); c.heard.Load() || time.Since(c.start) > timers.LongestRedialPause {
			pause.Reset()
		}
		c = l.awaitReturn(c.err(), pause)
	}
}

// serve hands a connection to the endpoint for as long as it lasts.
func (l *Link) serve(c *connection) {
	log := l.handler.log
	log.Info("link is up", "peer", l.Address(), "fabric", c.info.Fabric, "dialed", l.dialed)
	c.link = l
	if l.endpoint != nil {
		l.endpoint.Connected(c.conn)
	}
	close(c.ready)
	if <-c.ctx.Done(); c.info.Native && l.ctx.Err() == nil {
		c.drop(c.err()) // whoever removes a link closes it, in its own way
	}
	<-c.served
	if l.ctx.Err() == nil {
		log.Info("connection ended", "peer", l.Address(), "error", c.err())
	}
	if l.endpoint != nil {
		l.endpoint.Disconnected(status.Annotate(c.err(), "connection to %s", l))
	}
}

// awaitReturn returns the link's next connection, or nil once the link is gone.
func (l *Link) awaitReturn(cause error, redialPause backoff.Backoff) *connection {
	h := l.handler
	h.mu.Lock()
	window := timers.ReconnectWindow(h.config.PeerTimeout)
	if l.superseded || errors.Is(cause, fabric.ErrPeerClosed) {
		window = 0
	}
	unlinking := l.unlinking
	h.mu.Unlock()
	if unlinking {
		<-l.ctx.Done()
	}
	if l.ctx.Err() != nil {
		return nil
	}
	if l.dialed {
		h.spawn(func() { l.redial(redialPause) })
	}
	giveUp := time.NewTimer(window)
	defer giveUp.Stop()
	for {
		select {
		case <-l.ctx.Done():
			return nil
		case <-l.offered:
			if c := l.adopt(); c != nil {
				return c
			}
		case <-giveUp.C:
			if window > 0 {
				cause = status.Errorf(status.Unavailable, "no connection for %v: %w", window, cause)
			}
			l.lose(cause)
		}
	}
}

// offer queues a connection for the owner. The caller holds the lock, and
// drops the connection that is returned.
func (l *Link) offer(c *connection) (unwanted *connection) {
	if l.ctx.Err() != nil {
		return c
	}
	unwanted, l.next = l.next, c
	signal(l.offered)
	return unwanted
}

func (l *Link) adopt() *connection {
	h := l.handler
	h.mu.Lock()
	defer h.mu.Unlock()
	c := l.next
	if c == nil || l.ctx.Err() != nil {
		return nil
	}
	l.connection, l.next, l.lost = c, nil, false
	if l.dialed && !l.requested {
		l.clusterID = c.info.ClusterID
	}
	if l.adopted != nil {
		close(l.adopted)
		l.adopted = nil
	}
	l.reconnections++
	h.tallies.reconnections.Add(1)
	return c
}

func (l *Link) lose(cause error) {
	h := l.handler
	h.mu.Lock()
	if l.ctx.Err() != nil || (l.next != nil && !l.dialed) {
		h.mu.Unlock()
		return
	}
	l.lost = true
	if !l.dialed {
		h.remove(l, cause) // the connection is closed already
	}
	h.mu.Unlock()
	if !errors.Is(cause, fabric.ErrPeerClosed) {
		h.tallies.peersLost.Add(1)
		h.log.Warn("peer is lost", "peer", l.Address(), "error", cause)
	}
	if l.endpoint != nil {
		l.endpoint.Lost(status.Annotate(cause, "peer %s", l))
	}
}

// discard removes the link and force-closes its connection.
func (l *Link) discard(cause error) {
	l.handler.mu.Lock()
	c := l.handler.remove(l, cause)
	l.handler.mu.Unlock()
	c.drop(cause)
}

func (l *Link) finish() {
	cause := context.Cause(l.ctx)
	l.handler.mu.Lock()
	unwanted := l.next
	l.next = nil
	l.handler.mu.Unlock()
	unwanted.drop(cause)
	l.handler.log.Info("link is gone", "peer", l.Address(), "reason", cause)
	if l.endpoint != nil {
		l.endpoint.Closed(cause)
	}
}
