package kvcache

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/mover"
	"podlink/engine/internal/timers"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// maxRunning is the most transfers that run with one peer. Later ones wait
// their turn, which keeps the calls of all of them below rpc.MaxCalls.
const maxRunning = 1024

// partner is what a service keeps for one session.
type partner struct {
	session *rpc.Session
	movers  *mover.Peer
	unwatch func() bool
	// running counts transfers, and waiting the claims of holds that may be yet to come, which must
	// not hold those up. opening lets one cache be opened at a time.
	running, waiting, opening *semaphore.Weighted
	// opened is the caches here that the peer has opened, each with whether it may have
	// imported a device's memory. The service's lock guards it.
	opened map[*entry]bool

	mu      sync.Mutex
	sources map[uint64]*source // nil once the session has ended
}

// partnerOf needs the lock.
func (s *Service) partnerOf(session *rpc.Session) (*partner, error) {
	if s.closed {
		return nil, errServiceClosed
	}
	if err := session.Err(); err != nil {
		return nil, err
	}
	p := s.partners[session]
	if p == nil {
		p = &partner{
			session: session, movers: mover.NewPeer(session, s.meters.movers),
			running: semaphore.NewWeighted(maxRunning), waiting: semaphore.NewWeighted(maxRunning), opening: semaphore.NewWeighted(1),
			opened: map[*entry]bool{}, sources: map[uint64]*source{},
		}
		s.partners[session] = p
		p.unwatch = context.AfterFunc(session.Context(), func() {
			defer status.Recover(s.logFailure("clean up after a peer"))
			s.dropPartner(p)
		})
	}
	return p, nil
}

// partnerFor is partnerOf for a caller without the lock.
func (s *Service) partnerFor(session *rpc.Session) (*partner, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.partnerOf(session)
}

// withPartner runs work with the peer's present incarnation. If that turns out to be
// over, it runs it with the next, unless work has set *begun. begun may be nil.
func (s *Service) withPartner(ctx context.Context, peer *rpc.Peer, begun *bool, work func(*partner) error) error {
	for {
		// Less than the whole peer time-out, so that by default a transfer reports the
		// lost peer and not its own deadline.
		session, err := peer.Await(ctx, timers.ReconnectWindow(s.hub.PeerTimeout()))
		if err != nil {
			return err
		}
		if err := s.checkOwn(session); err != nil {
			return err
		}
		p, err := s.partnerFor(session)
		if err != nil {
			return err
		}
		if err = work(p); begun != nil && *begun || !session.ShouldRetry(err, true) {
			return err
		}
	}
}

// AcceptedPeer returns the peer that has linked to this node under a cluster id, so that this
// side can start transfers too. Unlike one that was dialed, it is gone for good once it is lost.
func (s *Service) AcceptedPeer(clusterID uint64) (*rpc.Peer, error) {
	if l := s.hub.Links().Find(clusterID, false); l != nil && !l.Dialed() {
		if peer := rpc.PeerOf(l); peer != nil {
			return peer, nil
		}
	}
	return nil, status.Errorf(status.NotFound, "no podlink node with cluster id %d has linked to this one", clusterID)
}

// checkOwn refuses a session of another node's link.
func (s *Service) checkOwn(session *rpc.Session) error {
	s.mu.Lock()
	known := s.partners[session] != nil
	s.mu.Unlock()
	if known || slices.Contains(s.hub.Links().Links(), session.Peer().Link()) {
		return nil
	}
	return cmp.Or(session.Err(), status.Errorf(status.InvalidArgument, "the peer was unlinked, or is another node's"))
}

// dropPartner frees what was kept for a session. It may be repeated.
func (s *Service) dropPartner(p *partner) {
	s.mu.Lock()
	present := s.partners[p.session] == p
	delete(s.partners, p.session)
	s.abandonHolds(p.session)
	s.mu.Unlock()
	if !present {
		return
	}
	p.unwatch()
	p.movers.Close()
	p.mu.Lock()
	sources := p.sources
	p.sources = nil
	p.mu.Unlock()
	for _, src := range sources {
		src.Close()
	}
}
