package kvcache

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"podlink/engine/internal/mover"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// Remote is one cache of a peer. Its first use binds it to the cache that then
// has the name. Once that cache is closed, or the peer restarts, the Remote is
// stale for good, and a new one is the way to go on.
type Remote struct {
	service *Service
	peer    *rpc.Peer
	name    string
	bound   atomic.Pointer[binding]
	// latest saves looking the source up while its session lasts.
	latest     atomic.Pointer[source]
	explainers [pushing + 1]func(error) error
}

type binding struct{ cache, incarnation uint64 }

// Remote names a peer's cache. It makes no call.
func (s *Service) Remote(peer *rpc.Peer, name string) (*Remote, error) {
	if name == "" {
		return nil, status.Errorf(status.InvalidArgument, "the name of the remote cache is empty")
	}
	if err := checkText("name", name); err != nil {
		return nil, err
	}
	r := &Remote{service: s, peer: peer, name: name}
	r.explainers[pulling] = func(err error) error { return r.explain("pull from", err) }
	r.explainers[pushing] = func(err error) error { return r.explain("push to", err) }
	return r, nil
}

// Service returns the service that made r.
func (r *Remote) Service() *Service { return r.service }

// Describe returns the cache's layout.
func (r *Remote) Describe(ctx context.Context) (Description, error) {
	var src *source
	err := r.service.withPartner(ctx, r.peer, nil, func(p *partner) (err error) {
		src, err = r.open(ctx, p)
		return err
	})
	if err != nil {
		return Description{}, r.explain("open", err)
	}
	return src.Description, nil
}

// ready returns the source if it is open on a live session.
func (r *Remote) ready() *source {
	if src := r.latest.Load(); src != nil && src.Usable() {
		return src
	}
	return nil
}

func (r *Remote) open(ctx context.Context, p *partner) (*source, error) {
	incarnation := p.session.Info().Life
	if r.bound.Load() == nil {
		id, err := findMethod.Call(ctx, p.session, r.name)
		if err != nil {
			return nil, err
		}
		r.bound.CompareAndSwap(nil, &binding{id, incarnation})
	}
	bound := r.bound.Load()
	if bound.incarnation != incarnation {
		return nil, errRestarted
	}
	src, err := p.open(ctx, bound.cache, bound.cache)
	if err == nil {
		r.latest.Store(src)
	}
	return src, err
}

var errRestarted = fmt.Errorf("the peer has %w", rpc.ErrRestarted)

// explain says which operation failed, and turns a lost grant into staleness.
func (r *Remote) explain(verb string, err error) error {
	const advice = "open the cache anew to use the one that has the name now"
	switch {
	case isRevoked(err):
		err = status.Errorf(status.FailedPrecondition, "the cache is stale: the peer has closed it; %s", advice)
	case errors.Is(err, rpc.ErrRestarted) && r.bound.Load() != nil:
		err = status.Errorf(status.FailedPrecondition, "the cache is stale: %w; %s", err, advice)
	}
	return status.Annotate(err, "%s cache %q of peer %q", verb, r.name, r.peer.Address())
}

// prepare checks a transfer between named caches, and against the peer's too if they are all open.
func (s *Service) prepare(d direction, parts []Part, options Options) (*Transfer, error) {
	if err := s.checkNamedParts(parts); err != nil {
		return nil, status.Annotate(err, "%s", directionNames[d])
	}
	explain := parts[0].Remote.explainers[d]
	if len(parts) > 1 {
		remotes := make([]*Remote, len(parts))
		for i := range parts {
			remotes[i] = parts[i].Remote
		}
		explain = func(err error) error {
			if blamed, found := errors.AsType[*partError](err); found {
				return remotes[blamed.index].explainers[d](err)
			}
			return remotes[0].explain(fmt.Sprintf("%s %d parts, the first with", directionNames[d], len(remotes)), err)
		}
	}
	t, err := s.newTransfer(d, parts, options, explain)
	if err != nil {
		return nil, explain(err)
	}
	open := true
	for i, p := range t.parts {
		if err := p.plan.checkLengths(); err != nil {
			return nil, explain(t.blame(i, err))
		}
		if p.source = p.remote.ready(); p.source == nil {
			open = false
		} else {
			p.grant = p.source.grant
		}
	}
	if open {
		if err := t.fit(); err != nil {
			return nil, explain(err)
		}
	}
	return t, nil
}

func (s *Service) checkNamedParts(parts []Part) error {
	if len(parts) == 0 {
		return status.Errorf(status.InvalidArgument, "the transfer has no parts")
	}
	for i := range parts {
		switch p := &parts[i]; {
		case p.Remote == nil:
			return status.Errorf(status.InvalidArgument, "part %d names no remote cache", i)
		case p.Remote.service != s || p.Remote.peer != parts[0].Remote.peer:
			return status.Errorf(status.InvalidArgument, "the remote cache of part %d is another peer's or another node's; a transfer is with one peer", i)
		case p.HeldCache != 0 || p.Select != nil:
			return status.Errorf(status.InvalidArgument, "part %d selects from a hold, but the transfer is not of one", i)
		}
	}
	return nil
}

// runNamed runs work once the transfer has its turn, and its remote caches are open.
func (t *Transfer) runNamed(work func(ctx context.Context) error) {
	first := t.parts[0].remote
	t.run(func(ctx context.Context) error {
		return first.checkRestart(ctx, t.service.withPartner(ctx, first.peer, &t.begun, func(p *partner) error {
			return t.inTurn(ctx, p, func() error {
				if err := t.openNamed(ctx, p); err != nil {
					return err
				}
				t.begun = true
				return work(ctx)
			})
		}))
	})
}

func (t *Transfer) openNamed(ctx context.Context, with *partner) error {
	for i, p := range t.parts {
		src, err := p.remote.open(ctx, with)
		if err != nil {
			return t.blame(i, err)
		}
		p.source, p.grant = src, src.grant
	}
	if t.fitted { // a Remote stays with one cache, so the layouts are the same
		return nil
	}
	return t.fit()
}

// checkRestart finds out whether a peer that has exited is back, which makes the cache stale.
func (r *Remote) checkRestart(ctx context.Context, err error) error {
	if errors.Is(err, mover.ErrExited) {
		if next := r.peer.Refresh(ctx); next != nil && next.Info().Life != r.bound.Load().incarnation {
			return errRestarted
		}
	}
	return err
}

// inTurn runs work once the transfer has a turn with a peer for each part that it moves at a time.
func (t *Transfer) inTurn(ctx context.Context, p *partner, work func() error) error {
	turns := int64(min(max(len(t.parts), 1), partsInFlight))
	if p.running.Acquire(ctx, turns) != nil {
		return status.FromContext(ctx)
	}
	defer p.running.Release(turns)
	return work()
}
