package master

import (
	"context"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/call"
	"podlink/engine/internal/syncx"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// callerKey finds the *rpc.Session that a request came from.
type callerKey struct{}

func (s *Service) handleAll() {
	handle(s, createMethod, s.workSlots, onMaster(s, s.createFor))
	handle(s, extendMethod, s.workSlots, onMaster(s, (*Client).ExtendSession))
	handle(s, runStepMethod, s.workSlots, onMaster(s, (*Client).RunStep))
	handle(s, setupMethod, s.workSlots, onMaster(s, (*Client).PartialRunSetup))
	handle(s, devicesMethod, s.workSlots, onMaster(s, (*Client).ListDevices))
	handle(s, makeMethod, s.workSlots, onMaster(s, (*Client).MakeCallable))
	handle(s, runCallableMethod, s.workSlots, onMaster(s, (*Client).RunCallable))
	handle(s, functionMethod, s.workSlots, s.callExposed)

	handle(s, abandonMethod, s.tearDownSlots, onMaster(s, abandonPartialRun))
	handle(s, closeMethod, s.tearDownSlots, onMaster(s, s.closeFor))
	handle(s, resetMethod, s.tearDownSlots, onMaster(s, s.resetFor))
	handle(s, releaseMethod, s.tearDownSlots, onMaster(s, releaseCallable))
}

type handler[Q, R any] func(ctx context.Context, limit time.Duration, request Q) (R, error)

// handle serves a method, and keeps its metrics.
func handle[Q, R any](s *Service, m *method[Q, R], slots *semaphore.Weighted, serve handler[Q, R]) {
	prefix, registry := strings.ReplaceAll(m.Name, ".", "_"), s.hub.Metrics()
	failures, latency := registry.Counter(prefix+"_failed_total"), registry.Histogram(prefix+"_seconds")
	m.ServeBlocking(s.hub, func(ctx context.Context, from *rpc.Session, e envelope[Q]) (R, error) {
		defer latency.Since(time.Now())
		reply, err := runInSlot(context.WithValue(ctx, callerKey{}, from), s, slots, serve, e)
		if err != nil {
			failures.Add(1)
		}
		return reply, err
	})
}

// runInSlot runs a peer's request once one of the slots is free. Close cancels it and waits for it.
func runInSlot[Q, R any](ctx context.Context, s *Service, slots *semaphore.Weighted, serve handler[Q, R], e envelope[Q]) (reply R, err error) {
	if err := s.enter(); err != nil {
		return reply, err
	}
	defer s.leave()
	ctx, stop := syncx.Join(ctx, s.ctx)
	defer stop()
	waiting := ctx
	if slots == s.tearDownSlots {
		waiting = s.ctx // a tear-down is carried out even if its deadline has passed
	}
	if err := acquire(waiting, slots); err != nil {
		return reply, err
	}
	defer slots.Release(1)

	var limit time.Duration
	if e.ownLimit {
		limit = NoLimit // the caller's limit is already ctx's deadline
	}
	if reply, err = serve(ctx, limit, e.request); err != nil && s.ctx.Err() != nil {
		err = errNodeClosed // closing is the cause, whatever it interrupted first
	}
	return reply, err
}

// onMaster makes a handler that calls the master which is served at that moment.
func onMaster[Q, R any](s *Service, method func(*Client, context.Context, time.Duration, Q) (R, error)) handler[Q, R] {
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

// abandonPartialRun works only on a Manager, because the Master interface has no such method.
func abandonPartialRun(c *Client, ctx context.Context, _ time.Duration, name partialRunName) (call.None, error) {
	if manager := c.manager(); manager != nil {
		return manager.abandonPartialRun(ctx, name)
	}
	return call.None{}, nil
}

func releaseCallable(c *Client, ctx context.Context, limit time.Duration, callable Callable) (call.None, error) {
	return call.None{}, c.ReleaseCallable(ctx, limit, callable)
}
