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
	return r.service.PushParts([]Part{request.part(r)}, request.options())
}

// PushParts is PullParts the other way.
func (s *Service) PushParts(parts []Part, options Options) (*Transfer, error) {
	t, err := s.prepare(pushing, parts, options)
	if err != nil {
		return nil, err
	}
	if err := t.admit(); err != nil {
		return nil, t.explain(err)
	}
	tag := options.Tag
	t.runNamed(func(ctx context.Context) error {
		err := t.eachPart(ctx, t.push)
		if t.unfenced.Load() {
			s.meters.unfenced.Add(1)
			return status.Errorf(status.CodeOf(err), "%w; the peer has not confirmed the end, so it may still store the bytes that it had begun to fetch", err)
		}
		if err != nil {
			return err
		}
		// Only this side knows that the blocks stayed as they were until the end.
		return t.parts[0].source.notify(ctx, Written, tag)
	})
	t.abortAfter(options.Timeout)
	return t, nil
}

func (t *Transfer) push(ctx context.Context, p *part) error {
	if ctx.Err() != nil {
		return status.FromContext(ctx)
	}
	s, destination, session := t.service, p.source, p.source.partner.session
	if err := destination.partner.movers.CheckAlive(); err != nil {
		return err
	}
	g := &grant{entry: p.entry, part: p.plan.from, ranges: p.plan.ranges, sessions: []*rpc.Session{session}}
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

	o := offer{destination: destination.grant.ID, source: p.entry.grant.ID, grant: g.Grant, plan: p.plan}
	answer := make(chan error, 1)
	method := &pushMethod
	if o.plan.ranges != nil {
		method = &pushRangesMethod
	} else if o.plan.sliced() {
		method = &pushSlicesMethod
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
	return cause
}

// servePush answers only once the blocks are fenced. That answer is the confirmation
// that a push which has ended early waits for.
func (s *Service) servePush(ctx context.Context, from *rpc.Session, o offer) (call.None, error) {
	t, p, err := s.acceptOffer(&o, from)
	if err != nil {
		return call.None{}, err
	}
	defer context.AfterFunc(ctx, func() { t.abort(status.FromContext(ctx)) })()
	t.run(func(ctx context.Context) (err error) {
		if t.only.source, err = p.open(ctx, o.source, o.grant.ID); err == nil {
			err = t.fit()
		}
		if err != nil {
			return err
		}
		return t.read(ctx)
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
	t := new(Transfer)
	t.init(s, receiving, 1, explainToPusher)
	t.only.entry, t.only.plan, t.only.grant, t.only.gate.Parent = g.entry, o.plan, o.grant, &g.entry.cache.gate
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
