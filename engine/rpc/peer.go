package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/random"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/link"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// Peer is the node at the other end of a link, through all its restarts.
type Peer struct {
	hub  *Hub
	link *link.Link
	// gone is closed when the link has been removed for good.
	gone    chan struct{}
	current atomic.Pointer[connection]

	mu      sync.Mutex
	session *Session    // nil between two sessions
	changed *syncx.Cond // announces a new session, or that the link is gone; a pointer keeps Peer comparable
	lastErr error       // why the last session ended
	// references counts the results of Dial that are not yet released.
	references   int
	everRetained bool
	dropping     bool
}

// connection is a fabric connection, and the session that it was opened for.
type connection struct {
	fabric.Conn
	opening atomic.Bool
	opened  chan struct{} // closed once session is set
	session *Session
}

func newPeer(h *Hub, l *link.Link) *Peer {
	return &Peer{hub: h, link: l, gone: make(chan struct{}), changed: new(syncx.Cond)}
}

// PeerOf returns the peer of a link, or nil if it does not speak podlink's protocol.
func PeerOf(l *link.Link) *Peer {
	e, _ := l.Endpoint().(endpoint)
	return e.Peer
}

// Link returns the link, to check, reconnect or unlink it.
func (p *Peer) Link() *link.Link { return p.link }

// Address returns the address that was dialed, or that the peer came from.
func (p *Peer) Address() string { return p.link.Address() }

// Current returns the session, even while its connection is being restored, or
// nil if there is none just now.
func (p *Peer) Current() *Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.session
}

// Session is Current, but waits for a peer that is lost to come back.
func (p *Peer) Session(ctx context.Context) (*Session, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.session == nil {
		select {
		case <-p.gone:
			return nil, p.whyAbsent()
		case <-ctx.Done():
			err := status.FromContext(ctx)
			return nil, status.Errorf(status.CodeOf(err), "%w; %w", err, p.whyAbsent())
		default:
			p.changed.Wait(ctx, &p.mu)
		}
	}
	return p.session, nil
}

// whyAbsent needs the lock.
func (p *Peer) whyAbsent() error {
	if p.lastErr == nil {
		return status.Errorf(status.Unavailable, "peer %s has not answered yet", p.link)
	}
	return p.lastErr
}

// Call makes a call on the current or the next session, and again if ShouldRetry says so.
func (p *Peer) Call(ctx context.Context, request Request) (Message, error) {
	defer request.Release()
	for {
		s, err := p.Session(ctx)
		if err != nil {
			return Message{}, err
		}
		attempt := request
		attempt.Buffers = memory.RetainAll(request.Buffers)
		if reply, err := s.Call(ctx, attempt); !s.ShouldRetry(err, request.Harmless) {
			return reply, err
		}
	}
}

// Retain counts as one more Dial. It fails once the link is being removed for want of users.
func (p *Peer) Retain() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.dropping {
		p.references++
		p.everRetained = true
	}
	return !p.dropping
}

// Release undoes one Dial. The link stays up for later use, but once its peer is
// lost, a link that everyone has released is removed.
func (p *Peer) Release() {
	p.mu.Lock()
	p.references--
	p.mu.Unlock()
	p.dropIfUnwanted()
}

func (p *Peer) dropIfUnwanted() {
	p.mu.Lock()
	drop := p.everRetained && p.references == 0 && p.session == nil && p.lastErr != nil && !p.dropping
	p.dropping = p.dropping || drop
	p.mu.Unlock()
	if drop && p.link.Unlink(context.Background(), true) != nil {
		p.mu.Lock()
		p.dropping = false // Unlink fails only if the link is in use
		p.mu.Unlock()
	}
}

func (p *Peer) endSession(cause error) {
	p.mu.Lock()
	s := p.session
	p.session, p.lastErr = nil, cause
	p.mu.Unlock()
	if s != nil {
		s.end(cause)
	}
}

// open settles which session a connection belongs to. The dialer names the one
// it knows. The acceptor goes on with that one if it can, and else starts anew.
func (p *Peer) open(c *connection, f *frame) error {
	if c.opening.Swap(true) {
		return status.Errorf(status.InvalidArgument, "malformed message: a connection is opened twice")
	}
	s, info := p.Current(), c.Info()
	if s != nil && (s.id != f.id || s.incarnation != info.Life) {
		what := errGaveUp
		if s.incarnation != info.Life {
			what = ErrRestarted
		}
		p.endSession(status.Errorf(status.Unavailable, "peer %s %w", s, what))
		s = nil
	}
	if s == nil {
		id, name := f.id, p.Address()
		if !p.link.Dialed() {
			id, name = random.Uint64()|1, string(f.name[:min(len(f.name), maxNameBytes)])
		}
		s = newSession(p, id, name, info)
		s.features = parseFeatures(f.body)
	}
	s.forgetAllBut(f.ids)
	if !p.link.Dialed() {
		p.sendOpen(c, s)
	}
	c.session = s
	close(c.opened)
	s.resume(c.Conn)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.session == nil {
		p.session = s
		p.changed.Broadcast()
	}
	return nil
}

func (p *Peer) sendOpen(c *connection, s *Session) {
	f := frame{kind: kindOpen, name: []byte(p.hub.name()), body: p.hub.features[:]}
	if s != nil {
		f.id, f.ids = s.id, s.unanswered()
	}
	c.Send(fabric.Message{Header: f.encode()})
}

// endpoint is a Peer as its link sees it.
type endpoint struct{ *Peer }

func (e endpoint) Connected(conn fabric.Conn) {
	c := &connection{Conn: conn, opened: make(chan struct{})}
	e.current.Store(c)
	if e.link.Dialed() {
		e.sendOpen(c, e.Current())
	}
}

func (e endpoint) Receive(in fabric.Incoming) error {
	f, err := parseFrame(in.Header())
	if err != nil {
		return err
	}
	c := e.current.Load()
	if f.kind == kindOpen {
		return e.open(c, &f)
	}
	if err := c.awaitOpen(in); err != nil {
		return err
	}
	c.session.acknowledged(f.ids)
	switch f.kind {
	case kindCall:
		return c.session.receiveCall(c.Conn, &f, in)
	case kindReply:
		return c.session.receiveReply(&f, in)
	case kindCancel:
		return c.session.receiveCancel(f.id, (*Incoming).cancel)
	case kindAcknowledge:
		if f.id != 0 {
			return c.session.receiveCancel(f.id, (*Incoming).dropReply)
		}
	}
	return nil
}

// awaitOpen keeps a large message waiting for the open that it overtook. If that does not
// come, the connection is given up and made again.
func (c *connection) awaitOpen(in fabric.Incoming) error {
	select {
	case <-c.opened:
		return nil
	default:
	}
	var ended <-chan struct{}
	if overtaker, ok := in.(fabric.Overtaker); ok {
		ended = overtaker.Ended()
	}
	select {
	case <-c.opened:
		return nil
	case <-ended:
	case <-time.After(timers.Open):
	}
	return status.Errorf(status.Unavailable, "a call came before its connection was opened")
}

func (e endpoint) Disconnected(error) {
	if s := e.Current(); s != nil {
		s.suspend()
	}
}

func (e endpoint) Lost(cause error) {
	e.endSession(e.withPeerName(cause))
	e.dropIfUnwanted()
}

func (e endpoint) Closed(cause error) {
	e.endSession(e.withPeerName(cause))
	e.mu.Lock()
	defer e.mu.Unlock()
	close(e.gone)
	e.changed.Broadcast()
}

// withPeerName adds the peer's own name to an error, since the address that an
// accepted link came from says little.
func (p *Peer) withPeerName(cause error) error {
	if s := p.Current(); s != nil && !p.link.Dialed() {
		return status.Annotate(cause, "%s", s)
	}
	return cause
}
