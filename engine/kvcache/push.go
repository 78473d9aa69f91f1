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
		if err := t.push(ctx); err != nil {
			return err
		}
		// Only this side knows that the blocks stayed as they were until the end.
		return t.parts[0].source.notify(ctx, Written, tag)
	})
	t.abortAfter(options.Timeout)
	return t, nil
}

// offerParts grants the peer each part's blocks. Even if it fails, the caller revokes them.
func (t *Transfer) offerParts(to *rpc.Session) (offers []offer, revoke func(), err error) {
	s, grants, sessions := t.service, make([]grant, len(t.parts)), []*rpc.Session{to}
	for i, p := range t.parts {
		grants[i] = grant{entry: p.entry, part: p.plan.from, ranges: p.plan.ranges, sessions: sessions}
		grants[i].part.blocks = slices.Clone(p.plan.from.blocks) // a late read may look at them after the transfer
	}
	revoke = func() {
		s.mu.Lock()
		for i := range grants {
			s.revoke(&grants[i])
		}
		s.mu.Unlock()
		for i := range grants {
			grants[i].gate.Close()
		}
	}
	offers = make([]offer, len(grants))
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, p := range t.parts {
		if err := s.issue(&grants[i]); err != nil {
			return nil, revoke, err
		}
		offers[i] = offer{destination: p.source.grant.ID, source: p.entry.grant.ID, grant: grants[i].Grant, plan: p.plan}
	}
	return offers, revoke, nil
}

// startOffers uses the oldest method that can carry them.
func startOffers(to *rpc.Session, offers []offer, done func(call.None, error)) call.Pending {
	switch first := &offers[0]; {
	case len(offers) > 1 || first.plan.sliced():
		return pushPartsMethod.Start(to, offers, call.Options{}, done)
	case first.plan.ranges != nil:
		return pushRangesMethod.Start(to, *first, call.Options{}, done)
	default:
		return pushMethod.Start(to, *first, call.Options{}, done)
	}
}

func (t *Transfer) push(ctx context.Context) error {
	if ctx.Err() != nil {
		return status.FromContext(ctx)
	}
	partner := t.parts[0].source.partner
	if err := partner.movers.CheckAlive(); err != nil {
		return err
	}
	session := partner.session
	offers, revoke, err := t.offerParts(session)
	defer revoke()
	if err != nil {
		return err
	}
	answer := make(chan error, 1)
	pending := startOffers(session, offers, func(_ call.None, err error) { answer <- err })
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
	t.service.meters.unfenced.Add(1)
	return status.Errorf(status.CodeOf(cause), "%w; the peer has not confirmed the end, so it may still store the bytes that it had begun to fetch", cause)
}

func (s *Service) servePush(ctx context.Context, from *rpc.Session, o offer) (call.None, error) {
	return s.servePushParts(ctx, from, []offer{o})
}

// servePushParts answers only once the blocks are fenced. That answer is the confirmation
// that a push which has ended early waits for.
func (s *Service) servePushParts(ctx context.Context, from *rpc.Session, offers []offer) (call.None, error) {
	pusher, err := s.partnerFor(from)
	if err != nil {
		return call.None{}, err
	}
	t := new(Transfer)
	t.init(s, receiving, len(offers), explainToPusher)
	for i, p := range t.parts {
		if err := p.accept(s, &offers[i], from); err != nil {
			return call.None{}, err
		}
	}
	if err := t.admit(); err != nil {
		return call.None{}, t.explain(err)
	}
	defer context.AfterFunc(ctx, func() { t.abort(status.FromContext(ctx)) })()
	t.run(func(ctx context.Context) (err error) {
		for i, p := range t.parts {
			if p.source, err = pusher.open(ctx, offers[i].source, p.grant.ID); err != nil {
				return err
			}
		}
		if err := t.fit(); err != nil {
			return err
		}
		return t.read(ctx)
	})
	return call.None{}, t.Err()
}

func (p *part) accept(s *Service, o *offer, from *rpc.Session) error {
	s.mu.Lock()
	g, err := s.granted(o.destination, from)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	if !g.writable() {
		return errReadOnly
	}
	p.entry, p.plan, p.grant, p.gate.Parent = g.entry, o.plan, o.grant, &g.entry.cache.gate
	return o.plan.to.checkNoRepeats()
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
