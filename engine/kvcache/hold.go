package kvcache

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// hold is a grant that peers find by key. Its sessions are those that claimed it.
type hold struct {
	grant
	key           string
	start, expiry time.Time
	timer         *time.Timer
	// filling is set while the host's own work may still be writing the blocks.
	filling *filling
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
	var filled *memory.Mark
	h, err := s.newHold(key, cache, blocks, lease)
	if err == nil {
		filled, err = memory.MarkStream(cache.Device(), stream)
	}
	if err == nil {
		err = s.publish(h, peer, filled)
	}
	return status.Annotate(err, "hold %.100q", key)
}

func (s *Service) newHold(key string, cache *Cache, blocks []int64, lease time.Duration) (*hold, error) {
	if err := checkText("key", key); err != nil {
		return nil, err
	}
	if lease <= 0 {
		return nil, status.Errorf(status.InvalidArgument, "the lease is %v, but must be above 0", lease)
	}
	e, err := s.entryOf(cache)
	if err != nil {
		return nil, err
	}
	if err := checkListLength(blocks); err != nil {
		return nil, err
	}
	part, err := newSide("held", blocks, Layers{}, make([]int32, len(blocks)))
	if err != nil {
		return nil, err
	}
	now := time.Now()
	return &hold{grant: grant{entry: e, part: part}, key: key, start: now, expiry: now.Add(lease)}, part.checkFits("held", cache.layout)
}

func (s *Service) publish(h *hold, peer *rpc.Peer, filled *memory.Mark) error {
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
	if err := s.issue(&h.grant); err != nil {
		return err
	}
	s.holds[h.key] = h
	if filled != nil {
		s.awaitFilled(h, filled)
	}
	h.timer = time.AfterFunc(time.Until(h.expiry), func() {
		defer status.Recover(s.logFailure("end a hold"))
		s.mu.Lock()
		defer s.mu.Unlock()
		s.release(h, Expired, "", nil)
	})
	return nil
}

// addClaimant needs the lock.
func (s *Service) addClaimant(h *hold, session *rpc.Session) error {
	// The partner is what notices the end of the session.
	_, err := s.partnerOf(session)
	if err == nil && !slices.Contains(h.sessions, session) {
		h.sessions = append(h.sessions, session)
	}
	return err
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
	s.revoke(&h.grant)
	s.ended.add(&endedHold{h.key, h.ID, reason})
	s.draining[h.key] = h
	s.endFilling(h, reason.err())

	announce := func() {
		s.mu.Lock()
		delete(s.draining, h.key)
		s.meters.released[reason].Add(1)
		s.meters.held.Since(h.start)
		s.events.Put(Event{Kind: Released, Cache: h.entry.name, Peer: peer, Key: h.key, Reason: reason})
		s.drained.Broadcast()
		s.mu.Unlock()
		if answer != nil {
			answer()
		}
	}
	s.mu.Later(func() {
		if h.gate.TryClose() {
			announce()
			return
		}
		// This may be a connection's reader, which must not wait.
		s.inBackground("end a hold", func() {
			h.gate.Close()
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

// settledHold is liveHold, but first waits for a hold with that key which is draining.
// So the events of one key come in order. It returns nil if there is no hold.
func (s *Service) settledHold(key string) *hold {
	for {
		if h, _ := s.liveHold(key); s.draining[key] == nil {
			return h
		}
		s.awaitDrained(s.draining[key])
	}
}

// countHolds needs the lock. A hold counts until its Released event.
func (s *Service) countHolds() int { return len(s.holds) + len(s.draining) }

// abandonHolds needs the lock.
func (s *Service) abandonHolds(session *rpc.Session) {
	for _, h := range s.holds {
		if at := slices.Index(h.sessions, session); at >= 0 {
			if h.sessions = slices.Delete(h.sessions, at, at+1); len(h.sessions) == 0 {
				s.release(h, PeerDied, peerName(session), nil)
			}
		}
	}
}

// liveHold needs the lock. It does not rely on the timer being punctual.
func (s *Service) liveHold(key string) (*hold, error) {
	if h := s.holds[key]; h != nil {
		if time.Now().Before(h.expiry) {
			return h, nil
		}
		s.release(h, Expired, "", nil)
	}
	if ended := s.ended.byKey[key]; ended != nil {
		return nil, ended.reason.err()
	}
	return nil, status.Errorf(status.NotFound, "the peer has no hold with that key: it was never made, or expired or ended long ago")
}

func (s *Service) serveClaim(in *rpc.Incoming, key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(key)
	if err == nil {
		err = s.addClaimant(h, in.Session)
	}
	if err == nil {
		s.answerClaim(h, in)
	}
	return err
}

// serveSettle decides a pull's race with the end of its hold.
func (s *Service) serveSettle(in *rpc.Incoming, pull settlement) error {
	answer := func() { settleMethod.Answer(in, call.None{}) }
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(pull.key)
	if ended := s.ended.byID[pull.grantID]; ended != nil {
		return ended.reason.err()
	}
	if err != nil || h.ID != pull.grantID {
		return status.Errorf(status.Aborted, "the hold expired or ended long ago")
	}
	if err := s.announce(Read, h.entry, in.Session, pull.tag); err != nil {
		return err
	}
	if pull.keep {
		s.mu.Later(answer)
	} else {
		s.release(h, Pulled, peerName(in.Session), answer)
	}
	return nil
}

func (s *Service) serveDecline(in *rpc.Incoming, key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(key)
	if err == nil {
		s.release(h, Declined, peerName(in.Session), func() { declineMethod.Answer(in, call.None{}) })
	}
	return err
}
