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

// connection is a fabric.Conn, and the state that its link keeps for it.
type connection struct {
	handler *Handler
	conn    fabric.Conn
	info    fabric.Info
	dialed  bool
	start   time.Time

	// ctx ends, with the reason, when the connection is no longer of use.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// helloDone takes the outcome of the dialer's hello.
	helloDone chan error
	// ready is closed once link is set and its endpoint knows the connection.
	ready chan struct{}
	link  *Link
	// served is closed when Serve has returned.
	served chan struct{}

	// heard is true once the peer has sent anything.
	heard atomic.Bool
	// These belong to whichever goroutine receives bare messages.
	heardHello, admitted bool
	// exchange, while it is set, gets the bare messages.
	exchange atomic.Pointer[exchange]

	closing  sync.Once
	closed   atomic.Bool
	closeErr error
}

func (h *Handler) newConnection(conn fabric.Conn, dialed bool) *connection {
	c := &connection{
		handler: h, conn: conn, info: conn.Info(), dialed: dialed, start: time.Now(),
		helloDone: make(chan error, 1), ready: make(chan struct{}), served: make(chan struct{}),
	}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

func (c *connection) remoteIP() netip.Addr { return c.info.Remote.Addr().Unmap() }

// err says why the connection is no longer of use, or is nil.
func (c *connection) err() error { return context.Cause(c.ctx) }

func (c *connection) serve() {
	defer close(c.served)
	defer status.Recover(c.cancel)
	err := c.conn.Serve(c.receive)
	if err == nil {
		err = fabric.ErrClosed
	}
	c.cancel(err)
}

// close closes the connection once, whoever asks first, and returns how that went.
func (c *connection) close(cause error, how func(fabric.Conn) error) error {
	c.closing.Do(func() {
		c.closed.Store(true)
		c.cancel(cause)
		c.closeErr = how(c.conn)
	})
	return c.closeErr
}

// drop force-closes a connection, if there is one, when nobody waits for the result.
func (c *connection) drop(cause error) {
	if c == nil {
		return
	}
	if err := c.close(cause, fabric.Conn.ForceClose); err != nil {
		c.handler.log.Debug("could not close a connection", "peer", c.info.Remote, "error", err)
	}
}

// leave closes the connection, and tells the peer that this is on purpose.
func (c *connection) leave() {
	if c.dialed && !c.info.Native {
		ctx, cancel := context.WithTimeout(context.Background(), timers.Goodbye)
		defer cancel()
		_ = c.goodbye(ctx) // the connection goes either way
		c.drop(ErrHandlerClosed)
		return
	}
	_ = c.close(ErrHandlerClosed, fabric.Conn.Close) // nobody is left to tell
}

// send posts a bare message, and calls done once the peer has read it.
func (c *connection) send(data []byte, done func(error)) {
	m := fabric.Message{Confirm: true, Done: done}
	if len(data) > 0 {
		m.Scatter.Pieces = [][]byte{data}
	}
	c.conn.Send(m)
}

func (c *connection) finishHello(err error) {
	select {
	case c.helloDone <- err:
	default:
	}
}

func (c *connection) hello(ctx context.Context, clusterID uint64) error {
	c.send(binary.LittleEndian.AppendUint64(nil, clusterID), c.finishHello)
	return c.await(ctx, c.helloDone)
}

func (c *connection) goodbye(ctx context.Context) error {
	done := make(chan error, 1)
	c.send(nil, func(err error) { done <- err })
	return c.await(ctx, done)
}

// await waits for an outcome, which counts even if the connection has ended since.
func (c *connection) await(ctx context.Context, outcome <-chan error) error {
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
	case <-c.ctx.Done():
	}
	select {
	case err := <-outcome:
		return err
	default:
	}
	if err := c.err(); err != nil {
		// The code is replaced, so that a time-out in the fabric is not taken for the caller's.
		return status.Errorf(status.Unavailable, "%w", err)
	}
	return status.FromContext(ctx)
}

func (c *connection) isReady() bool {
	select {
	case <-c.ready:
		return true
	default:
		return false
	}
}

func (c *connection) awaitReady() error {
	if c.isReady() {
		return nil
	}
	if c.dialed {
		// The peer speaks only after the hello, whose confirmation may be queued
		// behind this very message.
		c.finishHello(nil)
	}
	select {
	case <-c.ready:
		return nil
	case <-c.ctx.Done():
		return c.err()
	}
}

func (c *connection) receive(in fabric.Incoming) error {
	err := c.dispatch(in)
	if err == nil {
		return nil
	}
	if c.closed.Load() {
		// An error would cut a graceful close short. Wait until the fabric knows of
		// the close, or it would confirm this message, which nobody read.
		c.closing.Do(func() {})
		return nil
	}
	c.breakOff(err)
	return err
}

func (c *connection) dispatch(in fabric.Incoming) error {
	if !c.heard.Load() {
		if c.isRefusal(in) && !c.isReady() {
			return c.receiveRefusal(in)
		}
		c.heard.Store(true)
	}
	bare := len(in.Header()) == 0
	if bare && !c.dialed && !c.heardHello {
		c.heardHello = true
		err := c.receiveHello(in)
		if err != nil {
			c.drop(err) // before the fabric confirms the hello
		}
		return err
	}
	if err := c.awaitReady(); err != nil {
		return err
	}
	switch {
	case bare:
		return c.receiveBare(in)
	case c.link.endpoint == nil:
		return status.Errorf(status.Unimplemented, "this node serves no calls")
	default:
		return c.link.endpoint.Receive(in)
	}
}

func (c *connection) receiveBare(in fabric.Incoming) error {
	if err := c.err(); err != nil {
		return err
	}
	size := in.ScatterLen()
	// No exchange sends the acceptor a message this short, so these are safe in the middle of one.
	if !c.dialed && size == goodbyeBytes {
		return c.receiveGoodbye(in)
	}
	if !c.dialed && size == checkBytes {
		return readInto(in, nil)
	}

	exchange, service := c.exchange.Load(), c.handler.service.Load()
	leastRequest := pullRequestBytes
	if c.dialed {
		leastRequest = pushRequestBytes
	}
	switch {
	case exchange != nil:
		return exchange.take(in)
	case size < leastRequest || service == nil:
		return readInto(in, nil)
	default:
		return c.receiveRequest(in, *service)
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
