package kvcache

import (
	"context"
	"errors"
	"slices"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// FencePatience is how long a push that ends early waits for the peer's word that
// it writes no more.
const FencePatience = time.Second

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
		return recognizeRevoked(destination.partner.notify(ctx, destination, Written, tag))
	})
	t.abortAfter(request.Timeout)
	return t, nil
}

// offer asks a peer to read blocks under a grant.
type offer struct {
	destination, source uint64
	grant               ticket
	plan                plan
}

func (o *offer) encode() wire.Writer {
	w := make(wire.Writer, 0, 64+8*len(o.plan.to.blocks))
	w.U64(o.destination)
	w.U64(o.source)
	o.grant.write(&w)
	w.Bool(o.plan.anyDepth)
	o.plan.from.write(&w)
	o.plan.to.write(&w)
	return w
}

func readOffer(body []byte) (offer, error) {
	r := wire.NewReader(body)
	o := offer{destination: r.U64(), source: r.U64(), grant: readTicket(r)}
	o.plan.anyDepth = r.Bool()
	o.plan.from, o.plan.to = readSide(r), readSide(r)
	return o, r.Finish()
}

func (t *Transfer) push(ctx context.Context, destination *source) error {
	if ctx.Err() != nil {
		return status.FromContext(ctx)
	}
	s, session := t.entry.service, destination.partner.session
	if err := destination.partner.checkAlive(); err != nil {
		return err
	}
	g := &grant{entry: t.entry, part: t.plan.from, sessions: []*rpc.Session{session}}
	g.part.blocks = slices.Clone(g.part.blocks) // a late read may look at them after the transfer
	s.mu.Lock()
	err := s.issue(g)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	revoke := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.revoke(g)
	}
	defer revoke()

	o := offer{destination: destination.ticket.id, source: t.entry.grant.id, grant: g.ticket, plan: t.plan}
	answer := make(chan error, 1)
	call := session.Start(rpc.Request{Method: pushMethod, Message: rpc.Message{Body: o.encode()}}, func(reply rpc.Message, err error) {
		reply.Release()
		answer <- err
	})
	select {
	case err = <-answer:
	case <-ctx.Done():
		// From here on the peer can begin no further step, even if it is frozen now.
		revoke()
		call.Cancel()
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
		return recognizeRevoked(err)
	}
}

func (t *Transfer) leaveUnfenced(cause error) error {
	t.unfenced.Store(true)
	t.entry.service.meters.unfenced.Add(1)
	return status.Errorf(status.CodeOf(cause), "%w; the peer has not confirmed the end, so it may still store the bytes that it had begun to fetch", cause)
}

// servePush answers only once the blocks are fenced, which is the word that an
// ended push waits for.
func (s *Service) servePush(ctx context.Context, request *rpc.Incoming) (rpc.Message, error) {
	request.Release()
	o, err := readOffer(request.Body)
	if err != nil {
		return rpc.Message{}, err
	}
	request.Body = nil
	t, p, err := s.acceptOffer(&o, request.Session)
	if err != nil {
		return rpc.Message{}, err
	}
	defer context.AfterFunc(ctx, func() { t.abort(status.FromContext(ctx)) })()
	t.run(func(ctx context.Context) error {
		src, err := p.open(ctx, o.source, o.grant.id)
		if err == nil {
			err = t.fit(src.Layout)
		}
		if err != nil {
			return err
		}
		return t.read(ctx, src, o.grant)
	})
	return rpc.Message{}, t.Err()
}

func (s *Service) acceptOffer(o *offer, from *rpc.Session) (*Transfer, *partner, error) {
	p, err := s.meet(from)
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

// explainToPusher swaps the points of view: errRevoked is about the peer's cache.
func explainToPusher(err error) error {
	switch {
	case errors.Is(err, errCacheClosed), errors.Is(err, errServiceClosed):
		return errRevoked
	case isRevoked(err):
		return status.Errorf(status.FailedPrecondition, "the source cache is closed")
	}
	return err
}
