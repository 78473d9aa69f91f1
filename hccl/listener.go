package hccl

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net/netip"
	"sync"
	"time"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

const (
	// bindTimeout is how long Listen waits for the RDMA device.
	bindTimeout = 10 * time.Second
	// acceptPause spaces the calls of Accept, which may take a while each.
	acceptPause = longestNap
	// rebuildPause spaces the attempts to replace a listener that failed.
	rebuildPause = 20 * time.Millisecond
	// backlog is the vendor's limit on connections.
	backlog = 512

	// HCCL cannot choose a port, so for port 0 a few are drawn from this range.
	firstFreePort, freePorts, portDraws = 20000, 12000, 8
)

// listener is served by the poller, because only calls of Accept advance a handshake.
type listener struct {
	address  netip.AddrPort
	accepted chan *conn
	closed   chan struct{}

	mu        sync.Mutex
	handle    *handle // nil once closed
	listening bool
	due       time.Duration // nothing is called before this
	moved     time.Duration
}

// Listen implements fabric.Fabric.
func (f *Fabric) Listen(address string) (fabric.Listener, error) {
	l, err := f.listen(address)
	switch {
	case err != nil:
		return nil, status.Annotate(err, "listen on %q", address)
	case f.config.Native:
		return f.listenNative(l), nil
	default:
		return l, nil
	}
}

func (f *Fabric) listen(typed string) (*listener, error) {
	ctx, cancel := context.WithTimeout(context.Background(), bindTimeout)
	defer cancel()
	addresses, err := resolve(ctx, typed)
	if err != nil {
		return nil, err
	}
	address := addresses[0]
	switch ip := address.Addr(); {
	case ip.IsUnspecified():
		return nil, status.Errorf(status.InvalidArgument, "HCCL must listen on the very IP that peers dial")
	case ip.IsLoopback() || f.config.Insecure:
	case !f.config.Native:
		return nil, status.Errorf(status.FailedPrecondition,
			"LLM-DataDist's messages have no authentication, so beyond loopback a node needs the insecure option")
	case f.config.Secret == "":
		return nil, status.Errorf(status.FailedPrecondition,
			"beyond loopback a node needs a secret, or the insecure option to let in anyone who can reach it")
	}
	h, err := f.newHandle()
	if err != nil {
		return nil, err
	}
	l := &listener{address: address, accepted: make(chan *conn, backlog), closed: make(chan struct{}), handle: h, moved: clock()}
	for draw := 1; !l.listening; draw++ {
		if address.Port() == 0 {
			l.address = netip.AddrPortFrom(address.Addr(), randomPort())
		}
		err := l.build(func() error { return h.repeatOnAgain(ctx, fnBind, l.address) })
		if err != nil && (address.Port() != 0 || draw == portDraws || ctx.Err() != nil) {
			_ = h.close(fnForceClose) // the first failure says more
			return nil, err
		}
	}
	if h.claim, err = h.library.claims.take(claim{address: l.address, listens: true}, netip.AddrPort{}); err != nil {
		_ = h.close(fnForceClose) // the first failure says more
		return nil, err
	}
	f.mu.Lock()
	f.listenIP = address.Addr()
	f.mu.Unlock()
	f.poller.add(l)
	return l, nil
}

// build opens, binds and listens. It keeps the handle open if bind says AGAIN.
func (l *listener) build(bind func() error) error {
	h := l.handle
	if h.raw == 0 {
		if err := h.open(); err != nil {
			return err
		}
	}
	err := bind()
	if errors.Is(err, again) {
		return err
	}
	if err == nil {
		err = callError(fnListen, h.call(fnListen, h.raw, backlog))
	}
	if l.listening = err == nil; !l.listening {
		_ = h.closeRaw(fnForceClose) // the first failure says more
	}
	return err
}

func (l *listener) poll(now time.Duration) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.handle
	if h == nil {
		return longestPause
	}
	if now >= l.due {
		l.due = now + acceptPause
		if err := l.acceptAll(now); err != nil {
			l.due = now + rebuildPause
			h.fabric.config.Log.Debug("the HCCL listener is not back yet", "address", l.address, "error", err)
		}
	}
	return max(l.due-now, h.fabric.poller.pauseAfter(now-l.moved, false))
}

func (l *listener) acceptAll(now time.Duration) error {
	h := l.handle
	if !l.listening {
		if err := l.build(func() error { return h.callWithAddress(fnBind, l.address) }); err != nil {
			return err
		}
	}
	for len(l.accepted) < backlog {
		h.opened, h.address = 0, rawAddress{}
		r := h.call(fnAccept, h.raw, addressOf(&h.address), addressOf(&h.opened))
		if r == again || (r == success && h.opened == 0) {
			break
		}
		if r != success {
			h.fabric.config.Log.Warn("replacing the HCCL listener", "address", l.address, "error", h.library.claims.explain(l.address, callError(fnAccept, r)))
			l.listening = false
			return h.closeRaw(fnForceClose)
		}
		l.moved = now
		accepted, err := h.fabric.newHandle()
		if err != nil {
			_ = h.call(fnForceClose, h.opened) // the first failure says more
			return err
		}
		accepted.raw, accepted.claim = h.opened, h.library.claims.accepted(l.address)
		l.accepted <- newConn(accepted, l.address, h.address.addrPort())
	}
	return nil
}

func (l *listener) addTallies(sum *callTallies) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.handle != nil {
		sum.add(&l.handle.tallies)
	}
}

func (l *listener) Address() string { return l.address.String() }

func (l *listener) Accept() (fabric.Conn, error) {
	select {
	case c := <-l.accepted:
		return c, nil
	case <-l.closed:
		return nil, fabric.ErrClosed
	}
}

func (l *listener) Close() error { return l.close(fnClose) }

func (l *listener) ForceClose() error { return l.close(fnForceClose) }

func (l *listener) close(fn function) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.handle
	if h == nil {
		return nil
	}
	l.handle = nil
	close(l.closed)
	h.fabric.poller.remove(l)
	for {
		select {
		case c := <-l.accepted:
			_ = c.ForceClose() // nobody has seen it
		default:
			return h.close(fn)
		}
	}
}

// randomPort does not use math/rand, which gives forked siblings the same numbers.
func randomPort() uint16 {
	var bits [4]byte
	_, _ = rand.Read(bits[:]) // cannot fail
	return uint16(firstFreePort + binary.LittleEndian.Uint32(bits[:])%freePorts)
}
