package kvcache

import (
	"cmp"
	"context"
	"slices"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

// PullHeld starts copying the blocks of a peer's hold, which stand in for the
// request's RemoteBlocks. Success ends the hold unless it is kept, as for a pull
// of some layers. A pull that fails leaves it to be tried again.
//
// A pull that would end the hold first waits for this node's earlier pulls of it.
// If one of those fails, and has anything that this one lacks, so does this one.
func (s *Service) PullHeld(peer *rpc.Peer, key string, request Request, keep bool) (*Transfer, error) {
	options := request.options()
	options.Keep = keep
	return s.PullHeldParts(peer, key, []Part{request.part(nil)}, options)
}

// PullHeldParts is PullHeld for any of a hold's caches, blocks and slices. With no parts it reads nothing.
func (s *Service) PullHeldParts(peer *rpc.Peer, key string, parts []Part, options Options) (*Transfer, error) {
	explain := func(err error) error { return explainHold("pull", peer, key, err) }
	if err := cmp.Or(checkText("key", key), checkReaders(options.Readers), checkHeldParts(parts)); err != nil {
		return nil, explain(err)
	}
	t, err := s.newTransfer(pulling, parts, options, explain)
	if err == nil {
		err = t.admit()
	}
	if err != nil {
		return nil, explain(err)
	}
	name := holdName{peer, key}
	var earlier []*Transfer
	if !options.Keep {
		earlier = s.pulls.inFlight(name)
	}
	s.pulls.add(name, t)
	t.run(func(ctx context.Context) error {
		// Wait before taking a turn with the peer, since the earlier pulls may need one.
		if err := awaitPulls(ctx, earlier); err != nil {
			return err
		}
		return s.withPartner(ctx, peer, &t.begun, func(p *partner) error { return t.pullHeld(ctx, p, key, options, earlier) })
	})
	t.abortAfter(options.Timeout)
	return t, nil
}

func checkHeldParts(parts []Part) error {
	for i := range parts {
		switch p := &parts[i]; {
		case len(p.RemoteBlocks) > 0:
			return status.Errorf(status.InvalidArgument, "the request lists %d remote blocks, but the hold says which they are", len(p.RemoteBlocks))
		case p.Ranges != nil:
			return status.Errorf(status.InvalidArgument, "the request has byte ranges, but a hold is pulled by blocks")
		case p.Remote != nil:
			return status.Errorf(status.InvalidArgument, "the request names a remote cache, but the hold says which it is")
		case p.Select != nil && len(p.Select) != len(p.LocalBlocks):
			return status.Errorf(status.InvalidArgument, "%d blocks are selected, but the destination list has %d", len(p.Select), len(p.LocalBlocks))
		}
	}
	return nil
}

func (t *Transfer) pullHeld(ctx context.Context, p *partner, key string, options Options, earlier []*Transfer) error {
	if options.Readers > 1 {
		if err := p.session.Require(rpc.FeatureSharedHolds, "a hold with several readers"); err != nil {
			return err
		}
	}
	t.awaitingHold.Store(options.Early)
	claims, err := p.claim(ctx, key, options.Early)
	t.awaitingHold.Store(false)
	if err = cmp.Or(err, t.checkNoneLost(earlier, len(claims))); err != nil {
		return err
	}
	settle := func(s settlement) error {
		s.key, s.grantID = key, claims[0].grant.ID
		_, err := settleMethod.Call(ctx, p.session, s)
		return err
	}
	return t.inTurn(ctx, p, func() error {
		switch err := t.readClaimed(ctx, p, claims); {
		case err == nil:
			return settle(settlement{keep: options.Keep, tag: options.Tag, readers: options.Readers})
		case isRevoked(err):
			return cmp.Or(settle(settlement{keep: true}), err) // the owner knows why
		default:
			return err
		}
	})
}

func (t *Transfer) readClaimed(ctx context.Context, from *partner, claims []claim) error {
	matched, err := t.match(claims)
	if err != nil {
		return err
	}
	for i, p := range t.parts {
		if p.source, err = from.open(ctx, matched[i].cache, matched[i].grant.ID); err != nil {
			return err
		}
	}
	t.begun = true // a selection turns into blocks only once
	for i, p := range t.parts {
		if err := p.takeClaim(matched[i]); err != nil {
			return t.blame(i, err)
		}
	}
	if err := t.fit(); err != nil {
		return err
	}
	return t.read(ctx)
}

// match returns the held cache that each part reads.
func (t *Transfer) match(claims []claim) ([]*claim, error) {
	named := func(p *part) int {
		return slices.IndexFunc(claims, func(c claim) bool { return c.name != "" && c.name == p.entry.name })
	}
	byName := !slices.ContainsFunc(t.parts, func(p *part) bool { return p.heldCache == 0 && named(p) < 0 })
	matched := make([]*claim, len(t.parts))
	for i, p := range t.parts {
		switch {
		case p.heldCache < 0 || p.heldCache > len(claims):
			return nil, t.blame(i, status.Errorf(status.OutOfRange, "the hold has only %d caches", len(claims)))
		case p.heldCache > 0:
			matched[i] = &claims[p.heldCache-1]
		case len(claims) == 1:
			matched[i] = &claims[0]
		case byName:
			matched[i] = &claims[named(p)]
		case len(t.parts) == len(claims) && (named(p) < 0 || named(p) == i):
			matched[i] = &claims[i]
		default:
			return nil, t.blame(i, status.Errorf(status.InvalidArgument,
				"the hold has %d caches, and the pull does not say which to read; give the local caches their names, list them all in the hold's order, or give the index", len(claims)))
		}
	}
	return matched, nil
}

func (p *part) takeClaim(c *claim) error {
	from := &p.plan.from
	if p.grant = c.grant; !p.selects {
		from.blocks, from.highest = c.part.blocks, c.part.highest
		return nil
	}
	if len(from.blocks) > 0 && int(from.highest) >= len(c.part.blocks) {
		return status.Errorf(status.OutOfRange, "position %d is selected, but the hold has %d blocks", from.highest, len(c.part.blocks))
	}
	from.highest = 0
	for i, position := range from.blocks {
		from.blocks[i] = c.part.blocks[position]
		from.highest = max(from.highest, from.blocks[i])
	}
	return nil
}
