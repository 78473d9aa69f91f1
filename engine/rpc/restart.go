package rpc

import (
	"context"
	"errors"

	"podlink/engine/fabric"
	"podlink/engine/link"
)

// A restart of the peer shows only once the link has dialed again. Until then the old
// session just has no connection. Work that starts in between is meant for the new
// incarnation, and this file gets it there.

// ErrRestarted is in the error of a session that ended because another incarnation of the peer answered.
var ErrRestarted = errors.New("restarted")

var errGaveUp = errors.New("gave up on this node while it was out of reach")

// undelivered wraps a session's error, for a call that the session never sent.
type undelivered struct{ error }

func (u undelivered) Unwrap() error { return u.error }

// Undelivered reports whether a call failed because its session had ended before
// it was sent, so that it cannot have taken effect.
func Undelivered(err error) bool { return errors.As(err, new(undelivered)) }

// ShouldRetry reports whether work that failed with err on this session belongs on
// the peer's next one. Unless it is harmless to repeat, it must not have been sent.
// It is false for a peer that was lost, which has been waited for already.
func (s *Session) ShouldRetry(err error, harmless bool) bool {
	if err == nil {
		return false
	}
	switch ended := s.Err(); {
	case ended == nil || !errors.Is(err, ended):
		return false
	case errors.Is(ended, ErrRestarted), errors.Is(ended, errGaveUp):
		return harmless || Undelivered(err)
	default:
		return errors.Is(ended, fabric.ErrPeerClosed) && Undelivered(err)
	}
}

// Refresh is Current, but first gives a broken connection a chance to come back,
// and so finds out whether the peer has restarted.
func (p *Peer) Refresh(ctx context.Context) *Session {
	up := p.link.AwaitReturn(ctx)
	s := p.Current()
	if !up || s != nil && s.incarnation == p.link.Info().Life {
		return s
	}
	ctx, stop := context.WithTimeout(ctx, link.ReturnPatience)
	defer stop()
	if s != nil {
		select {
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
	}
	s, _ = p.Session(ctx) // the caller takes nil for no session
	return s
}
