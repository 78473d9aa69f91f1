package master

import (
	"context"
	"sync"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// VerdictPatience is how long past its limit a remote extension waits to hear
// whether it took effect.
const VerdictPatience = timers.MasterVerdict

func wrap[Q any](ctx context.Context, request Q) envelope[Q] {
	return envelope[Q]{ownLimit: ctx.Value(ownLimitKey{}) != nil, request: request}
}

// callPeer returns as soon as ctx ends. If the call succeeds after that, undo gets
// the reply. undo may be nil.
func callPeer[Q, R any](ctx context.Context, peer *rpc.Peer, m *method[Q, R], request Q, undo func(*rpc.Session, R)) (R, error) {
	return call.Retry(ctx, peer, false, func(s *rpc.Session) (R, error) {
		return m.CallOrUndo(ctx, s, wrap(ctx, request), undo)
	})
}

// post makes a call that undoes another. Nobody waits for it, so it has no time limit.
func post[Q any](s *rpc.Session, m *method[Q, call.None], request Q) {
	m.Post(s, envelope[Q]{ownLimit: true, request: request})
}

type outcome[R any] struct {
	reply R
	err   error
}

// start makes a call that has ctx's deadline, but is not cancelled with ctx. Its
// reply may go unread, so it must carry no values.
func start[Q, R any](ctx context.Context, s *rpc.Session, m *method[Q, R], request Q) (call.Pending, <-chan outcome[R]) {
	deadline, _ := ctx.Deadline()
	done := make(chan outcome[R], 1)
	return m.Start(s, wrap(ctx, request), call.Options{Deadline: deadline}, func(reply R, err error) { done <- outcome[R]{reply, err} }), done
}

// callToCompletion makes a call that is never cancelled. ctx only ends the wait for it.
func callToCompletion[Q any](ctx context.Context, peer *rpc.Peer, m *method[Q, call.None], request Q) error {
	_, err := call.Retry(ctx, peer, false, func(s *rpc.Session) (call.None, error) {
		_, done := start(ctx, s, m, request)
		select {
		case o := <-done:
			return o.reply, o.err
		case <-ctx.Done():
			return call.None{}, status.Annotate(status.FromContext(ctx), "waiting for peer %q", peer.Address())
		}
	})
	return err
}

// remote is the master that another node serves.
type remote struct {
	peer    *rpc.Peer
	closing sync.Once
}

func (r *remote) close() { r.closing.Do(r.peer.Release) }

func (r *remote) CreateSession(ctx context.Context, request CreateSessionRequest) (CreateSessionResponse, error) {
	return callPeer(ctx, r.peer, createMethod, request, func(s *rpc.Session, made CreateSessionResponse) {
		post(s, closeMethod, made.Session)
	})
}

func (r *remote) ExtendSession(ctx context.Context, request ExtendSessionRequest) (int64, error) {
	return call.Retry(ctx, r.peer, false, func(s *rpc.Session) (int64, error) { return r.extend(ctx, s, request) })
}

func (r *remote) extend(ctx context.Context, s *rpc.Session, request ExtendSessionRequest) (int64, error) {
	pending, done := start(ctx, s, extendMethod, request)
	select {
	case o := <-done:
		return o.reply, o.err
	case <-ctx.Done():
		pending.Cancel()
	}
	select {
	case o := <-done:
		// An extension that was never sent must not go to the next session, since ctx has ended.
		if status.CodeOf(o.err) == status.Cancelled || rpc.Undelivered(o.err) {
			o.err = status.Annotate(status.FromContext(ctx), "extend session")
		}
		return o.reply, o.err
	case <-time.After(VerdictPatience):
		return 0, status.Errorf(status.Unknown, "extend session: %v, and peer %q has not said whether the graph is now at version %d; "+
			"repeating the call gives ABORTED if it is", status.FromContext(ctx), r.peer.Address(), request.CurrentGraphVersion+1)
	}
}

func (r *remote) RunStep(ctx context.Context, request RunStepRequest) (Result, error) {
	return callPeer(ctx, r.peer, runStepMethod, request, nil)
}

func (r *remote) PartialRunSetup(ctx context.Context, request PrepareRequest) (string, error) {
	return callPeer(ctx, r.peer, setupMethod, request, func(s *rpc.Session, handle string) {
		post(s, abandonMethod, partialRunName{request.Session, handle})
	})
}

func (r *remote) CloseSession(ctx context.Context, handle string) error {
	return callToCompletion(ctx, r.peer, closeMethod, handle)
}

// ListDevices changes nothing, so it is repeated on a restarted peer even if it was sent.
func (r *remote) ListDevices(ctx context.Context, handle string) (Devices, error) {
	return call.Retry(ctx, r.peer, true, func(s *rpc.Session) (Devices, error) {
		return devicesMethod.Call(ctx, s, wrap(ctx, handle))
	})
}

func (r *remote) Reset(ctx context.Context, request ResetRequest) error {
	return callToCompletion(ctx, r.peer, resetMethod, request)
}

func (r *remote) MakeCallable(ctx context.Context, request PrepareRequest) (int64, error) {
	return callPeer(ctx, r.peer, makeMethod, request, func(s *rpc.Session, handle int64) {
		post(s, releaseMethod, Callable{request.Session, handle})
	})
}

func (r *remote) RunCallable(ctx context.Context, request RunCallableRequest) (Result, error) {
	return callPeer(ctx, r.peer, runCallableMethod, request, nil)
}

func (r *remote) ReleaseCallable(ctx context.Context, callable Callable) error {
	return callToCompletion(ctx, r.peer, releaseMethod, callable)
}
