package kvcache

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/internal/mover"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// FencePatience is how long a push that ends early waits for the peer to confirm that
// it writes no more.
const FencePatience = timers.KVFence

var errReadOnly = status.Errorf(status.PermissionDenied, "the cache is read-only")

// Push starts copying blocks of a local cache into the remote one. They must not
// change until the transfer is done. Refusals come as from Pull.
func (r *Remote) Push(request Request) (*Transfer, error) {
	t, _, err := r.prepare(pushing, request)
	if err != nil {
		return nil, err
	}
	if err := t.admit(); err != nil {
		return nil, t.explain(err)
	}
	tag := request.Tag
	r.run(t, func(ctx context.Context, destination *source) error {
		if err := t.push(ctx, destination); err != nil {
			return err
		}
		// Only this side knows that the blocks stayed as they were until the end.
		return destination.notify(ctx, Written, tag)
	})
	t.abortAfter(request.Timeout)
	return t, nil
}

func (t *Transfer) push(ctx context.Context, destination *source) error {
	if ctx.Err() != nil {
		return status.FromContext(ctx)
	}
	s, session := t.entry.service, destination.partner.session
	if err := destination.partner.movers.CheckAlive(); err != nil {
		return err
	}
	g := &grant{entry: t.entry, part: t.plan.from, ranges: t.plan.ranges, sessions: []*rpc.Session{session}}
	g.part.blocks = slices.Clone(g.part.blocks) // a late read may look at them after the transfer
	s.mu.Lock()
	err := s.issue(g)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	revoke := func() {
		s.mu.Lock()
		s.revoke(g)
		s.mu.Unlock()
		g.gate.Close()
	}
	defer revoke()

	o := offer{destination: destination.grant.ID, source: t.entry.grant.ID, grant: g.Grant, plan: t.plan}
	answer := make(chan error, 1)
	method := &pushMethod
	if o.plan.ranges != nil {
		method = &pushRangesMethod
	}
	pending := method.Start(session, o, call.Options{}, func(_ call.None, err error) { answer <- err })
	select {
	case err = <-answer:
	case <-ctx.Done():
		// From here on the peer can begin no further step, even if it is frozen now.
		revoke()
		pending.Cancel()
		select {
		case err = <-answer:
		case <-time.After(FencePatience):
			return t.leaveUnfenced(status.FromContext(ctx))
		}
	}
	switch {
	case err == nil || rpc.Undelivered(err):
		return err
	case session.Err() != nil:
		return t.leaveUnfenced(err)
	case ctx.Err() != nil:
		return status.FromContext(ctx)
	default:
		return mover.RecognizeRevoked(err)
	}
}

func (t *Transfer) leaveUnfenced(cause error) error {
	t.unfenced.Store(true)
	t.entry.service.meters.unfenced.Add(1)
	return status.Errorf(status.CodeOf(cause), "%w; the peer has not confirmed the end, so it may still store the bytes that it had begun to fetch", cause)
}

// servePush answers only once the blocks are fenced. That answer is the confirmation
// that a push which has ended early waits for.
func (s *Service) servePush(ctx context.Context, from *rpc.Session, o offer) (call.None, error) {
	t, p, err := s.acceptOffer(&o, from)
	if err != nil {
		return call.None{}, err
	}
	defer context.AfterFunc(ctx, func() { t.abort(status.FromContext(ctx)) })()
	t.run(func(ctx context.Context) error {
		src, err := p.open(ctx, o.source, o.grant.ID)
		if err == nil {
			err = t.fit(src.Layout)
		}
		if err != nil {
			return err
		}
		return t.read(ctx, src, o.grant)
	})
	return call.None{}, t.Err()
}

func (s *Service) acceptOffer(o *offer, from *rpc.Session) (*Transfer, *partner, error) {
	p, err := s.partnerFor(from)
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	g, err := s.granted(o.destination, from)
	s.mu.Unlock()
	if err != nil {
		return nil, nil, err
	}
	if !g.writable() {
		return nil, nil, errReadOnly
	}
	if err := o.plan.to.checkNoRepeats(); err != nil {
		return nil, nil, err
	}
	t := &Transfer{entry: g.entry, direction: receiving, plan: o.plan, explain: explainToPusher}
	t.gate.Parent = &g.entry.cache.gate
	if err := t.admit(); err != nil {
		return nil, nil, t.explain(err)
	}
	return t, p, nil
}

// explainToPusher words an error for the peer, whose remote cache is our local one.
func explainToPusher(err error) error {
	switch {
	case errors.Is(err, errCacheClosed), errors.Is(err, errServiceClosed):
		return mover.ErrRevoked
	case isRevoked(err):
		return status.Errorf(status.FailedPrecondition, "the source cache is closed")
	}
	return err
}
