package master

import (
	"context"
	"maps"
	"strings"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// callerKey finds the *rpc.Session that a request came from.
type callerKey struct{}

func (s *Service) handleAll() {
	handle(s, createMethod, s.workTurns, onMaster(s, s.createFor))
	handle(s, extendMethod, s.workTurns, onMaster(s, (*Client).ExtendSession))
	handle(s, runStepMethod, s.workTurns, onMaster(s, (*Client).RunStep))
	handle(s, setupMethod, s.workTurns, onMaster(s, (*Client).PartialRunSetup))
	handle(s, devicesMethod, s.workTurns, onMaster(s, (*Client).ListDevices))
	handle(s, makeMethod, s.workTurns, onMaster(s, (*Client).MakeCallable))
	handle(s, runCallableMethod, s.workTurns, onMaster(s, (*Client).RunCallable))
	handle(s, functionMethod, s.workTurns, s.callExposed)

	handle(s, abandonMethod, s.tearDownTurns, onMaster(s, abandonPartialRun))
	handle(s, closeMethod, s.tearDownTurns, onMaster(s, s.closeFor))
	handle(s, resetMethod, s.tearDownTurns, onMaster(s, s.resetFor))
	handle(s, releaseMethod, s.tearDownTurns, onMaster(s, func(c *Client, ctx context.Context, limit time.Duration, callable Callable) (struct{}, error) {
		return struct{}{}, c.ReleaseCallable(ctx, limit, callable)
	}))
}

type server[Q, R any] func(ctx context.Context, limit time.Duration, request Q) (R, error)

func handle[Q, R any](s *Service, m method[Q, R], queue turns, serve server[Q, R]) {
	prefix, registry := strings.ReplaceAll(m.name, ".", "_"), s.hub.Metrics()
	failures, latency := registry.Counter(prefix+"_failed_total"), registry.Histogram(prefix+"_seconds")
	s.hub.Handle(m.name, rpc.Handler{Serve: rpc.Blocking(func(ctx context.Context, in *rpc.Incoming) (rpc.Message, error) {
		defer latency.Since(time.Now())
		reply, err := answer(ctx, s, m, queue, serve, in)
		if err != nil {
			failures.Add(1)
		}
		return reply, err
	})})
}

func answer[Q, R any](ctx context.Context, s *Service, m method[Q, R], queue turns, serve server[Q, R], in *rpc.Incoming) (rpc.Message, error) {
	defer in.Release()
	e, err := m.envelope().decode(in.Message)
	if err != nil {
		return rpc.Message{}, err
	}
	if err := s.enter(); err != nil {
		return rpc.Message{}, err
	}
	defer s.leave()
	ctx, stop := join(context.WithValue(ctx, callerKey{}, in.Session), s.ctx)
	defer stop()
	waiting := ctx
	if queue == s.tearDownTurns {
		waiting = s.ctx // it is carried out even if its deadline has passed
	}
	if err := queue.take(waiting); err != nil {
		return rpc.Message{}, err
	}
	defer queue.give()

	var limit time.Duration
	if e.ownLimit {
		limit = NoLimit // ctx has it already
	}
	response, err := serve(ctx, limit, e.request)
	if err != nil {
		if s.ctx.Err() != nil {
			err = errNodeClosed // whatever the closing interrupted first
		}
		return rpc.Message{}, err
	}
	if result, holdsValues := any(response).(Result); holdsValues {
		defer ReleaseAll(result.Values)
	}
	return m.response.encode(response, in.Session.TakesColumns())
}

func onMaster[Q, R any](s *Service, method func(*Client, context.Context, time.Duration, Q) (R, error)) server[Q, R] {
	return func(ctx context.Context, limit time.Duration, request Q) (response R, err error) {
		s.mu.Lock()
		served := s.served
		s.mu.Unlock()
		if served == nil {
			return response, status.Errorf(status.Unavailable, "node %q serves no master", s.hub.Address())
		}
		return method(served, ctx, limit, request)
	}
}

// abandonPartialRun can do nothing about a host's own master.
func abandonPartialRun(c *Client, ctx context.Context, _ time.Duration, name partialRunName) (struct{}, error) {
	if manager := c.manager(); manager != nil {
		return manager.abandonPartialRun(ctx, name)
	}
	return struct{}{}, nil
}

// ownedSession is a session that a peer created, and that ends with that peer.
type ownedSession struct {
	master Master
	handle string
}

func (s *Service) createFor(c *Client, ctx context.Context, limit time.Duration, request CreateSessionRequest) (CreateSessionResponse, error) {
	response, err := c.CreateSession(ctx, limit, request)
	if err != nil {
		return response, err
	}
	session, creator := ownedSession{c.master, response.Session}, ctx.Value(callerKey{}).(*rpc.Session)
	s.mu.Lock()
	s.owned[session] = context.AfterFunc(creator.Context(), func() {
		if s.enter() == nil {
			defer s.leave()
			s.closeOrphan(session)
		}
	})
	s.mu.Unlock()
	if err := ended(s.ctx); err != nil {
		s.closeOrphan(session) // Close may have missed it
		return CreateSessionResponse{}, err
	}
	if manager := c.manager(); manager != nil {
		manager.afterClose(session.handle, func() { s.disown(session) })
	}
	return response, nil
}

// afterClose calls f once the session is closed, by whatever means.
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

// disown reports whether the session was still owned.
func (s *Service) disown(session ownedSession) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	unwatch, owned := s.owned[session]
	if owned {
		unwatch()
		delete(s.owned, session)
	}
	return owned
}

func (s *Service) closeOrphan(session ownedSession) {
	report := func(err error) {
		s.hub.Log().Warn("could not close the session of a peer that is gone", "session", session.handle, "error", err)
	}
	defer status.Recover(report)
	if !s.disown(session) {
		return
	}
	switch err := session.master.CloseSession(Detach(context.Background()), session.handle); status.CodeOf(err) {
	case status.OK:
		s.orphans.Add(1)
	case status.Aborted, status.Unavailable: // it is closed already
	default:
		report(err)
	}
}

func (s *Service) closeFor(c *Client, ctx context.Context, limit time.Duration, handle string) (struct{}, error) {
	err := c.CloseSession(ctx, limit, handle)
	if err == nil {
		s.disown(ownedSession{c.master, handle})
	}
	return struct{}{}, err
}

func (s *Service) resetFor(c *Client, ctx context.Context, limit time.Duration, request ResetRequest) (struct{}, error) {
	s.mu.Lock()
	before := maps.Clone(s.owned)
	s.mu.Unlock()
	if err := c.Reset(ctx, limit, request); err != nil {
		return struct{}{}, err
	}
	for session := range before {
		if session.master == c.master {
			s.disown(session)
		}
	}
	return struct{}{}, nil
}
