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
	listener, err := h.config.Fabric.Listen(h.hosts.Load().listenAddress(address))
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

// accept starts a connection that waits for its hello.
func (h *Handler) accept(conn fabric.Conn) {
	c := h.newConnection(conn, false)
	h.mu.Lock()
	if h.closed {
		h.mu.Unlock()
		c.drop(ErrHandlerClosed)
		return
	}
	var replaced []*connection
	if !c.info.Native {
		replaced = h.evictIP(c)
	}
	var oldest *connection
	if len(h.pending) >= MaxPendingHellos {
		oldest = h.pending[0]
		h.pending = slices.Delete(h.pending, 0, 1)
	}
	h.pending = append(h.pending, c)
	h.mu.Unlock()
	oldest.drop(errNoHello)
	for _, old := range replaced {
		old.drop(errReplaced)
	}

	h.spawn(func() {
		deadline := time.AfterFunc(HelloTimeout, func() {
			if h.stopWaiting(c) {
				c.drop(errNoHello)
			}
		})
		defer deadline.Stop()
		c.serve()
		if !c.admitted {
			h.stopWaiting(c)
			c.drop(c.err())
			h.tallies.links.Record(false, 0)
			h.log.Info("refused a connection", "peer", c.info.Remote, "error", c.err())
		}
	})
}

// evictIP removes what came from the same IP as c. A peer that is not native has
// one connection, so it has restarted or forced an unlink.
func (h *Handler) evictIP(c *connection) (replaced []*connection) {
	sameIP := func(old *connection) bool { return !old.dialed && !old.info.Native && old.remoteIP() == c.remoteIP() }
	if i := slices.IndexFunc(h.pending, sameIP); i >= 0 {
		replaced = append(replaced, h.pending[i])
		h.pending = slices.Delete(h.pending, i, i+1)
	}
	if i := slices.IndexFunc(h.links, func(l *Link) bool { return sameIP(l.connection) }); i >= 0 {
		replaced = append(replaced, h.remove(h.links[i], errReplaced))
	}
	return replaced
}

// stopWaiting reports whether c was still waiting for its hello.
func (h *Handler) stopWaiting(c *connection) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.takePending(c)
}

func (h *Handler) takePending(c *connection) bool {
	i := slices.Index(h.pending, c)
	if i >= 0 {
		h.pending = slices.Delete(h.pending, i, i+1)
	}
	return i >= 0
}

func (c *connection) receiveHello(in fabric.Incoming) error {
	h := c.handler
	if size := in.ScatterLen(); size != helloBytes {
		return status.Errorf(status.InvalidArgument, "the first message has %d bytes, but a hello has %d", size, helloBytes)
	}
	// Reading confirms the hello, so a refusal has to come first.
	if why := h.checkHello(c); why != 0 {
		return c.refuse(why)
	}
	var hello [helloBytes]byte
	if err := readInto(in, hello[:]); err != nil {
		return err
	}
	replaced, err := h.admit(c, binary.LittleEndian.Uint64(hello[:]))
	for _, old := range replaced {
		old.drop(errReplaced)
	}
	if err != nil {
		return err
	}
	c.admitted = true
	return c.awaitReady()
}

// admit gives a connection to its link, which it makes if need be. It returns
// the connections that have to go.
func (h *Handler) admit(c *connection, clusterID uint64) (replaced []*connection, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.takePending(c) {
		return nil, errNoHello
	}
	if c.info.Native {
		for _, l := range h.links {
			if !l.dialed && l.connection.identity() == c.identity() {
				return []*connection{l.offer(c), l.connection}, nil
			}
		}
		replaced = h.evictEarlier(c, clusterID)
	}
	address := c.info.Fabric
	if c.info.Remote.IsValid() {
		address = c.info.Remote.String()
	}
	l := h.newLink(c, fabric.Route{Remote: address}, clusterID)
	l.linkTime = time.Since(c.start)
	if err := h.insert(l); err != nil {
		return replaced, err
	}
	h.tallies.links.Record(true, l.linkTime)
	return replaced, nil
}

// evictEarlier removes the links that a native peer's new one replaces.
func (h *Handler) evictEarlier(c *connection, clusterID uint64) (replaced []*connection) {
	id := c.identity()
	for _, l := range slices.Clone(h.links) {
		old := l.connection
		switch {
		case l.dialed || !old.info.Native:
		case old.info.Life == id.incarnation:
			if id.token.follows(old.identity().token) {
				replaced = append(replaced, h.remove(l, errReplaced))
			}
		case l.clusterID != clusterID || old.remoteIP() != c.remoteIP():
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

func (c *connection) receiveGoodbye(in fabric.Incoming) error {
	h, start := c.handler, time.Now()
	h.mu.Lock()
	current := h.remove(c.link, errPeerUnlinked)
	h.mu.Unlock()
	err := readInto(in, nil)
	if current == nil {
		return err
	}
	if closeErr := c.close(errPeerUnlinked, fabric.Conn.Close); err == nil && !c.info.Native {
		err = closeErr
	}
	h.tallies.unlinks.Record(err == nil, time.Since(start))
	return nil
}
