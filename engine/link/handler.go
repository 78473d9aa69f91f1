// Package link decides when a connection to a peer is up, coming back or gone.
//
// A Handler keeps the table of links. It fills it from two sources, which share
// one state machine: LLM-DataDist's packed requests, and Link and Listen.
//
// A link outlives its connections. Each of those starts with the dialer's
// hello. One goroutine owns each link and makes every call of
// its Endpoint but Receive. The handler's lock guards the state of all links,
// and is never held across a call into a fabric or an endpoint.
package link

import (
	"context"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/metrics"
	"podlink/engine/status"
)

const (
	// MaxLinks bounds the table, dialed and accepted links together.
	MaxLinks = 4096
	// MaxPendingHellos bounds the accepted connections that have yet to say hello.
	// One more drops the oldest.
	MaxPendingHellos = 1024
	// HelloTimeout is how long an accepted connection may take to say hello.
	HelloTimeout = timers.Hello
	// DefaultPeerTimeout stands in for a Config.PeerTimeout of zero.
	DefaultPeerTimeout = timers.DefaultPeerTimeout
)

var errTableFull = status.Errorf(status.ResourceExhausted, "this node has %d links, which is the limit; unlink some", MaxLinks)

// Config sets up a Handler. Only Fabric is required.
type Config struct {
	// Fabric is closed with the handler, if it is a fabric.Closer.
	Fabric fabric.Fabric
	// ClusterID is what Link says in its hello.
	ClusterID uint64
	// PeerTimeout is how long a silent native peer takes to be given up on.
	PeerTimeout time.Duration
	Log         *slog.Logger
	Metrics     *metrics.Registry
	// Attach is called once for each link to a native peer, before it is used.
	Attach func(*Link) Endpoint
}

// Endpoint is the user of one link to a native peer. Calls other than Receive
// never overlap, and none is made with a lock held.
type Endpoint interface {
	// Connected hands over a connection whose hello is done. It comes before any
	// Receive from conn, and after Disconnected for the connection before.
	Connected(conn fabric.Conn)
	// Receive takes each message that has a header.
	Receive(in fabric.Incoming) error
	// Disconnected says that the connection's Serve has returned.
	Disconnected(err error)
	// Lost says that the peer is given up on: it closed the link, or had no
	// connection for half of PeerTimeout. A dialed link keeps redialing and may
	// be Connected again. An accepted one is removed and Closed.
	Lost(err error)
	// Closed says that the link is gone for good. It is the last call.
	Closed(err error)
}

// Handler holds a node's links. Its methods may be called from any goroutine.
type Handler struct {
	config  Config
	log     *slog.Logger
	tallies tallies
	seed    maphash.Seed
	service atomic.Pointer[Service]
	hosts   atomic.Pointer[DeviceHosts]
	// ctx ends when Close begins.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	workers sync.WaitGroup

	// listenMu orders Listen and StopListening, which call into the fabric.
	listenMu sync.Mutex
	listener fabric.Listener

	mu         sync.Mutex
	closed     bool
	links      []*Link       // oldest first
	pending    []*connection // accepted and yet to say hello, oldest first
	dialing    map[target]*sharedDial
	generation uint32
	banned     []identity // links that a server unlink dropped, oldest first
}

// NewHandler returns a handler with no links. It starts nothing.
func NewHandler(config Config) *Handler {
	if config.PeerTimeout <= 0 {
		config.PeerTimeout = DefaultPeerTimeout
	}
	if config.Log == nil {
		config.Log = slog.New(slog.DiscardHandler)
	}
	if config.Metrics == nil {
		config.Metrics = new(metrics.Registry)
	}
	h := &Handler{config: config, log: config.Log, seed: maphash.MakeSeed(), dialing: map[target]*sharedDial{}}
	h.tallies.register(config.Metrics)
	h.ctx, h.cancel = context.WithCancelCause(context.Background())
	return h
}

// enter counts the caller among those that Close waits for, unless it is too late.
func (h *Handler) enter() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.workers.Add(1)
	}
	return !h.closed
}

// spawn starts a goroutine that Close waits for. So must its caller be.
func (h *Handler) spawn(work func()) {
	h.workers.Go(func() {
		defer status.Recover(h.logBug)
		work()
	})
}

func (h *Handler) logBug(err error) { h.log.Error("link goroutine failed", "error", err) }

// Fabric returns what the links run on.
func (h *Handler) Fabric() fabric.Fabric { return h.config.Fabric }

// PeerTimeout returns Config.PeerTimeout, or the default that stands in for it.
func (h *Handler) PeerTimeout() time.Duration { return h.config.PeerTimeout }

// Links returns every link, oldest first.
func (h *Handler) Links() []*Link {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.links)
}

// Connections counts the links and the connections that are on their way to
// becoming one.
func (h *Handler) Connections() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.links) + len(h.pending) + len(h.dialing)
}

// Find returns the link that a cluster id names, or nil. Of several it takes the
// oldest that runs in the preferred direction, and failing that the oldest.
func (h *Handler) Find(clusterID uint64, preferDialed bool) *Link {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.find(clusterID, preferDialed)
}

func (h *Handler) find(clusterID uint64, preferDialed bool) *Link {
	var other *Link
	for _, l := range h.links {
		switch {
		case l.clusterID != clusterID || l.superseded:
		case l.dialed == preferDialed:
			return l
		case other == nil:
			other = l
		}
	}
	return other
}

// insert files a link and starts its owner. The caller holds the lock.
func (h *Handler) insert(l *Link) error {
	switch {
	case h.closed:
		return ErrHandlerClosed
	case len(h.links) >= MaxLinks:
		return errTableFull
	}
	h.links = append(h.links, l)
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	first := l.connection
	h.spawn(func() { l.run(first) })
	return nil
}

// remove takes a link out of the table. The caller holds the lock, and must close
// the connection that is returned. That is nil if the link was gone already.
func (h *Handler) remove(l *Link, cause error) *connection {
	if l.ctx.Err() != nil {
		return nil
	}
	h.links = slices.DeleteFunc(h.links, func(other *Link) bool { return other == l })
	l.cancel(status.Annotate(cause, "link to %s", l))
	return l.connection
}

// Close stops listening, closes all links side by side, and waits for every
// goroutine. It must not be called from an Endpoint or a Service.
func (h *Handler) Close() {
	h.mu.Lock()
	h.closed = true
	pending := slices.Clone(h.pending)
	var connections []*connection
	for len(h.links) > 0 {
		connections = append(connections, h.remove(h.links[len(h.links)-1], ErrHandlerClosed))
	}
	h.mu.Unlock()
	h.cancel(ErrHandlerClosed)

	if err := h.StopListening(); err != nil {
		h.log.Warn("could not close the listener", "error", err)
	}
	for _, c := range pending {
		c.drop(ErrHandlerClosed)
	}
	var leaving sync.WaitGroup
	for _, c := range connections {
		leaving.Go(func() {
			defer status.Recover(h.logBug)
			c.leave()
		})
	}
	leaving.Wait()
	h.workers.Wait()
	if closer, ok := h.config.Fabric.(fabric.Closer); ok {
		closer.Close()
	}
}
