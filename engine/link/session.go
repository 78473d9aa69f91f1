package link

import (
	"context"
	"encoding/binary"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// A bare message has no type. Its length says what it is.
const (
	goodbyeBytes     = 0
	checkBytes       = 1
	helloBytes       = 8
	pullRequestBytes = 64 // or more
	pushRequestBytes = 72 // or more

	// MaxRequestBytes bounds a pull or push request from a peer.
	MaxRequestBytes = 64 << 20
)

// session is one connection of a link.
type session struct {
	handler *Handler
	conn    fabric.Conn
	info    fabric.Info
	dialed  bool
	start   time.Time

	// ctx ends, with the reason, when the session is no longer of use.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// greeted takes the outcome of the dialer's hello.
	greeted chan error
	// ready is closed once link is set and its endpoint knows the connection.
	ready chan struct{}
	link  *Link
	// served is closed when Serve has returned.
	served chan struct{}

	// heard is true once the peer has sent anything.
	heard atomic.Bool
	// These belong to whichever goroutine receives bare messages.
	heardHello, admitted bool
	// exchange takes the bare messages while it lasts.
	exchange atomic.Pointer[exchange]

	closing  sync.Once
	closed   atomic.Bool
	closeErr error
}

func (h *Handler) newSession(conn fabric.Conn, dialed bool) *session {
	s := &session{
		handler: h, conn: conn, info: conn.Info(), dialed: dialed, start: time.Now(),
		greeted: make(chan error, 1), ready: make(chan struct{}), served: make(chan struct{}),
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *session) remoteIP() netip.Addr { return s.info.Remote.Addr().Unmap() }

// err says why the session is no longer of use, or is nil.
func (s *session) err() error { return context.Cause(s.ctx) }

func (s *session) serve() {
	defer close(s.served)
	defer status.Recover(s.cancel)
	err := s.conn.Serve(s.receive)
	if err == nil {
		err = fabric.ErrClosed
	}
	s.cancel(err)
}

// close closes the connection once, whoever asks first, and returns how that went.
func (s *session) close(cause error, how func(fabric.Conn) error) error {
	s.closing.Do(func() {
		s.closed.Store(true)
		s.cancel(cause)
		s.closeErr = how(s.conn)
	})
	return s.closeErr
}

// drop force-closes a session, if there is one, when nobody waits for the result.
func (s *session) drop(cause error) {
	if s == nil {
		return
	}
	if err := s.close(cause, fabric.Conn.ForceClose); err != nil {
		s.handler.log.Debug("could not close a connection", "peer", s.info.Remote, "error", err)
	}
}

// leave closes the session so that the peer knows that the end is meant.
func (s *session) leave() {
	if s.dialed && !s.info.Native {
		ctx, cancel := context.WithTimeout(context.Background(), timers.Goodbye)
		defer cancel()
		_ = s.goodbye(ctx) // the connection goes either way
		s.drop(ErrHandlerClosed)
		return
	}
	_ = s.close(ErrHandlerClosed, fabric.Conn.Close) // nobody is left to tell
}

// send posts a bare message, and calls done once the peer has read it.
func (s *session) send(data []byte, done func(error)) {
	m := fabric.Message{Confirm: true, Done: done}
	if len(data) > 0 {
		m.Scatter.Pieces = [][]byte{data}
	}
	s.conn.Send(m)
}

func (s *session) greet(err error) {
	select {
	case s.greeted <- err:
	default:
	}
}

func (s *session) hello(ctx context.Context, clusterID uint64) error {
	s.send(binary.LittleEndian.AppendUint64(nil, clusterID), s.greet)
	return s.await(ctx, s.greeted)
}

func (s *session) goodbye(ctx context.Context) error {
	done := make(chan error, 1)
	s.send(nil, func(err error) { done <- err })
	return s.await(ctx, done)
}

// await waits for an outcome, which counts even if the session has ended since.
func (s *session) await(ctx context.Context, outcome <-chan error) error {
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
	case <-s.ctx.Done():
	}
	select {
	case err := <-outcome:
		return err
	default:
	}
	if err := s.err(); err != nil {
		// The fabric's own time-outs must not pass for the caller's.
		return status.Errorf(status.Unavailable, "%w", err)
	}
	return status.FromContext(ctx)
}

func (s *session) isReady() bool {
	select {
	case <-s.ready:
		return true
	default:
		return false
	}
}

func (s *session) awaitReady() error {
	if s.isReady() {
		return nil
	}
	if s.dialed {
		// The peer speaks only after the hello, whose confirmation may be queued
		// behind this very message.
		s.greet(nil)
	}
	select {
	case <-s.ready:
		return nil
	case <-s.ctx.Done():
		return s.err()
	}
}

func (s *session) receive(in fabric.Incoming) error {
	err := s.dispatch(in)
	if err == nil {
		return nil
	}
	if s.closed.Load() {
		// An error would cut a graceful close short. Wait until the fabric knows of
		// the close, or it would confirm this message, which nobody read.
		s.closing.Do(func() {})
		return nil
	}
	s.breakOff(err)
	return err
}

func (s *session) dispatch(in fabric.Incoming) error {
	if !s.heard.Load() {
		if s.isRefusal(in) && !s.isReady() {
			return s.receiveRefusal(in)
		}
		s.heard.Store(true)
	}
	bare := len(in.Header()) == 0
	if bare && !s.dialed && !s.heardHello {
		s.heardHello = true
		err := s.receiveHello(in)
		if err != nil {
			s.drop(err) // before the fabric confirms the hello
		}
		return err
	}
	if err := s.awaitReady(); err != nil {
		return err
	}
	switch {
	case bare:
		return s.receiveBare(in)
	case s.link.endpoint == nil:
		return status.Errorf(status.Unimplemented, "this node serves no calls")
	default:
		return s.link.endpoint.Receive(in)
	}
}

func (s *session) receiveBare(in fabric.Incoming) error {
	if err := s.err(); err != nil {
		return err
	}
	size := in.ScatterLen()
	// No exchange sends the server anything this short, so these may cross one.
	if !s.dialed && size == goodbyeBytes {
		return s.receiveGoodbye(in)
	}
	if !s.dialed && size == checkBytes {
		return readInto(in, nil)
	}

	exchange, service := s.exchange.Load(), s.handler.service.Load()
	leastRequest := pullRequestBytes
	if s.dialed {
		leastRequest = pushRequestBytes
	}
	switch {
	case exchange != nil:
		return exchange.take(in)
	case size < leastRequest || service == nil:
		return readInto(in, nil)
	default:
		return s.receiveRequest(in, *service)
	}
}

// readInto reads a bare message into data, or drops it if data is empty.
func readInto(in fabric.Incoming, data []byte) error {
	var dst fabric.Scatter
	if len(data) > 0 {
		dst.Pieces = [][]byte{data}
	}
	buffers, err := in.Read(dst)
	memory.ReleaseAll(buffers)
	return err
}
