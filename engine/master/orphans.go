package master

import (
	"context"
	"maps"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// A graph session that a peer created is closed when the peer's rpc session ends.
// The handlers in this file keep track of which ones those are.

// ownedGraphSession names a graph session that a peer created.
type ownedGraphSession struct {
	master Master
	handle string
}

func (s *Service) createFor(c *Client, ctx context.Context, limit time.Duration, request CreateSessionRequest) (CreateSessionResponse, error) {
	response, err := c.CreateSession(ctx, limit, request)
	if err != nil {
		return response, err
	}
	owned, creator := ownedGraphSession{c.master, response.Session}, ctx.Value(callerKey{}).(*rpc.Session)
	s.mu.Lock()
	s.owned[owned] = context.AfterFunc(creator.Context(), func() {
		if s.enter() == nil {
			defer s.leave()
			s.closeOrphan(owned)
		}
	})
	s.mu.Unlock()
	if err := ended(s.ctx); err != nil {
		s.closeOrphan(owned) // Close may have missed it
		return CreateSessionResponse{}, err
	}
	if manager := c.manager(); manager != nil {
		manager.afterClose(owned.handle, func() { s.disown(owned) })
	}
	return response, nil
}

// afterClose calls f once the graph session is closed, by whatever means.
func (m *Manager) afterClose(handle string, f func()) {
	m.mu.RLock()
	s := m.sessions[handle]
	m.mu.RUnlock()
	if s == nil {
		f()
	} else {
		context.AfterFunc(s.ctx, f)
	}
}

// disown stops watching the creator of a graph session, and reports whether it was still watched.
func (s *Service) disown(owned ownedGraphSession) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	unwatch, watched := s.owned[owned]
	if watched {
		unwatch()
		delete(s.owned, owned)
	}
	return watched
}

func (s *Service) closeOrphan(owned ownedGraphSession) {
	report := func(err error) {
		s.hub.Log().Warn("could not close the session of a peer that is gone", "session", owned.handle, "error", err)
	}
	defer status.Recover(report)
	if !s.disown(owned) {
		return
	}
	switch err := owned.master.CloseSession(Detach(context.Background()), owned.handle); status.CodeOf(err) {
	case status.OK:
		s.orphans.Add(1)
	case status.Aborted, status.Unavailable: // it is closed already
	default:
		report(err)
	}
}

func (s *Service) closeFor(c *Client, ctx context.Context, limit time.Duration, handle string) (call.None, error) {
	err := c.CloseSession(ctx, limit, handle)
	if err == nil {
		s.disown(ownedGraphSession{c.master, handle})
	}
	return call.None{}, err
}

func (s *Service) resetFor(c *Client, ctx context.Context, limit time.Duration, request ResetRequest) (call.None, error) {
	s.mu.Lock()
	before := maps.Clone(s.owned)
	s.mu.Unlock()
	if err := c.Reset(ctx, limit, request); err != nil {
		return call.None{}, err
	}
	for owned := range before {
		if owned.master == c.master {
			s.disown(owned)
		}
	}
	return call.None{}, nil
}
