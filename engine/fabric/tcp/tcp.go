// Package tcp is the fabric between hosts. Payloads go straight from and to
// their own memory, spread over several TCP connections.
package tcp

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// Name is the fabric's name in fabric.Info.
const Name = "tcp"

// DefaultStreams is the default of Config.Streams, and MaxStreams its limit.
const (
	DefaultStreams = 2
	MaxStreams     = 15
)

// Config sets the fabric up.
type Config struct {
	stream.Config
	// Streams is the number of TCP connections that a dialed link has for large
	// messages. It has one more for small ones.
	Streams int
	// TLS, from LoadTLS, makes both sides prove who they are and encrypts everything.
	TLS *tls.Config
	// Insecure allows listening beyond loopback with neither a secret nor TLS.
	Insecure bool
	// InquiriesOnly makes the listener tell who it is, but refuse connections.
	InquiriesOnly bool
}

// Fabric implements fabric.Fabric.
type Fabric struct{ config Config }

// New returns the fabric for one node.
func New(config Config) *Fabric {
	if config.Streams == 0 {
		config.Streams = DefaultStreams
	}
	return &Fabric{config}
}

// Dial implements fabric.Fabric.
func (f *Fabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	terms, pipes, err := f.dial(ctx, route, 1+f.config.Streams)
	if err != nil {
		return nil, err
	}
	return stream.NewConn(terms, pipes, nil), nil
}

// Inquire authenticates with the node at an address and returns who it is.
func (f *Fabric) Inquire(ctx context.Context, route fabric.Route) (fabric.Info, error) {
	terms, _, err := f.dial(ctx, route, 0)
	return terms.Info, err
}

func (f *Fabric) dial(ctx context.Context, route fabric.Route, count int) (stream.Terms, []stream.Pipe, error) {
	addresses, err := fabric.Resolve(ctx, route.Remote)
	if err != nil {
		return stream.Terms{}, nil, err
	}
	interval := max(cmp.Or(f.config.Silence, stream.DefaultSilence), stream.MinSilence) / attemptsPerDial
	if len(addresses) > 1 {
		interval = min(interval, timers.MuteAddress)
	}
	d := hedge(ctx, interval, func(ctx context.Context, earlier int) dialed {
		// Each attempt prefers another address, as one may take connections and never answer.
		first := earlier % len(addresses)
		return f.attempt(ctx, route, slices.Concat(addresses[first:], addresses[:first]), count)
	})
	return d.terms, d.pipes, d.err
}

func (f *Fabric) attempt(ctx context.Context, route fabric.Route, addresses []netip.AddrPort, count int) dialed {
	// The protocol has heartbeats of its own.
	dialer := net.Dialer{Timeout: stream.HandshakeTimeout, KeepAlive: -1}
	if ip := route.Local.Addr(); ip.IsValid() && !ip.IsUnspecified() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))
	}
	connect := func(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
		if why := missingZone(address.Addr()); why != "" {
			return nil, status.Errorf(status.Unavailable, "%s", why)
		}
		socket, err := dialer.DialContext(ctx, "tcp", address.String())
		switch {
		case err != nil:
			return nil, explainDial(ctx, err)
		case socket.LocalAddr().String() == socket.RemoteAddr().String():
			// Redialing a free port on this host can connect a socket to itself.
			_ = socket.Close()
			return nil, explainDial(ctx, syscall.ECONNREFUSED)
		}
		return socket, nil
	}
	var first net.Conn
	terms, pipes, err := stream.Dial(ctx, f.config.Config, route, count, func(ctx context.Context) (stream.Pipe, error) {
		socket, err := fabric.DialAny(ctx, addresses, connect, func(late net.Conn) { _ = late.Close() })
		if err != nil {
			return nil, err
		}
		if first == nil { // a name may stand for several hosts
			first, addresses = socket, []netip.AddrPort{addrPort(socket.RemoteAddr())}
		}
		tune(socket.(*net.TCPConn))
		pipe, err := stream.NewSocketPipe(socket.(*net.TCPConn))
		switch {
		case err != nil:
			return nil, err
		case f.config.TLS != nil:
			return dialTLS(ctx, pipe, f.config.TLS)
		}
		return pipe, nil
	})
	if err != nil {
		return dialed{err: err}
	}
	return dialed{terms: located(terms, first), pipes: pipes}
}

func explainDial(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return status.Errorf(status.Unavailable, "connection refused: no node listens there")
	case ctx.Err() != nil:
		return status.Annotate(status.FromContext(ctx), "the host did not answer")
	default:
		return status.Errorf(status.Unavailable, "%v", err) // not %w: a time-out of ours is not the caller's deadline
	}
}

// missingZone says what is wrong with the zone of a link-local address, if anything.
// The kernel would only say "invalid argument".
func missingZone(ip netip.Addr) (why string) {
	if _, err := strconv.Atoi(ip.Zone()); err == nil || !ip.Is6() || !ip.IsLinkLocalUnicast() {
		return ""
	}
	if _, err := net.InterfaceByName(ip.Zone()); err == nil {
		return ""
	}
	return "the link-local address " + ip.String() + ` needs a zone that names an interface of this host, as in "[fe80::1%eth0]:7000"`
}

func located(terms stream.Terms, socket net.Conn) stream.Terms {
	terms.Info.Fabric = Name
	terms.Info.Local, terms.Info.Remote = addrPort(socket.LocalAddr()), addrPort(socket.RemoteAddr())
	return terms
}

func addrPort(addr net.Addr) netip.AddrPort {
	parsed := addr.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(parsed.Addr().Unmap(), parsed.Port())
}

// Listen implements fabric.Fabric.
func (f *Fabric) Listen(address string) (fabric.Listener, error) {
	socket, bound, err := f.bind(address)
	if err != nil {
		return nil, status.Annotate(err, "listen on %s", address)
	}
	source := stream.Source{
		Address: bound.String(),
		Accept:  func() (stream.Arrival, error) { return f.accept(socket) },
		Close:   func() error { return stream.CloseListener(socket) },
		Assemble: func(terms stream.Terms, pipes []stream.Pipe) (fabric.Conn, error) {
			return stream.NewConn(located(terms, socketOf(pipes[0])), pipes, nil), nil
		},
	}
	if f.config.InquiriesOnly {
		source.Refusal = status.Errorf(status.FailedPrecondition, "this node uses the shm fabric only, which needs the same host and user")
	}
	return stream.Listen(f.config.Config, source), nil
}

func (f *Fabric) bind(address string) (_ *net.TCPListener, bound netip.AddrPort, _ error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, bound, status.Errorf(status.InvalidArgument, "%w", err)
	}
	if why := missingZone(addrPort(resolved).Addr()); why != "" {
		return nil, bound, status.Errorf(status.InvalidArgument, "%s", why)
	}
	if !resolved.IP.IsLoopback() && f.config.Secret == "" && f.config.TLS == nil && !f.config.Insecure {
		return nil, bound, status.Errorf(status.FailedPrecondition,
			"beyond loopback a node needs a secret or TLS, or the insecure option to let in anyone who can reach it")
	}
	// Plain "tcp" would turn 0.0.0.0 into every IPv6 address as well.
	network := "tcp"
	if resolved.IP.To4() != nil {
		network = "tcp4"
	}
	socket, err := (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), network, resolved.String())
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, bound, status.Errorf(status.AlreadyExists, "the address is in use")
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, bound, status.Errorf(status.InvalidArgument, "this host has no such address")
	case errors.Is(err, syscall.EACCES):
		return nil, bound, status.Errorf(status.PermissionDenied, "this user may not use that port")
	case err != nil:
		return nil, bound, status.Errorf(status.Unavailable, "%w", err)
	}
	// The socket's own address lacks the zone.
	bound = addrPort(socket.Addr())
	return socket.(*net.TCPListener), netip.AddrPortFrom(bound.Addr().WithZone(resolved.Zone), bound.Port()), nil
}

func (f *Fabric) accept(listener *net.TCPListener) (stream.Arrival, error) {
	socket, err := listener.AcceptTCP()
	if err != nil {
		return stream.Arrival{}, err
	}
	tune(socket)
	pipe, err := stream.NewSocketPipe(socket)
	if err != nil {
		return stream.Arrival{}, err
	}
	arrival := stream.SocketArrival(pipe, socket.RemoteAddr().String())
	if f.config.TLS != nil {
		arrival.Open = func(ctx context.Context) (stream.Pipe, error) { return acceptTLS(ctx, pipe, f.config.TLS) }
	}
	return arrival, nil
}

func socketOf(pipe stream.Pipe) net.Conn {
	if secure, ok := pipe.(*tlsPipe); ok {
		return secure.conn
	}
	return pipe.(*stream.SocketPipe).Socket.(net.Conn)
}
