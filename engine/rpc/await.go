package rpc

import (
	"context"
	"time"

	"podlink/engine/status"
)

// PeerTimeout returns how long the node's links take to give up on a silent peer.
func (h *Hub) PeerTimeout() time.Duration { return h.links.PeerTimeout() }

// Await is Session with a limit, past which it gives UNAVAILABLE. It is how a service waits for a
// lost peer. A limit of 0 stands for the node's peer time-out, and a negative one for none.
func (p *Peer) Await(ctx context.Context, limit time.Duration) (*Session, error) {
	if s := p.Current(); s != nil {
		return s, nil
	}
	if limit == 0 {
		limit = p.hub.PeerTimeout()
	}
	if limit > 0 {
		var stop context.CancelFunc
		ctx, stop = context.WithTimeoutCause(ctx, limit, status.Errorf(status.Unavailable, "the peer did not come back within %v", limit))
		defer stop()
	}
	return p.Session(ctx)
}

// Connect is Dial, and then waits for a session until ctx ends. If it succeeds, the caller
// releases the session's Peer.
func (h *Hub) Connect(ctx context.Context, address string) (*Session, error) {
	peer, err := h.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	s, err := peer.Session(ctx)
	if err != nil {
		peer.Release()
	}
	return s, err
}
