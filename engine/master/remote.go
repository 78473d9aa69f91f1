package master

import (
	"context"
	"sync"
	"time"

	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// VerdictPatience is how long past its end a remote extension waits to hear
	// whether it took effect.
	VerdictPatience = time.Second
	// peerPatience is how long a call without a deadline waits for a lost peer.
	peerPatience = link.DefaultPeerTimeout
)

// method is one kind of call between nodes.
type method[Q, R any] struct {
	name     string
	request  layout[Q]
	response layout[R]
}

// envelope is what a request travels in.
type envelope[Q any] struct {
	ownLimit bool // the master's default limit does not apply
	request  Q
}

func (m method[Q, R]) envelope() layout[envelope[Q]] {
	return func(c *coder, e *envelope[Q]) {
		c.bool(&e.ownLimit)
		m.request(c, &e.request)
	}
}

var (
	createMethod      = method[CreateSessionRequest, CreateSessionResponse]{"master.create_session", (*coder).createRequest, (*coder).createResponse}
	extendMethod      = method[ExtendSessionRequest, int64]{"master.extend_session", (*coder).extendRequest, (*coder).int}
	runStepMethod     = method[RunStepRequest, Result]{"master.run_step", (*coder).runStepRequest, (*coder).result}
	setupMethod       = method[PrepareRequest, string]{"master.partial_run_setup", (*coder).prepareRequest, (*coder).text}
	abandonMethod     = method[partialRunName, struct{}]{"master.abandon_partial_run", (*coder).partialRunName, (*coder).nothing}
	closeMethod       = method[string, struct{}]{"master.close_session", (*coder).text, (*coder).nothing}
	devicesMethod     = method[string, Devices]{"master.list_devices", (*coder).text, (*coder).devices}
	resetMethod       = method[ResetRequest, struct{}]{"master.reset", (*coder).resetRequest, (*coder).nothing}
	makeMethod        = method[PrepareRequest, int64]{"master.make_callable", (*coder).prepareRequest, (*coder).int}
	runCallableMethod = method[RunCallableRequest, Result]{"master.run_callable", (*coder).runCallableRequest, (*coder).result}
	releaseMethod     = method[Callable, struct{}]{"master.release_callable", (*coder).callable, (*coder).nothing}
	functionMethod    = method[functionRequest, Result]{"master.call", (*coder).functionRequest, (*coder).result}
)

// sessionOf waits for a lost peer to come back, but not for ever.
func sessionOf(ctx context.Context, peer *rpc.Peer) (*rpc.Session, error) {
	if s := peer.Current(); s != nil {
		return s, nil
	}
	if _, limited := ctx.Deadline(); !limited {
		var stop func()
		ctx, stop = context.WithTimeoutCause(ctx, peerPatience, status.Errorf(status.Unavailable, "the peer did not come back within %v", peerPatience))
		defer stop()
	}
	return peer.Session(ctx)
}

func (m method[Q, R]) prepare(ctx context.Context, peer *rpc.Peer, request Q) (*rpc.Session, rpc.Request, error) {
	s, err := sessionOf(ctx, peer)
	if err != nil {
		return nil, rpc.Request{}, err
	}
	out := rpc.Request{Method: m.name}
	out.Deadline, _ = ctx.Deadline()
	out.Message, err = m.envelope().encode(envelope[Q]{ctx.Value(ownLimitKey{}) != nil, request}, s.TakesColumns())
	return s, out, err
}

func (m method[Q, R]) read(reply rpc.Message, err error) (response R, _ error) {
	if err != nil {
		return response, err
	}
	if response, err = m.response.decode(reply); err != nil {
		reply.Release()
	}
	return response, err
}

// call returns when ctx ends. If the call succeeds after that, undo is told.
func (m method[Q, R]) call(ctx context.Context, peer *rpc.Peer, request Q, undo func(*rpc.Session, R)) (R, error) {
	for {
		s, out, err := m.prepare(ctx, peer, request)
		if err != nil {
			return m.read(rpc.Message{}, err)
		}
		if undo != nil {
			out.Late = func(reply rpc.Message) {
				if response, err := m.read(reply, nil); err == nil {
					undo(s, response)
				}
			}
		}
		if reply, err := s.Call(ctx, out); !s.ShouldRetry(err, m.name == devicesMethod.name) {
			return m.read(reply, err)
		}
	}
}

// post makes a call whose outcome nobody waits for.
func (m method[Q, R]) post(s *rpc.Session, request Q) {
	if message, err := m.envelope().encode(envelope[Q]{true, request}, s.TakesColumns()); err == nil {
		s.Start(rpc.Request{Method: m.name, Message: message}, func(reply rpc.Message, _ error) { reply.Release() })
	}
}

type outcome[R any] struct {
	response R
	err      error
	retry    bool
}

// start makes a call that does not end with ctx. Its response holds no values.
func (m method[Q, R]) start(ctx context.Context, peer *rpc.Peer, request Q) (*rpc.Call, <-chan outcome[R], error) {
	s, out, err := m.prepare(ctx, peer, request)
	if err != nil {
		return nil, nil, err
	}
	done := make(chan outcome[R], 1)
	return s.Start(out, func(reply rpc.Message, err error) {
		response, err := m.read(reply, err)
		done <- outcome[R]{response, err, s.ShouldRetry(err, false)}
	}), done, nil
}

// carryOut makes a call that is never called off, though the wait for it may be.
func (m method[Q, R]) carryOut(ctx context.Context, peer *rpc.Peer, request Q) error {
	_, done, err := m.start(ctx, peer, request)
	if err != nil {
		return err
	}
	select {
	case o := <-done:
		if o.retry {
			return m.carryOut(ctx, peer, request)
		}
		return o.err
	case <-ctx.Done():
		return status.Annotate(status.FromContext(ctx), "waiting for peer %q", peer.Address())
	}
}

// remote is the master that another node serves.
type remote struct {
	peer    *rpc.Peer
	closing sync.Once
}

func (r *remote) close() { r.closing.Do(r.peer.Release) }

func (r *remote) CreateSession(ctx context.Context, request CreateSessionRequest) (CreateSessionResponse, error) {
	return createMethod.call(ctx, r.peer, request, func(s *rpc.Session, made CreateSessionResponse) { closeMethod.post(s, made.Session) })
}

func (r *remote) ExtendSession(ctx context.Context, request ExtendSessionRequest) (int64, error) {
	call, done, err := extendMethod.start(ctx, r.peer, request)
	if err != nil {
		return 0, err
	}
	select {
	case o := <-done:
		if o.retry {
			return r.ExtendSession(ctx, request)
		}
		return o.response, o.err
	case <-ctx.Done():
		call.Cancel()
	}
	select {
	case o := <-done:
		if status.CodeOf(o.err) == status.Cancelled {
			o.err = status.Annotate(status.FromContext(ctx), "extend session")
		}
		return o.response, o.err
	case <-time.After(VerdictPatience):
		return 0, status.Errorf(status.Unknown, "extend session: %v, and peer %q has not said whether the graph is now at version %d; "+
			"repeating the call gives ABORTED if it is", status.FromContext(ctx), r.peer.Address(), request.CurrentGraphVersion+1)
	}
}

func (r *remote) RunStep(ctx context.Context, request RunStepRequest) (Result, error) {
	return runStepMethod.call(ctx, r.peer, request, nil)
}

func (r *remote) PartialRunSetup(ctx context.Context, request PrepareRequest) (string, error) {
	return setupMethod.call(ctx, r.peer, request, func(s *rpc.Session, handle string) {
		abandonMethod.post(s, partialRunName{request.Session, handle})
	})
}

func (r *remote) CloseSession(ctx context.Context, session string) error {
	return closeMethod.carryOut(ctx, r.peer, session)
}

func (r *remote) ListDevices(ctx context.Context, session string) (Devices, error) {
	return devicesMethod.call(ctx, r.peer, session, nil)
}

func (r *remote) Reset(ctx context.Context, request ResetRequest) error {
	return resetMethod.carryOut(ctx, r.peer, request)
}

func (r *remote) MakeCallable(ctx context.Context, request PrepareRequest) (int64, error) {
	return makeMethod.call(ctx, r.peer, request, func(s *rpc.Session, handle int64) {
		releaseMethod.post(s, Callable{request.Session, handle})
	})
}

func (r *remote) RunCallable(ctx context.Context, request RunCallableRequest) (Result, error) {
	return runCallableMethod.call(ctx, r.peer, request, nil)
}

func (r *remote) ReleaseCallable(ctx context.Context, callable Callable) error {
	return releaseMethod.carryOut(ctx, r.peer, callable)
}
