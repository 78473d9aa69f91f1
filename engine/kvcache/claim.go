package kvcache

import (
	"context"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// This is a reader's part in claiming and declining a hold. readers.go has the owner's.

// claim returns the hold's caches.
func (p *partner) claim(ctx context.Context, key string, wait bool) ([]claim, error) {
	turns := p.running
	if wait {
		turns = p.waiting
	}
	if turns.Acquire(ctx, 1) != nil {
		return nil, status.FromContext(ctx)
	}
	defer turns.Release(1)
	if wait || p.session.Has(rpc.FeatureSharedHolds) {
		return claimAllMethod.Call(ctx, p.session, claimRequest{key, wait})
	}
	c, err := claimMethod.Call(ctx, p.session, key)
	return []claim{c}, err
}

// Claim returns the number of blocks in a peer's hold, in all its caches. From now on the hold
// also ends if this node dies.
func (s *Service) Claim(ctx context.Context, peer *rpc.Peer, key string) (blocks int, err error) {
	counts, err := s.countHeld(ctx, peer, key, false)
	for _, n := range counts {
		blocks += n
	}
	return blocks, explainHold("claim", peer, key, err)
}

func (s *Service) countHeld(ctx context.Context, peer *rpc.Peer, key string, wait bool) (counts []int, err error) {
	err = s.withHold(ctx, peer, key, func(p *partner) error {
		claims, err := p.claim(ctx, key, wait)
		if err != nil {
			return err
		}
		for _, c := range claims {
			counts = append(counts, len(c.part.blocks))
		}
		return nil
	})
	return counts, err
}

// Decline ends a peer's hold, once this node's earlier pulls of it have ended.
func (s *Service) Decline(ctx context.Context, peer *rpc.Peer, key string) error {
	return explainHold("decline", peer, key, s.decline(ctx, peer, refusal{key: key}, s.pulls.inFlight(holdName{peer, key})))
}

func (s *Service) decline(ctx context.Context, peer *rpc.Peer, r refusal, earlier []*Transfer) error {
	if err := awaitPulls(ctx, earlier); err != nil {
		return err
	}
	return s.withHold(ctx, peer, r.key, func(p *partner) (err error) {
		if r.readers > 1 || r.remember {
			_, err = declineSharedMethod.Call(ctx, p.session, r)
		} else {
			_, err = declineMethod.Call(ctx, p.session, r.key)
		}
		return err
	})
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
