package link

import (
	"slices"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

// refusal says why an acceptor turns a hello down. A native dialer gets it as a
// bare message of refusalBytes, ahead of the hello's confirmation.
type refusal uint32

const refusalBytes = 4

const (
	refusedFull refusal = iota + 1
	refusedBanned
	refusedStale
)

func (r refusal) err() error {
	switch r {
	case refusedFull:
		return status.Errorf(status.ResourceExhausted, "the listening node has %d links, which is the limit", MaxLinks)
	case refusedBanned:
		return status.Errorf(status.FailedPrecondition, "the listening node dropped the link with a server unlink; unlink and link again")
	case refusedStale:
		return status.Errorf(status.FailedPrecondition, "a later link has replaced this one")
	default:
		return status.Errorf(status.FailedPrecondition, "the listening node refused the link for reason %d", uint32(r))
	}
}

// checkHello returns why a connection must be refused whatever its hello says, or 0.
func (h *Handler) checkHello(c *connection) refusal {
	h.mu.Lock()
	defer h.mu.Unlock()
	id := c.identity()
	if c.info.Native && slices.Contains(h.banned, id) {
		return refusedBanned
	}
	for _, l := range h.links {
		if l.dialed || !c.info.Native || l.connection.info.Life != id.incarnation {
			continue
		}
		switch known := l.connection.identity().token; {
		case known == id.token || id.token.follows(known):
			return 0 // it takes no new place in the table
		case known.follows(id.token):
			return refusedStale
		}
	}
	if len(h.links) >= MaxLinks {
		return refusedFull
	}
	return 0
}

func (c *connection) refuse(why refusal) error {
	if c.info.Native {
		sent := make(chan error, 1)
		c.conn.Send(fabric.Message{
			Scatter: fabric.Scatter{Pieces: [][]byte{le.AppendUint32(nil, uint32(why))}},
			Done:    func(err error) { sent <- err },
		})
		_ = c.await(c.ctx, sent) // the connection goes either way
		_ = c.close(why.err(), fabric.Conn.Close)
	}
	return why.err()
}

// isRefusal reports whether a message that comes before the connection is ready answers this side's hello.
func (c *connection) isRefusal(in fabric.Incoming) bool {
	return c.dialed && c.info.Native && len(in.Header()) == 0 && in.ScatterLen() == refusalBytes
}

func (c *connection) receiveRefusal(in fabric.Incoming) error {
	var message [refusalBytes]byte
	err := readInto(in, message[:])
	if err == nil {
		err = refusal(le.Uint32(message[:])).err()
	}
	c.finishHello(err)
	return err
}
