package kvcache

import (
	"cmp"
	"context"
	"slices"
	"time"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// hold is a grant for each of some caches, which peers find by key.
type hold struct {
	key           string
	grants        []*grant
	start, expiry time.Time
	timer         *time.Timer
	// filling is set while the host's own work may still be writing the blocks.
	filling *filling
	// reading has the peers that have claimed the hold, and are not done with it.
	reading []*rpc.Session
	tally   tally
}

func (h *hold) id() uint64 { return h.grants[0].ID }

func (h *hold) has(e *entry) bool {
	return slices.ContainsFunc(h.grants, func(g *grant) bool { return g.entry == e })
}

// Held is the blocks of one cache in a hold.
type Held struct {
	Cache  *Cache
	Blocks []int64
}

// Hold publishes blocks under a key until a peer pulls or declines them, or the
// lease runs out. Exactly one Released event follows. If peer is not nil, it
// counts as having claimed the hold.
func (s *Service) Hold(key string, cache *Cache, blocks []int64, lease time.Duration, peer *rpc.Peer) error {
	return s.HoldAfter(0, key, cache, blocks, lease, peer)
}

// HoldAfter is Hold for a cache on a device, where Hold uses the default stream. It does
// not wait, but peers' claims and pulls do, for the work that is on the stream now.
func (s *Service) HoldAfter(stream memory.DeviceStream, key string, cache *Cache, blocks []int64, lease time.Duration, peer *rpc.Peer) error {
	return s.HoldAll(stream, key, []Held{{cache, blocks}}, lease, peer)
}

// HoldAll is HoldAfter for blocks of several caches, with one Released event, which names the first.
func (s *Service) HoldAll(stream memory.DeviceStream, key string, held []Held, lease time.Duration, peer *rpc.Peer) error {
	var filled marks
	h, err := s.newHold(key, held, lease)
	if err == nil {
		filled, err = markStream(len(held), func(i int) *Cache { return held[i].Cache }, stream)
	}
	if err == nil {
		err = s.publish(h, peer, filled)
	}
	return status.Annotate(err, "hold %.100q", key)
}

func checkLease(lease time.Duration) error {
	if lease <= 0 {
		return status.Errorf(status.InvalidArgument, "the lease is %v, but must be above 0", lease)
	}
	return nil
}

func (s *Service) newHold(key string, held []Held, lease time.Duration) (*hold, error) {
	if err := cmp.Or(checkText("key", key), checkLease(lease)); err != nil {
		return nil, err
	}
	if len(held) == 0 || len(held) > MaxParts {
		return nil, status.Errorf(status.InvalidArgument, "a hold has 1 to %d caches, not %d", MaxParts, len(held))
	}
	now, blocks := time.Now(), 0
	h := &hold{key: key, start: now, expiry: now.Add(lease)}
	for i, each := range held {
		// The lists travel in one claim.
		if blocks += len(each.Blocks); blocks > MaxListBlocks {
			return nil, status.Errorf(status.ResourceExhausted, "the hold has %d blocks or more, but the limit is %d", blocks, MaxListBlocks)
		}
		g, err := s.newHeldGrant(each)
		if err != nil && len(held) > 1 {
			err = status.Annotate(err, "cache %d", i)
		}
		if err != nil {
			return nil, err
		}
		h.grants = append(h.grants, g)
	}
	return h, nil
}

func (s *Service) newHeldGrant(held Held) (*grant, error) {
	e, err := s.entryOf(held.Cache)
	if err != nil {
		return nil, err
	}
	part, err := newSide("held", held.Blocks, Layers{}, make([]int32, len(held.Blocks)))
	if err != nil {
		return nil, err
	}
	return &grant{entry: e, part: part}, part.checkFits("held", e.cache.layout)
}

func (s *Service) publish(h *hold, peer *rpc.Peer, filled marks) error {
	var session *rpc.Session
	if peer != nil {
		if session = peer.Refresh(context.Background()); session == nil {
			return status.Errorf(status.Unavailable, "peer %q is lost", peer.Address())
		}
		if err := s.checkOwn(session); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.settledHold(h.key) != nil {
		return status.Errorf(status.AlreadyExists, "this node has a hold with that key")
	}
	if err := s.checkEventRoom(); err != nil {
		return err
	}
	if session != nil {
		if err := s.addClaimant(h, session); err != nil {
			return err
		}
	}
	for _, g := range h.grants {
		if err := s.issue(g); err != nil {
			s.revokeAll(h)
			return err
		}
	}
	s.holds[h.key] = h
	if filled != nil {
		s.awaitFilled(h, filled)
	}
	h.timer = time.AfterFunc(time.Until(h.expiry), func() {
		defer status.Recover(s.logFailure("end a hold"))
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.unexpired(h.key) == h { // it has been renewed
			h.timer.Reset(time.Until(h.expiry))
		}
	})
	if early := s.ended.takeEarly(h.key); early != nil {
		if h.tally = early.tally; h.tally.complete() {
			s.release(h, Declined, early.peer, nil)
		}
	}
	s.answerAwaited(h.key)
	return nil
}

// revokeAll needs the lock.
func (s *Service) revokeAll(h *hold) {
	for _, g := range h.grants {
		s.revoke(g)
	}
}

// Withdraw ends a hold early, and reports whether it was still valid. Either way its
// blocks are free when Withdraw returns.
func (s *Service) Withdraw(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.settledHold(key)
	if h != nil {
		s.release(h, Withdrawn, "", nil)
		s.awaitDrained(h)
	}
	return h != nil
}

// release needs the lock, and may be repeated. It ends a hold at once for its peers.
// The owner hears of it when this node has stopped reading the blocks, which may take
// as long as a device's copy. Then answer runs, unless it is nil.
func (s *Service) release(h *hold, reason Reason, peer string, answer func()) {
	if s.holds[h.key] != h {
		return
	}
	delete(s.holds, h.key)
	h.timer.Stop()
	s.revokeAll(h)
	s.ended.add(&endedHold{key: h.key, id: h.id(), reason: reason})
	s.draining[h.key] = h
	s.endFilling(h, reason.err())

	announce := func() {
		s.mu.Lock()
		delete(s.draining, h.key)
		s.meters.released[reason].Add(1)
		s.meters.held.Since(h.start)
		s.events.Put(Event{Kind: Released, Cache: h.grants[0].entry.name, Peer: peer, Key: h.key, Reason: reason})
		s.drained.Broadcast()
		s.mu.Unlock()
		if answer != nil {
			answer()
		}
	}
	s.mu.Later(func() {
		if !slices.ContainsFunc(h.grants, func(g *grant) bool { return !g.gate.TryClose() }) {
			announce()
			return
		}
		// This may be a connection's reader, which must not wait.
		s.inBackground("end a hold", func() {
			for _, g := range h.grants {
				g.gate.Close()
			}
			announce()
		})
	})
}

// awaitDrained needs the lock, and gives it up while it waits for a hold's Released event.
func (s *Service) awaitDrained(h *hold) {
	for s.draining[h.key] == h {
		s.drained.Wait(context.Background(), &s.mu)
	}
}

// settledHold is unexpired, but first waits for a hold with that key which is draining.
// So the events of one key come in order. It returns nil if there is no hold.
func (s *Service) settledHold(key string) *hold {
	for {
		if h := s.unexpired(key); s.draining[key] == nil {
			return h
		}
		s.awaitDrained(s.draining[key])
	}
}

// countHolds needs the lock. A hold counts until its Released event.
func (s *Service) countHolds() int { return len(s.holds) + len(s.draining) }

// unexpired needs the lock. It does not rely on the timer being punctual.
func (s *Service) unexpired(key string) *hold {
	h := s.holds[key]
	if h != nil && !time.Now().Before(h.expiry) {
		s.release(h, Expired, "", nil)
		return nil
	}
	return h
}

// liveHold is unexpired that says why there is none. NOT_FOUND means that it may be yet to come.
func (s *Service) liveHold(key string) (*hold, error) {
	if h := s.unexpired(key); h != nil {
		return h, nil
	}
	if ended := s.ended.byKey[key]; ended != nil && (ended.early == nil || ended.early.complete()) {
		return nil, ended.reason.err()
	}
	return nil, status.Errorf(status.NotFound, "the peer has no hold with that key: it was never made, or expired or ended long ago")
}
