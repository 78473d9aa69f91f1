package kvcache

import (
	"context"
	"slices"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// An errand is a Transfer that moves no bytes: linking, claiming, declining or renewing. So one
// set of calls waits for, polls and cancels them all. With a timeout of 0 or less it has none.

func (s *Service) startErrand(timeout time.Duration, explain func(error) error, work func(context.Context, *Transfer) error) (*Transfer, error) {
	t := &Transfer{service: s, direction: errand, explain: explain}
	if err := t.admit(); err != nil {
		return nil, explain(err)
	}
	t.run(func(ctx context.Context) error {
		if timeout > 0 { // not abortAfter, since the work's own error says more
			var stop context.CancelFunc
			ctx, stop = context.WithTimeout(ctx, timeout)
			defer stop()
		}
		return work(ctx, t)
	})
	return t, nil
}

// StartLink starts linking to the node at an address, and tries until the timeout. Transfer.Peer
// has the result.
func (s *Service) StartLink(address string, timeout time.Duration) (*Transfer, error) {
	return s.startErrand(timeout, func(err error) error { return status.Annotate(err, "start a link") }, func(ctx context.Context, t *Transfer) error {
		session, err := s.hub.Connect(ctx, address)
		if err == nil {
			t.linked = session.Peer()
			t.linked.Release() // nobody may ever ask for it, and the link stays up
		}
		return err
	})
}

// Peer waits for the end of StartLink, and returns the peer. Release that, as one from Node.Link.
func (t *Transfer) Peer() (*rpc.Peer, error) {
	switch err := t.Err(); {
	case err != nil:
		return nil, err
	case t.linked == nil:
		return nil, status.Errorf(status.InvalidArgument, "the transfer did not start a link")
	case !t.linked.Retain():
		return nil, status.Errorf(status.Unavailable, "peer %q was linked, but has been lost since; link again", t.linked.Address())
	}
	return t.linked, nil
}

// StartClaim is Claim that does not wait. Transfer.HeldBlocks has the result. Of the options it
// takes Timeout and Early.
func (s *Service) StartClaim(peer *rpc.Peer, key string, options Options) (*Transfer, error) {
	explain := func(err error) error { return explainHold("claim", peer, key, err) }
	return s.startErrand(options.Timeout, explain, func(ctx context.Context, t *Transfer) (err error) {
		t.heldBlocks, err = s.countHeld(ctx, peer, key, options.Early)
		return err
	})
}

// HeldBlocks waits for the end of StartClaim, and returns the number of blocks in each of the hold's caches.
func (t *Transfer) HeldBlocks() ([]int, error) {
	if err := t.Err(); err != nil {
		return nil, err
	}
	if t.heldBlocks == nil {
		return nil, status.Errorf(status.InvalidArgument, "the transfer did not start a claim")
	}
	return slices.Clone(t.heldBlocks), nil
}

// StartDecline is Decline that does not wait. Of the options it takes Timeout and Readers, and
// with Early the owner remembers to decline a key that it does not hold yet.
func (s *Service) StartDecline(peer *rpc.Peer, key string, options Options) (*Transfer, error) {
	explain := func(err error) error { return explainHold("decline", peer, key, err) }
	if err := checkReaders(options.Readers); err != nil {
		return nil, explain(err)
	}
	earlier := s.pulls.inFlight(holdName{peer, key})
	return s.startErrand(options.Timeout, explain, func(ctx context.Context, _ *Transfer) error {
		return s.decline(ctx, peer, refusal{key, options.Readers, options.Early}, earlier)
	})
}

// Renew starts to make a peer's holds last for at least the lease from now. Keys that it does not
// hold are skipped, since a renewal may come before a hold or after it.
func (s *Service) Renew(peer *rpc.Peer, keys []string, lease, timeout time.Duration) (*Transfer, error) {
	explain := func(err error) error { return status.Annotate(err, "renew holds of peer %q", peer.Address()) }
	request := renewal{slices.Clone(keys), lease}
	if err := request.check(); err != nil {
		return nil, explain(err)
	}
	return s.startErrand(timeout, explain, func(ctx context.Context, _ *Transfer) error {
		return s.withPartner(ctx, peer, nil, func(p *partner) error {
			_, err := renewMethod.Call(ctx, p.session, request)
			return err
		})
	})
}
