package kvcache

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

const (
	// maxRunning is the most transfers that run with one peer. Later ones wait
	// their turn, which keeps the calls of all of them well below rpc.MaxCalls.
	maxRunning = 1024
	// absencePatience is how long work waits for a peer that is lost to come back.
	absencePatience = 5 * time.Second
)

// partner is what a service keeps for one session.
type partner struct {
	service *Service
	session *rpc.Session
	unwatch func() bool
	running semaphore
	opening semaphore
	// opened is the caches here that the peer has opened. The service's lock guards it.
	opened map[*entry]bool

	// gate closes when the session ends, and guards process and every source.
	gate    memory.Gate
	process int // a pidfd, or -1

	mu      sync.Mutex
	sources map[uint64]*source // nil once the session has ended
}

type semaphore chan struct{}

func (s semaphore) acquire(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return status.FromContext(ctx)
	}
}

func (s semaphore) tryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

func (s semaphore) release() { <-s }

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
			service: s, session: session, running: make(semaphore, maxRunning), opening: make(semaphore, 1),
			opened: map[*entry]bool{}, sources: map[uint64]*source{}, process: watchProcess(session.Info()),
		}
		s.partners[session] = p
		p.unwatch = context.AfterFunc(session.Context(), func() {
			defer status.Recover(func(err error) { s.hub.Log().Error("could not clean up after a peer", "error", err) })
			s.part(p)
		})
	}
	return p, nil
}

func (s *Service) meet(session *rpc.Session) (*partner, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.partnerOf(session)
}

// reach returns the partner for a peer's present life.
func (s *Service) reach(ctx context.Context, peer *rpc.Peer) (*partner, error) {
	session := peer.Current()
	if session == nil {
		patient, stop := context.WithTimeoutCause(ctx, absencePatience, status.Errorf(status.Unavailable, "the peer did not come back"))
		defer stop()
		var err error
		if session, err = peer.Session(patient); err != nil {
			return nil, err
		}
	}
	if err := s.checkOwn(session); err != nil {
		return nil, err
	}
	return s.meet(session)
}

// withPartner runs work with the peer's present life. If that turns out to be over,
// it runs it with the next, unless work has set *begun. begun may be nil.
func (s *Service) withPartner(ctx context.Context, peer *rpc.Peer, begun *bool, work func(*partner) error) error {
	for {
		p, err := s.reach(ctx, peer)
		if err != nil {
			return err
		}
		if err = work(p); begun != nil && *begun || !p.session.ShouldRetry(err, true) {
			return err
		}
	}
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

// part drops what was kept for a session.
func (s *Service) part(p *partner) {
	s.mu.Lock()
	present := s.partners[p.session] == p
	delete(s.partners, p.session)
	s.abandonHolds(p.session)
	s.mu.Unlock()
	if !present {
		return
	}
	p.unwatch()
	p.gate.Close()
	if p.process >= 0 {
		_ = unix.Close(p.process)
	}
	p.mu.Lock()
	sources := p.sources
	p.sources = nil
	p.mu.Unlock()
	for _, src := range sources {
		src.close()
	}
}

// whyGone explains a closed gate of the partner or of one of its sources.
func (p *partner) whyGone() error {
	if err := p.session.Err(); err != nil {
		return err
	}
	return errRevoked
}

// watchProcess returns a descriptor that becomes readable when the peer exits.
// Any later answer on the session proves that the pid was still the peer's.
func watchProcess(info fabric.Info) int {
	if info.PID == 0 || info.PID == unix.Getpid() {
		return -1
	}
	fd, err := unix.PidfdOpen(info.PID, 0)
	if err != nil {
		return -1 // the end of the session will tell
	}
	return fd
}

var errExited = errors.New("has exited")

// checkAlive notices a peer's death before its session does. Its memory would
// otherwise stay readable until then.
func (p *partner) checkAlive() error {
	if !p.gate.Enter() {
		return p.whyGone()
	}
	defer p.gate.Leave()
	if p.process >= 0 {
		process := [1]unix.PollFd{{Fd: int32(p.process), Events: unix.POLLIN}}
		if n, _ := unix.Poll(process[:], 0); n > 0 {
			return status.Errorf(status.Unavailable, "peer %s %w", p.session, errExited)
		}
	}
	return p.session.Err()
}

// call makes a call whose reply is only a body.
func (p *partner) call(ctx context.Context, method string, body wire.Writer) (*wire.Reader, error) {
	reply, err := p.session.Call(ctx, rpc.Request{Method: method, Message: rpc.Message{Body: body}})
	reply.Release()
	return wire.NewReader(reply.Body), err
}
