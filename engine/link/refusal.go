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

// screen finds what keeps a session from becoming a link, whatever its hello says, or returns 0.
func (h *Handler) screen(s *session) refusal {
	h.mu.Lock()
	defer h.mu.Unlock()
	id := s.identity()
	if s.info.Native && slices.Contains(h.banned, id) {
		return refusedBanned
	}
	for _, l := range h.links {
		if l.dialed || !s.info.Native || l.session.info.Life != id.life {
			continue
		}
		switch known := l.session.identity().token; {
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

func (s *session) refuse(why refusal) error {
	if s.info.Native {
		sent := make(chan error, 1)
		s.conn.Send(fabric.Message{
			Scatter: fabric.Scatter{Pieces: [][]byte{le.AppendUint32(nil, uint32(why))}},
			Done:    func(err error) { sent <- err },
		})
		_ = s.await(s.ctx, sent) // the connection goes either way
		_ = s.close(why.err(), fabric.Conn.Close)
	}
	return why.err()
}

// isRefusal reports whether a message that comes before the session is ready answers this side's hello.
func (s *session) isRefusal(in fabric.Incoming) bool {
	return s.dialed && s.info.Native && len(in.Header()) == 0 && in.ScatterLen() == refusalBytes
}

func (s *session) receiveRefusal(in fabric.Incoming) error {
	var message [refusalBytes]byte
	err := readInto(in, message[:])
	if err == nil {
		err = refusal(le.Uint32(message[:])).err()
	}
	s.greet(err)
	return err
}
