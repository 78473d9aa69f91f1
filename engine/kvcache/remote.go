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

// prepare checks a transfer, against the remote cache too if that is open. The
// source is nil if it is not.
func (r *Remote) prepare(d direction, request Request) (*Transfer, *source, error) {
	explain := r.explainers[d]
	t, err := r.service.newTransfer(d, request, explain)
	if err == nil {
		err = t.plan.checkLengths()
	}
	src := r.ready()
	if err == nil && src != nil {
		err = t.fitRemote(src)
	}
	if err != nil {
		return nil, nil, explain(err)
	}
	return t, src, nil
}

func (t *Transfer) fitRemote(src *source) error {
	if t.direction == pushing && src.ReadOnly {
		return errReadOnly
	}
	return t.fit(src.Layout)
}

// run runs work once the remote cache is open and the transfer has its turn.
func (r *Remote) run(t *Transfer, work func(ctx context.Context, src *source) error) {
	t.run(func(ctx context.Context) error {
		err := t.inTurn(ctx, r.peer, func(p *partner) error {
			src, err := r.open(ctx, p)
			if err == nil {
				err = t.fitRemote(src)
			}
			if err != nil {
				return err
			}
			t.begun = true
			return work(ctx, src)
		})
		return r.checkRestart(ctx, err)
	})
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

// inTurn runs work once the transfer has its turn with a peer.
func (t *Transfer) inTurn(ctx context.Context, peer *rpc.Peer, work func(*partner) error) error {
	return t.entry.service.withPartner(ctx, peer, &t.begun, func(p *partner) error {
		if p.running.Acquire(ctx, 1) != nil {
			return status.FromContext(ctx)
		}
		defer p.running.Release(1)
		return work(p)
	})
}
