package kvcache

import (
	"context"
	"slices"
	"time"

	"podlink/engine/internal/call"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// This is the owner's part in what readers do with a hold. All but the handlers need the lock.

// MaxReaders is the most readers that may share a hold.
const MaxReaders = 1 << 16

func checkReaders(readers int) error {
	if readers < 0 || readers > MaxReaders {
		return status.Errorf(status.InvalidArgument, "a hold has 1 to %d readers, not %d", MaxReaders, readers)
	}
	return nil
}

// tally counts the readers that are done with a hold.
type tally struct {
	expected, finished int
	declined           bool
}

// count takes the largest number of readers that any has given, so that none loses the blocks early.
func (t *tally) count(readers int, declined bool) {
	t.expected, t.finished, t.declined = max(t.expected, readers), t.finished+1, t.declined || declined
}

func (t *tally) complete() bool { return t.finished >= max(t.expected, 1) }

// claimant is a claim that is yet to be answered.
type claimant struct {
	*rpc.Incoming
	// single is set for a peer that takes a hold of only one cache.
	single bool
}

func (s *Service) serveClaim(in *rpc.Incoming, key string) error {
	return s.takeClaim(claimant{in, true}, claimRequest{key: key})
}

func (s *Service) serveClaimAll(in *rpc.Incoming, request claimRequest) error {
	return s.takeClaim(claimant{in, false}, request)
}

func (s *Service) takeClaim(c claimant, request claimRequest) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	h, err := s.liveHold(request.key)
	switch {
	case request.wait && status.CodeOf(err) == status.NotFound:
		s.awaitHold(c, request.key)
		return nil
	case err != nil:
		return err
	}
	return s.grantClaim(h, c)
}

func (s *Service) grantClaim(h *hold, c claimant) error {
	if c.single && len(h.grants) > 1 {
		return status.Errorf(status.Unimplemented, "the hold has %d caches, and the reader runs an older release of podlink, which takes only one; upgrade it", len(h.grants))
	}
	err := s.addClaimant(h, c.Session)
	if err == nil {
		s.answerClaim(h, c)
	}
	return err
}

// awaitHold keeps a claim that has come before its hold, for as long as its caller waits.
func (s *Service) awaitHold(c claimant, key string) {
	s.awaited[key] = append(s.awaited[key], c)
	context.AfterFunc(c.Context(), func() {
		defer status.Recover(c.Fail)
		s.mu.Lock()
		if s.awaited[key] = slices.DeleteFunc(s.awaited[key], func(other claimant) bool { return other == c }); len(s.awaited[key]) == 0 {
			delete(s.awaited, key)
		}
		s.mu.Unlock()
		c.Fail(status.FromContext(c.Context()))
	})
}

// answerAwaited answers the claims that have waited for a key, which is now held or declined.
func (s *Service) answerAwaited(key string) {
	for _, c := range s.awaited[key] {
		h, err := s.liveHold(key)
		if err == nil && c.Context().Err() == nil {
			err = s.grantClaim(h, c)
		}
		if err != nil {
			s.mu.Later(func() { c.Fail(err) })
		}
	}
	delete(s.awaited, key)
}

func (s *Service) addClaimant(h *hold, session *rpc.Session) error {
	// The partner is what notices the end of the session.
	if _, err := s.partnerOf(session); err != nil {
		return err
	}
	h.reading = withSession(h.reading, session)
	for _, g := range h.grants {
		g.sessions = withSession(g.sessions, session)
	}
	return nil
}

func withSession(list []*rpc.Session, session *rpc.Session) []*rpc.Session {
	if slices.Contains(list, session) {
		return list
	}
	return append(list, session)
}

func withoutSession(list []*rpc.Session, session *rpc.Session) []*rpc.Session {
	return slices.DeleteFunc(list, func(other *rpc.Session) bool { return other == session })
}

// abandonHolds ends the holds whose last unfinished reader is gone.
func (s *Service) abandonHolds(session *rpc.Session) {
	for _, h := range s.holds {
		for _, g := range h.grants {
			g.sessions = withoutSession(g.sessions, session)
		}
		if slices.Contains(h.reading, session) {
			if h.reading = withoutSession(h.reading, session); len(h.reading) == 0 {
				s.release(h, PeerDied, peerName(session), nil)
			}
		}
	}
}

// finishReader counts a reader as done, and ends the hold after the last. Then answer runs.
func (s *Service) finishReader(h *hold, from *rpc.Session, readers int, declined bool, answer func()) {
	h.reading = withoutSession(h.reading, from)
	switch h.tally.count(readers, declined); {
	case !h.tally.complete():
		s.mu.Later(answer)
	case h.tally.declined:
		s.release(h, Declined, peerName(from), answer)
	default:
		s.release(h, Pulled, peerName(from), answer)
	}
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
	if err != nil || h.id() != pull.grantID {
		return status.Errorf(status.Aborted, "the hold expired or ended long ago")
	}
	if err := s.announce(Read, h.grants[0].entry, in.Session, pull.tag); err != nil {
		return err
	}
	if pull.keep {
		s.mu.Later(answer)
	} else {
		s.finishReader(h, in.Session, pull.readers, false, answer)
	}
	return nil
}

func (s *Service) serveDecline(in *rpc.Incoming, r refusal) error {
	answer := func() { declineMethod.Answer(in, call.None{}) }
	s.mu.Lock()
	defer s.mu.Unlock()
	switch h, err := s.liveHold(r.key); {
	case err == nil:
		s.finishReader(h, in.Session, r.readers, true, answer)
	case r.remember && status.CodeOf(err) == status.NotFound:
		if s.ended.declineEarly(r, peerName(in.Session)) {
			s.answerAwaited(r.key)
		}
		s.mu.Later(answer)
	default:
		return err
	}
	return nil
}

func (s *Service) serveRenew(_ *rpc.Session, r renewal) (call.None, error) {
	expiry := time.Now().Add(r.lease)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range r.keys {
		if h := s.unexpired(key); h != nil && expiry.After(h.expiry) {
			h.expiry = expiry // its timer looks again when it fires
		}
	}
	return call.None{}, nil
}
