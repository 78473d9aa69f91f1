package inproc

import (
	"errors"
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/status"
)

var errDropped = status.Errorf(status.Unavailable, "the peer dropped the connection")

// conn is one end of a pair. The two ends share a lock.
type conn struct {
	info fabric.Info
	peer *conn

	changed *sync.Cond
	inbox   []fabric.Message
	// ended stops Send at once, and Serve when the inbox is empty.
	ended error
}

func newPair(nearInfo, farInfo fabric.Info) (near, far *conn) {
	mu := new(sync.Mutex)
	near = &conn{info: nearInfo, changed: sync.NewCond(mu)}
	far = &conn{info: farInfo, changed: sync.NewCond(mu), peer: near}
	near.peer = far
	return near, far
}

func (c *conn) Info() fabric.Info { return c.info }

func (c *conn) Send(m fabric.Message) {
	err := fabric.CheckLimits(len(m.Header), len(m.Buffers), uint64(m.PayloadBytes()))
	c.changed.L.Lock()
	if err == nil {
		err = c.ended
	}
	if err == nil {
		c.peer.inbox = append(c.peer.inbox, m)
		c.peer.changed.Signal()
	}
	c.changed.L.Unlock()
	if err != nil {
		m.Finish(err)
	}
}

func (c *conn) Serve(receive func(fabric.Incoming) error) (err error) {
	defer func() { c.end(err, errDropped, false) }()
	defer status.Recover(func(bug error) { err = bug })
	for {
		in, err := c.next()
		if err != nil {
			return err
		}
		if err := c.deliver(in, receive); err != nil {
			return err
		}
	}
}

func (c *conn) deliver(in *incoming, receive func(fabric.Incoming) error) error {
	outcome := errDropped // unless receive takes the message
	defer func() { in.Finish(outcome) }()
	err := receive(in)
	if err == nil && (in.read || !c.hasEnded()) {
		outcome = in.sendErr
	}
	return err
}

func (c *conn) hasEnded() bool {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	return c.ended != nil && !errors.Is(c.ended, fabric.ErrPeerClosed)
}

func (c *conn) next() (*incoming, error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for len(c.inbox) == 0 {
		if c.ended != nil {
			return nil, c.ended
		}
		c.changed.Wait()
	}
	in := &incoming{Message: c.inbox[0]}
	c.inbox[0] = fabric.Message{}
	c.inbox = c.inbox[1:]
	return in, nil
}

func (c *conn) Close() error {
	c.end(fabric.ErrClosed, fabric.ErrPeerClosed, true)
	return nil
}

func (c *conn) ForceClose() error {
	c.end(fabric.ErrClosed, errDropped, false)
	return nil
}

// end stops both ends. With flush, what was sent to the peer still reaches it.
func (c *conn) end(here, there error, flush bool) {
	c.changed.L.Lock()
	dropped := c.inbox
	c.inbox = nil
	if c.ended == nil {
		c.ended, c.peer.ended = here, there
		if !flush {
			dropped, c.peer.inbox = append(dropped, c.peer.inbox...), nil
		}
	}
	c.changed.Signal()
	c.peer.changed.Signal()
	c.changed.L.Unlock()
	for i := range dropped {
		dropped[i].Finish(fabric.ErrClosed)
	}
}

type incoming struct {
	fabric.Message
	sendErr error
	read    bool
}

func (in *incoming) Header() []byte { return in.Message.Header }

func (in *incoming) ScatterLen() int { return in.Scatter.Len() }

func (in *incoming) Read(dst fabric.Scatter) ([]memory.Buffer, error) {
	if err := fabric.CheckDestination(dst, in.Scatter.Len()); err != nil {
		return nil, err
	}
	from, to := fabric.NewCursor(in.Scatter.Pieces), fabric.NewCursor(dst.Pieces)
	for !to.Done() {
		if err := in.copyStep(&from, &to, dst.Gate); err != nil {
			return nil, err
		}
	}
	buffers := in.Buffers
	in.Buffers, in.read = nil, true
	return buffers, nil
}

// copyStep copies a bounded amount, so that neither gate is held for long.
func (in *incoming) copyStep(from, to *fabric.Cursor, dstGate *memory.Gate) error {
	if !in.Scatter.Gate.Enter() {
		in.sendErr = fabric.ErrFenced
		return fabric.ErrWithdrawn
	}
	defer in.Scatter.Gate.Leave()
	if !dstGate.Enter() {
		return fabric.ErrFenced
	}
	defer dstGate.Leave()
	for budget := 1 << 20; budget > 0 && !from.Done(); {
		piece := from.Next()
		budget -= from.Advance(to.Fill(piece[:min(len(piece), budget)]))
	}
	return nil
}
