package kvcache

import (
	"cmp"
	"context"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

func (p *partner) settle(ctx context.Context, s settlement) error {
	_, err := settleMethod.Call(ctx, p.session, s)
	return err
}

// Claim returns the number of blocks in a peer's hold. From now on the hold also
// ends if this node dies.
func (s *Service) Claim(ctx context.Context, peer *rpc.Peer, key string) (blocks int, err error) {
	err = s.withHold(ctx, peer, key, func(p *partner) error {
		c, err := claimMethod.Call(ctx, p.session, key)
		blocks = len(c.part.blocks)
		return err
	})
	return blocks, explainHold("claim", peer, key, err)
}

// Decline ends a peer's hold, once this node's earlier pulls of it have ended.
func (s *Service) Decline(ctx context.Context, peer *rpc.Peer, key string) error {
	if err := awaitPulls(ctx, s.pulls.inFlight(holdName{peer, key})); err != nil {
		return explainHold("decline", peer, key, err)
	}
	return explainHold("decline", peer, key, s.withHold(ctx, peer, key, func(p *partner) error {
		_, err := declineMethod.Call(ctx, p.session, key)
		return err
	}))
}

func (s *Service) withHold(ctx context.Context, peer *rpc.Peer, key string, work func(*partner) error) error {
	if err := checkText("key", key); err != nil {
		return err
	}
	return s.withPartner(ctx, peer, nil, work)
}

func explainHold(verb string, peer *rpc.Peer, key string, err error) error {
	return status.Annotate(err, "%s hold %.100q of peer %q", verb, key, peer.Address())
}

// PullHeld starts copying the blocks of a peer's hold, which stand in for the
// request's RemoteBlocks. Success ends the hold unless it is kept, as for a pull
// of some layers. A pull that fails leaves it to be tried again.
//
// A pull that would end the hold first waits for this node's earlier pulls of it.
// If one of those fails, and has layers that this one lacks, so does this one.
func (s *Service) PullHeld(peer *rpc.Peer, key string, request Request, keep bool) (*Transfer, error) {
	explain := func(err error) error { return explainHold("pull", peer, key, err) }
	if err := checkText("key", key); err != nil {
		return nil, explain(err)
	}
	if len(request.RemoteBlocks) > 0 {
		return nil, explain(status.Errorf(status.InvalidArgument, "the request lists %d remote blocks, but the hold says which they are", len(request.RemoteBlocks)))
	}
	if request.Ranges != nil {
		return nil, explain(status.Errorf(status.InvalidArgument, "the request has byte ranges, but a hold is pulled by blocks"))
	}
	t, err := s.newTransfer(pulling, request, explain)
	if err == nil {
		err = t.admit()
	}
	if err != nil {
		return nil, explain(err)
	}
	tag, name := request.Tag, holdName{peer, key}
	var earlier []*Transfer
	if !keep {
		earlier = s.pulls.inFlight(name)
	}
	s.pulls.add(name, t)
	t.run(func(ctx context.Context) error {
		// Wait before taking a turn with the peer, since the earlier pulls may need one.
		if err := awaitPulls(ctx, earlier); err != nil {
			return err
		}
		return t.inTurn(ctx, peer, func(p *partner) error {
			c, err := claimMethod.Call(ctx, p.session, key)
			if err = cmp.Or(err, checkNoneLost(earlier, t.plan.from.layers)); err != nil {
				return err
			}
			switch err := t.readClaimed(ctx, p, c); {
			case err == nil:
				return p.settle(ctx, settlement{key, c.grant.ID, keep, tag})
			case isRevoked(err):
				return cmp.Or(p.settle(ctx, settlement{key: key, grantID: c.grant.ID, keep: true}), err) // the owner knows why
			default:
				return err
			}
		})
	})
	t.abortAfter(request.Timeout)
	return t, nil
}

func (t *Transfer) readClaimed(ctx context.Context, p *partner, c claim) error {
	src, err := p.open(ctx, c.cache, c.grant.ID)
	if err != nil {
		return err
	}
	t.plan.from.blocks, t.plan.from.highest = c.part.blocks, c.part.highest
	if err := t.fit(src.Layout); err != nil {
		return err
	}
	t.begun = true
	return t.read(ctx, src, c.grant)
}
