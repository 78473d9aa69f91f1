package link

import (
	"context"
	"errors"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/internal/syncx"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// maxQueuedRequests bounds the requests of one peer that wait to be served. A peer
// that follows the protocol has one, or two if it gave up on the first.
const maxQueuedRequests = 4

// Service answers a peer's pull request on an accepted link, or its push request
// on a dialed one. It runs on a goroutine of its own, and op and request are its
// until it returns. An error breaks the link.
type Service func(op *Operation, request []byte) error

// SetService installs the service. Without one, requests are dropped.
func (h *Handler) SetService(service Service) {
	h.service.Store(&service)
}

// use says who may send and receive a link's bare messages. Messages with a
// header do not ask.
type use struct {
	// local is true while a local operation has the link or waits for it.
	local bool
	// taken is true while any operation has the link, and freed announces its end.
	taken bool
	freed syncx.Cond
	// serving is true while a goroutine works through requests.
	serving bool
	// requests holds those of the peer that wait to be served, in order.
	requests []peerRequest
	// leftover is the latest exchange, which may outlast its operation.
	leftover *exchange
}

type peerRequest struct {
	connection *connection
	data       memory.Buffer
}

// Operation is the exclusive use of a link's bare messages, by one goroutine.
type Operation struct {
	link       *Link
	connection *connection
	released   bool
}

// Hold takes exclusive use of the link's bare messages, until Release. It gives ErrBusy
// at once if another local operation has them or the link is being unlinked. While the
// link serves the peer it waits, and gives ErrBusy if ctx ends first.
func (l *Link) Hold(ctx context.Context) (*Operation, error) {
	op, err := l.acquire(ctx)
	return op, status.Annotate(err, "use the link to %s", l)
}

func (l *Link) acquire(ctx context.Context) (*Operation, error) {
	l.AwaitReturn(ctx) // if not, the operation's first exchange says why
	mu := &l.handler.mu
	mu.Lock()
	defer mu.Unlock()
	if l.ctx.Err() != nil {
		return nil, ErrUnlinked
	}
	if l.unlinking || l.use.local {
		return nil, ErrBusy
	}
	l.use.local = true
	for l.use.taken {
		if ctx.Err() != nil {
			l.use.local = false
			return nil, ErrBusy
		}
		l.use.freed.Wait(ctx, mu)
	}
	l.use.taken = true
	return &Operation{link: l, connection: l.connection}, nil
}

// Release ends an operation that Hold began. It may be repeated.
func (op *Operation) Release() {
	l := op.link
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	if !op.released {
		op.released, l.use.local = true, false
		l.use.free()
	}
}

func (u *use) free() {
	u.taken = false
	u.freed.Broadcast()
}

// Link returns the link that the operation runs on.
func (op *Operation) Link() *Link { return op.link }

// Break gives up on a connection whose messages are out of step. A link to a native
// peer reconnects. Any other is no longer served, and stays listed until it is
// unlinked or replaced.
func (op *Operation) Break(cause error) { op.connection.breakOff(cause) }

func (c *connection) breakOff(cause error) {
	cause = status.Errorf(status.Unavailable, "the link is broken: %w", cause)
	c.cancel(cause)
}

// Observe adds to the link's statistics the time that a phase of the operation took.
func (op *Operation) Observe(phase string, took time.Duration) {
	l := op.link
	l.handler.mu.Lock()
	defer l.handler.mu.Unlock()
	if l.phases[phase] == nil {
		if l.phases == nil {
			l.phases = map[string]*Timing{}
		}
		l.phases[phase] = new(Timing)
	}
	l.phases[phase].Add(took)
}

// Receiver reads one bare message and says whether another is to follow. It runs
// on the fabric's goroutine. An error from it breaks the link.
type Receiver func(in fabric.Incoming) (more bool, err error)

// Exchange sends bare messages, all in flight at once, and passes the peer's next
// ones to receive, unless that is nil. It returns when the peer has read the first
// and receive wants no more, or when ctx ends.
//
// Messages cannot be called back. After an error the exchange may go on in the
// background, and the link's next one waits for it. So the caller closes the gates
// of its scatters. receive is still called, and must count ErrFenced as a message read.
func (op *Operation) Exchange(ctx context.Context, send []fabric.Scatter, receive Receiver) error {
	return op.exchange(ctx, send, receive, true)
}

func (op *Operation) exchange(ctx context.Context, send []fabric.Scatter, receive Receiver, breakOnLoss bool) error {
	c, l := op.connection, op.link
	mu := &l.handler.mu
	mu.Lock()
	leftover := l.use.leftover
	mu.Unlock()
	if leftover != nil && leftover.connection == c {
		if err := c.await(ctx, leftover.settled); err != nil {
			return status.Annotate(err, "wait for earlier messages to and from %s", l)
		}
	}
	if err := c.err(); err != nil {
		return status.Errorf(status.Unavailable, "no connection to %s: %w", l, err)
	}

	e := &exchange{connection: c, receive: receive, breakOnLoss: breakOnLoss, open: 1 + len(send), outcome: make(chan error, 1), settled: make(chan error)}
	mu.Lock()
	l.use.leftover = e
	if receive != nil {
		e.open++
		c.exchange.Store(e)
	}
	mu.Unlock()
	sent := e.sent
	for _, scatter := range send {
		if err := c.err(); err != nil {
			sent(err)
		} else {
			c.conn.Send(fabric.Message{Scatter: scatter, Confirm: true, Done: sent})
		}
	}
	e.step(nil)
	return status.Annotate(c.await(ctx, e.outcome), "exchange with %s", l)
}

// exchange counts what is left of one call of Exchange.
type exchange struct {
	connection *connection
	receive    Receiver
	// breakOnLoss is true if a message that fails to arrive puts the two sides out of step,
	// so that the connection has to be broken.
	breakOnLoss bool
	// outcome takes the first error, or nil when all is done.
	outcome chan error
	// settled is closed when nothing is left.
	settled chan error

	mu      sync.Mutex
	open    int // the parts that are not done: each send, receive, and the start itself
	decided bool
}

// step counts one part as done. It keeps the lock throughout,
// so that the last success cannot overtake a failure.
func (e *exchange) step(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.open--
	if err != nil || e.open == 0 {
		if !e.decided {
			e.outcome <- err
		}
		e.decided = true
	}
	if e.open == 0 {
		close(e.settled)
	}
}

func (e *exchange) sent(err error) {
	if err == nil {
		e.step(nil)
		return
	}
	failure := status.Errorf(status.Unavailable, "%w", err)
	// ErrFenced leaves a sound connection in step: the peer gets ErrWithdrawn in the message's place.
	if e.breakOnLoss && !errors.Is(err, fabric.ErrFenced) {
		e.connection.cancel(failure)
	}
	e.step(failure)
}

func (e *exchange) take(in fabric.Incoming) error {
	more, err := e.receive(in)
	if more && err == nil {
		return nil
	}
	e.connection.exchange.Store(nil)
	e.step(err)
	if err != nil {
		e.connection.breakOff(err)
	}
	return err
}

// Check asks whether the peer still receives. The link stays, whatever the answer.
func (l *Link) Check(ctx context.Context) error {
	op, err := l.acquire(ctx)
	if err == nil {
		defer op.Release()
		err = op.exchange(ctx, []fabric.Scatter{{Pieces: [][]byte{{0xff}}}}, nil, false)
	}
	return status.Annotate(err, "check the link to %s", l)
}

// receiveRequest queues a request for the service, and never waits for it: the
// operation that has the link may itself be waiting for a later message.
func (c *connection) receiveRequest(in fabric.Incoming, service Service) error {
	h, l, size := c.handler, c.link, in.ScatterLen()
	if size > MaxRequestBytes {
		if c.dialed {
			return readInto(in, nil) // data of a pull that was given up on
		}
		return status.Errorf(status.ResourceExhausted, "a request has %d bytes, but the limit is %d", size, MaxRequestBytes)
	}
	data, err := memory.Alloc(size)
	if err == nil {
		err = readInto(in, data.Bytes())
	}
	h.mu.Lock()
	if err == nil && len(l.use.requests) >= maxQueuedRequests {
		err = status.Errorf(status.ResourceExhausted, "the peer sent %d requests without waiting for an answer", maxQueuedRequests+1)
	}
	if err == nil {
		if l.use.requests = append(l.use.requests, peerRequest{c, data}); !l.use.serving {
			l.use.serving = true
			h.spawn(func() { l.serveRequests(service) })
		}
	}
	h.mu.Unlock()
	if err != nil {
		data.Release()
	}
	return err
}

func (l *Link) serveRequests(service Service) {
	mu := &l.handler.mu
	mu.Lock()
	defer mu.Unlock()
	for len(l.use.requests) > 0 {
		request := l.use.requests[0]
		if l.use.taken && request.connection.err() == nil {
			l.use.freed.Wait(request.connection.ctx, mu)
			continue
		}
		l.use.requests = l.use.requests[1:]
		if !l.use.taken && request.connection.err() == nil {
			l.use.taken = true
			mu.Unlock()
			l.serveRequest(service, request)
			mu.Lock()
			l.use.free()
		}
		request.data.Release()
	}
	l.use.requests, l.use.serving = nil, false
}

func (l *Link) serveRequest(service Service, request peerRequest) {
	op := &Operation{link: l, connection: request.connection, released: true}
	defer status.Recover(op.Break)
	if err := service(op, request.data.Bytes()); err != nil {
		l.handler.log.Warn("could not serve a request", "peer", l.Address(), "error", err)
		op.Break(err)
	}
}
