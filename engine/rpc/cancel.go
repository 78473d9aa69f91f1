package rpc

import (
	"context"
	"errors"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

// The fabric gives up the request of a cancelled call, and a large reply that
// nobody waits for. If no byte of it had left, a stub takes its place, so that
// each call is still answered once and then acknowledged.

var errCancelled = status.Errorf(status.Cancelled, "cancelled by the caller")

// Cancel ends the context of the peer's handler, and gives up what is unsent of
// the request. The call is still done only when the peer answers, so its outcome
// says whether it took effect. A call that has not reached its handler yet never does.
func (c *Call) Cancel() { c.cancel(true, false) }

func (c *Call) cancel(tellHandler, unwanted bool) {
	s := c.session
	s.mu.Lock()
	if s.calls[c.id] != c || c.cancelled {
		s.mu.Unlock()
		return
	}
	c.cancelled, c.unwanted = true, unwanted
	conn, sent, abortSend := s.conn, c.sent, c.abortSend
	if !sent {
		delete(s.calls, c.id)
	}
	s.mu.Unlock()
	if !sent {
		c.complete(Message{}, errCancelled)
		return
	}
	if conn != nil && unwanted {
		s.send(conn, c.dropReplyNotice())
	}
	if conn != nil && tellHandler {
		s.send(conn, fabric.Message{Header: (&frame{kind: kindCancel, id: c.id}).encode()})
	}
	if abortSend != nil {
		abortSend()
	}
}

// dropReplyNotice tells the peer that nobody waits for the reply. It is an
// acknowledgement with an empty list, which an older peer ignores.
func (c *Call) dropReplyNotice() fabric.Message {
	return fabric.Message{Header: (&frame{kind: kindAcknowledge, id: c.id}).encode()}
}

// stub stands in for the request of a cancelled call.
func (c *Call) stub(acks []uint64) fabric.Message {
	f := frame{kind: kindCall, id: c.id, ids: acks, name: []byte(c.request.Method), cancelled: true}
	return fabric.Message{Header: f.encode()}
}

// takeContent needs the session's lock. It removes a cancelled call's content, for the
// caller to release. A socket may still be reading the buffers, so call it only once
// the peer can no longer run the call with them.
func (c *Call) takeContent() (content Message) {
	content, c.request.Message = c.request.Message, Message{}
	return content
}

// afterSend runs when the fabric is done with a large request. If that was dropped,
// a stub takes its place and carries the acknowledgements that it had.
func (c *Call) afterSend(conn fabric.Conn, acks []uint64, outcome error) {
	dropped := errors.Is(outcome, fabric.ErrDropped)
	if !dropped && !errors.Is(outcome, fabric.ErrFenced) {
		return
	}
	s := c.session
	var content Message
	s.mu.Lock()
	if c.cancelled && s.calls[c.id] == c && s.conn == conn {
		content = c.takeContent()
	}
	s.mu.Unlock()
	content.Release()
	if dropped {
		s.send(conn, c.stub(acks))
	}
}

// large reports whether a reply is one that the peer may do without.
func (m Message) large() bool {
	return len(m.Body) > smallCallBytes || len(m.Scatter.Pieces) > 0 || len(m.Buffers) > 0 && !m.LendOnly
}

// replyWanted returns a request, and a context that ends once nobody waits for its
// reply. Both are nil if the request is forgotten.
func (s *Session) replyWanted(id uint64) (*Incoming, context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.requests[id]
	if r == nil {
		return nil, nil
	}
	r.initWanted()
	return r, r.wanted
}

// initWanted makes r.wanted on first use. It needs the session's lock.
func (r *Incoming) initWanted() {
	if r.wanted == nil {
		r.wanted, r.endWanted = context.WithCancel(context.Background())
	}
}

// receiveCancel acts on a request that the peer has given up. One that is yet to
// come will not be served.
func (s *Session) receiveCancel(id uint64, act func(*Incoming)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r, known := s.requests[id]; known {
		act(r)
		return nil
	}
	if err := s.checkRoom(); err != nil {
		return err
	}
	s.requests[id] = nil
	return nil
}

// dropReply needs the session's lock. It does nothing to a nil request.
func (r *Incoming) dropReply() {
	if r != nil {
		r.initWanted()
		r.endWanted()
	}
}
