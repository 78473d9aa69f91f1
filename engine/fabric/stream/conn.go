package stream

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// smallBytes is the most that a message may put on the first lane, or write
// on its sender's goroutine.
const smallBytes = 64 << 10

// Lender passes buffers by reference, over a channel of its own.
type Lender interface {
	// Lend takes over b's reference, unless it returns a loan with ID 0.
	Lend(b memory.Buffer) Loan
	// Borrow returns the memory of the peer's loan. UNAVAILABLE ends the connection.
	Borrow(loan Loan, size int) (memory.Buffer, error)
	// Serve reads the channel until it ends.
	Serve() error
	// Close ends the channel. Borrowed buffers stay valid.
	Close()
}

// Follower is a Lender whose Borrow may copy.
type Follower interface {
	// Follow is Borrow for fabric.Follower.
	Follow(loan Loan, size int) (memory.Buffer, error)
}

type conn struct {
	terms  Terms
	lender Lender // nil if buffers are always copied
	lanes  []*lane
	turn   atomic.Uint32

	// owesConfirmation is set once receive has read a message that wants one.
	owesConfirmation atomic.Bool
	closing          atomic.Bool
	sawFarewell      atomic.Bool
	hasDropped       atomic.Bool
	ended            chan struct{} // closed once err is set

	mu    sync.Mutex
	err   error // why the connection ended
	timer *time.Timer
}

// NewConn joins pipes that have finished their handshakes. lender may be nil.
func NewConn(terms Terms, pipes []Pipe, lender Lender) fabric.Conn {
	terms.Info.Lends = lender != nil
	c := &conn{terms: terms, lender: lender, ended: make(chan struct{})}
	for _, pipe := range pipes {
		c.lanes = append(c.lanes, &lane{conn: c, pipe: pipe})
	}
	return c
}

// lane is one pipe with its two directions.
type lane struct {
	conn *conn
	pipe Pipe
	out  writer
	in   reader
}

func (c *conn) Info() fabric.Info { return c.terms.Info }

func (c *conn) Send(m fabric.Message) {
	err := fabric.CheckLimits(len(m.Header), len(m.Buffers), uint64(m.PayloadBytes()))
	if err == nil && c.closing.Load() {
		err = fabric.ErrClosed
	}
	if err != nil {
		m.Finish(err)
		return
	}
	f := c.encode(kindMessage, m)
	if f.left <= smallBytes || len(m.Header) == 0 || m.Confirm {
		c.lanes[0].send(f)
	} else {
		c.idlestBulkLane().send(f)
	}
}

func (c *conn) sendControl(l *lane, kind frameKind, header []byte, done func(error)) {
	l.send(c.encode(kind, fabric.Message{Header: header, Done: done}))
}

func (c *conn) idlestBulkLane() *lane {
	bulk := c.lanes[min(1, len(c.lanes)-1):]
	first := int(c.turn.Add(1)) % len(bulk)
	best := bulk[first]
	for _, l := range bulk {
		if l.out.queuedBytes.Load() < best.out.queuedBytes.Load() {
			best = l
		}
	}
	return best
}

func (c *conn) Serve(receive func(fabric.Incoming) error) error {
	c.startHeartbeat()
	var readers, lender sync.WaitGroup
	if c.lender != nil {
		lender.Go(func() {
			defer status.Recover(c.abort)
			c.abort(c.lender.Serve())
		})
	}
	for _, l := range c.lanes {
		readers.Go(func() {
			defer status.Recover(c.abort)
			if err := l.serve(receive); err != nil {
				c.abort(err)
			}
		})
	}
	readers.Wait()
	c.abort(fabric.ErrPeerClosed)
	lender.Wait()
	return c.cause()
}

func (c *conn) confirmIfOwed() {
	if c.owesConfirmation.Swap(false) {
		c.sendControl(c.lanes[0], kindConfirmation, nil, nil)
	}
}

// Close leaves the pipes open until the peer closes them, or for timers.Linger.
// Closing a socket with unread bytes would make the peer's kernel drop what we sent.
func (c *conn) Close() error {
	if c.closing.Swap(true) {
		return nil
	}
	c.setTimer(timers.Linger, func() { c.abort(fabric.ErrClosed) })
	c.confirmIfOwed()
	for _, l := range c.lanes {
		c.sendControl(l, kindFarewell, nil, nil)
	}
	return nil
}

func (c *conn) ForceClose() error {
	if !c.closing.Swap(true) {
		c.abort(fabric.ErrClosed)
	}
	return nil
}

// setTimer replaces the connection's one timer, unless the connection has ended.
func (c *conn) setTimer(after time.Duration, run func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.err == nil {
		c.timer = time.AfterFunc(after, func() {
			defer status.Recover(c.abort)
			run()
		})
	}
}

func (c *conn) cause() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// abort ends the connection. The first cause stands.
func (c *conn) abort(cause error) {
	c.mu.Lock()
	if c.err != nil {
		c.mu.Unlock()
		return
	}
	cause = c.explain(cause)
	c.err = cause
	close(c.ended)
	if c.timer != nil {
		c.timer.Stop()
	}
	c.mu.Unlock()
	for _, l := range c.lanes {
		_ = l.pipe.Close()
	}
	if c.lender != nil {
		c.lender.Close()
	}
	for _, l := range c.lanes {
		l.failQueued(cause)
	}
}

// explain gives every end the code UNAVAILABLE, since a new connection may do better.
func (c *conn) explain(cause error) error {
	switch {
	case c.closing.Load():
		return fabric.ErrClosed
	case c.sawFarewell.Load():
		return fabric.ErrPeerClosed
	case errors.Is(cause, io.EOF):
		return status.Errorf(status.Unavailable, "the connection broke: the other end hung up")
	case errors.Is(cause, errChecksum):
		c.terms.config.Metrics.Counter("fabric_checksum_failures_total").Add(1)
	}
	return status.Errorf(status.Unavailable, "the connection broke: %w", cause)
}
