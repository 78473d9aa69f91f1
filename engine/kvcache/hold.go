package kvcache

import (
	"context"
	"slices"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

// Reason says why a hold ended.
type Reason uint8

// The reasons.
const (
	Pulled Reason = iota + 1
	Declined
	Expired
	// PeerDied says that every peer that had claimed the hold is gone.
	PeerDied
	// Withdrawn says that the owner ended the hold, or closed its cache.
	Withdrawn
)

var reasonNames = [...]string{"", "pulled", "declined", "expired", "peer_died", "withdrawn"}

// String returns a name such as "expired".
func (r Reason) String() string { return reasonNames[r] }

// err is what a peer hears that comes for a hold which has ended.
func (r Reason) err() error {
	return status.Errorf(status.Aborted, "the hold %s", [...]string{
		Pulled: "was pulled already", Declined: "was declined", Expired: "expired",
		PeerDied: "ended when the peer that had claimed it was lost", Withdrawn: "was withdrawn by its owner",
	}[r])
}

// hold is a grant that peers find by key. Its sessions are those that claimed it.
type hold struct {
	grant
	key           string
	start, expiry time.Time
	timer         *time.Timer
}

// endedHolds remembers why the latest holds ended.
type endedHolds struct {
	byKey map[string]*endedHold
	byID  map[uint64]*endedHold
	order []*endedHold
}

type endedHold struct {
	key    string
	id     uint64
	reason Reason
}

const rememberedHolds = 4096

func (e *endedHolds) add(h *endedHold) {
	if e.byKey == nil {
		e.byKey, e.byID = map[string]*endedHold{}, map[uint64]*endedHold{}
	}
	if len(e.order) == rememberedHolds {
		oldest := e.order[0]
		e.order = e.order[1:]
		delete(e.byID, oldest.id)
		if e.byKey[oldest.key] == oldest {
			delete(e.byKey, oldest.key)
		}
	}
	e.byKey[h.key], e.byID[h.id], e.order = h, h, append(e.order, h)
}

// Hold publishes blocks under a key until a peer pulls or declines them, or the
// lease runs out. Exactly one Released event follows. If peer is not nil, it
// counts as having claimed the hold.
func (s *Service) Hold(key string, cache *Cache, blocks []int64, lease time.Duration, peer *rpc.Peer) error {
	h, err := s.newHold(key, cache, blocks, lease)
	if err == nil {
		err = s.publish(h, peer)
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

func (s *Service) publish(h *hold, peer *rpc.Peer) error {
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
	if _, err := s.liveHold(h.key); err == nil {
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
	h.timer = time.AfterFunc(time.Until(h.expiry), func() {
		defer status.Recover(func(err error) { s.hub.Log().Error("could not end a hold", "error", err) })
		s.mu.Lock()
		defer s.mu.Unlock()
		s.release(h, Expired, "")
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

// Withdraw ends a hold early, and reports whether it still stood.
func (s *Service) Withdraw(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(key)
	if err == nil {
		s.release(h, Withdrawn, "")
	}
	return err == nil
}

// release needs the lock, and may be repeated.
func (s *Service) release(h *hold, reason Reason, peer string) {
	if s.holds[h.key] != h {
		return
	}
	delete(s.holds, h.key)
	h.timer.Stop()
	s.revoke(&h.grant)
	s.ended.add(&endedHold{h.key, h.id, reason})
	s.meters.released[reason].Add(1)
	s.meters.held.Since(h.start)
	s.events.Put(Event{Kind: Released, Cache: h.entry.name, Peer: peer, Key: h.key, Reason: reason})
}

// abandonHolds needs the lock.
func (s *Service) abandonHolds(session *rpc.Session) {
	for _, h := range s.holds {
		if at := slices.Index(h.sessions, session); at >= 0 {
			if h.sessions = slices.Delete(h.sessions, at, at+1); len(h.sessions) == 0 {
				s.release(h, PeerDied, peerName(session))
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
		s.release(h, Expired, "")
	}
	if ended := s.ended.byKey[key]; ended != nil {
		return nil, ended.reason.err()
	}
	return nil, status.Errorf(status.NotFound, "the peer has no hold with that key: it was never made, or expired or ended long ago")
}

func (s *Service) serveClaim(from *rpc.Session, body []byte) (rpc.Message, error) {
	s.mu.Lock()
	h, err := s.liveHold(string(body))
	if err == nil {
		err = s.addClaimant(h, from)
	}
	s.mu.Unlock()
	if err != nil {
		return rpc.Message{}, err
	}
	var w wire.Writer
	w.U64(h.entry.grant.id)
	h.write(&w)
	h.part.write(&w)
	return rpc.Message{Body: w}, nil
}

// serveSettle decides a pull's race with the end of its hold.
func (s *Service) serveSettle(from *rpc.Session, body []byte) (rpc.Message, error) {
	r := wire.NewReader(body)
	key, id, keep, tag := r.Text(), r.U64(), r.Bool(), r.Text()
	if err := r.Finish(); err != nil {
		return rpc.Message{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(key)
	if ended := s.ended.byID[id]; ended != nil {
		return rpc.Message{}, ended.reason.err()
	}
	if err != nil || h.id != id {
		return rpc.Message{}, status.Errorf(status.Aborted, "the hold expired or ended long ago")
	}
	if err := s.announce(Read, h.entry, from, tag); err != nil {
		return rpc.Message{}, err
	}
	if !keep {
		s.release(h, Pulled, peerName(from))
	}
	return rpc.Message{}, nil
}

func (s *Service) serveDecline(from *rpc.Session, body []byte) (rpc.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(string(body))
	if err == nil {
		s.release(h, Declined, peerName(from))
	}
	return rpc.Message{}, err
}
