package link

import (
	"encoding/binary"
	"slices"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

var (
	errReplaced     = status.Errorf(status.Unavailable, "the peer linked anew")
	errPeerUnlinked = status.Annotate(fabric.ErrPeerClosed, "goodbye")
	errNoHello      = status.Errorf(status.Unavailable, "the peer did not say hello in time")
)

// Listen accepts links on an address, and returns the address that it bound.
func (h *Handler) Listen(address string) (bound string, err error) {
	if !h.enter() {
		return "", status.Annotate(ErrHandlerClosed, "listen on %q", address)
	}
	defer h.workers.Done()
	h.listenMu.Lock()
	defer h.listenMu.Unlock()
	if h.ctx.Err() != nil {
		return "", status.Annotate(ErrHandlerClosed, "listen on %q", address)
	}
	if h.listener != nil {
		return "", status.Errorf(status.FailedPrecondition, "listen on %q: this node already listens on %q", address, h.listener.Address())
	}
	listener, err := h.config.Fabric.Listen(address)
	if err != nil {
		return "", err
	}
	h.listener = listener
	h.spawn(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			h.accept(conn)
		}
	})
	return listener.Address(), nil
}

// StopListening closes the listener, if there is one. Links stay.
func (h *Handler) StopListening() error {
	h.listenMu.Lock()
	defer h.listenMu.Unlock()
	if h.listener == nil {
		return nil
	}
	listener := h.listener
	h.listener = nil
	return listener.Close()
}

// accept starts a session that waits for its hello.
func (h *Handler) accept(conn fabric.Conn) {
	s := h.newSession(conn, false)
	h.mu.Lock()
	if h.closed {
		h.mu.Unlock()
		s.drop(ErrHandlerClosed)
		return
	}
	var replaced []*session
	if !s.info.Native {
		replaced = h.evictIP(s)
	}
	var oldest *session
	if len(h.pending) >= MaxPendingHellos {
		oldest = h.pending[0]
		h.pending = slices.Delete(h.pending, 0, 1)
	}
	h.pending = append(h.pending, s)
	h.mu.Unlock()
	oldest.drop(errNoHello)
	for _, old := range replaced {
		old.drop(errReplaced)
	}

	h.spawn(func() {
		deadline := time.AfterFunc(HelloTimeout, func() {
			if h.stopWaiting(s) {
				s.drop(errNoHello)
			}
		})
		defer deadline.Stop()
		s.serve()
		if !s.admitted {
			h.stopWaiting(s)
			s.drop(s.err())
			h.tallies.links.Record(false, 0)
			h.log.Info("refused a connection", "peer", s.info.Remote, "error", s.err())
		}
	})
}

// evictIP removes what came from the same IP as s. A peer that is not native has
// one connection, so it has restarted or forced an unlink.
func (h *Handler) evictIP(s *session) (replaced []*session) {
	sameIP := func(old *session) bool { return !old.dialed && !old.info.Native && old.remoteIP() == s.remoteIP() }
	if i := slices.IndexFunc(h.pending, sameIP); i >= 0 {
		replaced = append(replaced, h.pending[i])
		h.pending = slices.Delete(h.pending, i, i+1)
	}
	if i := slices.IndexFunc(h.links, func(l *Link) bool { return sameIP(l.session) }); i >= 0 {
		replaced = append(replaced, h.remove(h.links[i], errReplaced))
	}
	return replaced
}

// stopWaiting reports whether s was still waiting for its hello.
func (h *Handler) stopWaiting(s *session) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.takePending(s)
}

func (h *Handler) takePending(s *session) bool {
	i := slices.Index(h.pending, s)
	if i >= 0 {
		h.pending = slices.Delete(h.pending, i, i+1)
	}
	return i >= 0
}

func (s *session) receiveHello(in fabric.Incoming) error {
	h := s.handler
	if size := in.ScatterLen(); size != helloBytes {
		return status.Errorf(status.InvalidArgument, "the first message has %d bytes, but a hello has %d", size, helloBytes)
	}
	// Reading confirms the hello, so a refusal has to come first.
	if why := h.screen(s); why != 0 {
		return s.refuse(why)
	}
	var hello [helloBytes]byte
	if err := readInto(in, hello[:]); err != nil {
		return err
	}
	replaced, err := h.admit(s, binary.LittleEndian.Uint64(hello[:]))
	for _, old := range replaced {
		old.drop(errReplaced)
	}
	if err != nil {
		return err
	}
	s.admitted = true
	return s.awaitReady()
}

// admit gives a greeted session to its link, which it makes if need be. It returns
// the sessions that have to go.
func (h *Handler) admit(s *session, clusterID uint64) (replaced []*session, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.takePending(s) {
		return nil, errNoHello
	}
	if s.info.Native {
		for _, l := range h.links {
			if !l.dialed && l.session.identity() == s.identity() {
				return []*session{l.offer(s), l.session}, nil
			}
		}
		replaced = h.evictEarlier(s, clusterID)
	}
	address := s.info.Fabric
	if s.info.Remote.IsValid() {
		address = s.info.Remote.String()
	}
	l := h.newLink(s, fabric.Route{Remote: address}, clusterID)
	l.linkTime = time.Since(s.start)
	if err := h.insert(l); err != nil {
		return replaced, err
	}
	h.tallies.links.Record(true, l.linkTime)
	return replaced, nil
}

// evictEarlier removes the links that a native peer's new one replaces.
func (h *Handler) evictEarlier(s *session, clusterID uint64) (replaced []*session) {
	id := s.identity()
	for _, l := range slices.Clone(h.links) {
		old := l.session
		switch {
		case l.dialed || !old.info.Native:
		case old.info.Life == id.life:
			if id.token.follows(old.identity().token) {
				replaced = append(replaced, h.remove(l, errReplaced))
			}
		case l.clusterID != clusterID || old.remoteIP() != s.remoteIP():
		case old.err() != nil && l.next == nil:
			replaced = append(replaced, h.remove(l, errReplaced))
		default:
			// Two live peers may share an IP and an id, and would throw each other out
			// for ever. So the old link gives up its name now, and goes when it breaks.
			l.superseded = true
		}
	}
	return replaced
}

func (s *session) receiveGoodbye(in fabric.Incoming) error {
	h, start := s.handler, time.Now()
	h.mu.Lock()
	current := h.remove(s.link, errPeerUnlinked)
	h.mu.Unlock()
	err := readInto(in, nil)
	if current == nil {
		return err
	}
	if closeErr := s.close(errPeerUnlinked, fabric.Conn.Close); err == nil && !s.info.Native {
		err = closeErr
	}
	h.tallies.unlinks.Record(err == nil, time.Since(start))
	return nil
}
