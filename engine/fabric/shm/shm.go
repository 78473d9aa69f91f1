// Package shm is the fabric between processes of one user on one host. Messages
// go over Unix sockets, and shareable buffers are lent instead of copied.
//
// An address is a name in the abstract socket namespace, so no file is left behind.
package shm

import (
	"context"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
)

// Name is the fabric's name in fabric.Info.
const Name = "shm"

const (
	// A connection has a lane for small messages, two for large ones that cannot
	// be lent, and last the channel for loans.
	pipeCount = 4
	// sendBufferBytes is asked for on each lane; the system may grant less.
	sendBufferBytes = 1 << 20
)

// Fabric implements fabric.Fabric.
type Fabric struct{ config stream.Config }

// New returns the fabric for one node.
func New(config stream.Config) *Fabric { return &Fabric{config} }

// Dial implements fabric.Fabric.
func (f *Fabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	terms, pipes, err := stream.Dial(ctx, f.config, route, pipeCount, func(ctx context.Context) (stream.Pipe, error) {
		socket, err := new(net.Dialer).DialContext(ctx, "unix", "@"+route.Remote)
		if err != nil {
			return nil, status.Errorf(status.Unavailable, "the peer offers no shared memory on this host: %w", err)
		}
		pipe, err := newPipe(socket.(*net.UnixConn))
		if err != nil {
			return nil, err
		}
		if err := pipe.checkUser(); err != nil {
			_ = pipe.Close()
			return nil, err
		}
		return pipe, nil
	})
	if err != nil {
		return nil, err
	}
	return assemble(terms, pipes)
}

// Listen implements fabric.Fabric.
func (f *Fabric) Listen(name string) (fabric.Listener, error) {
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Name: "@" + name})
	if err != nil {
		return nil, status.Errorf(status.Unavailable, "listen for peers on this host: %w", err)
	}
	return stream.Listen(f.config, stream.Source{
		Address:  name,
		Accept:   func() (stream.Arrival, error) { return accept(socket) },
		Close:    func() error { return stream.CloseListener(socket) },
		Assemble: assemble,
	}), nil
}

func accept(listener *net.UnixListener) (stream.Arrival, error) {
	socket, err := listener.AcceptUnix()
	if err != nil {
		return stream.Arrival{}, err
	}
	pipe, err := newPipe(socket)
	if err != nil {
		return stream.Arrival{}, err
	}
	arrival := stream.SocketArrival(pipe.SocketPipe, "a process on this host")
	arrival.Open = func(context.Context) (stream.Pipe, error) {
		if err := pipe.checkUser(); err != nil {
			stream.Refuse(pipe, err)
			return nil, err
		}
		return pipe, nil
	}
	return arrival, nil
}

func assemble(terms stream.Terms, pipes []stream.Pipe) (fabric.Conn, error) {
	if len(pipes) < 2 {
		return nil, status.Errorf(status.InvalidArgument, "a shm connection needs a lane and a channel for loans")
	}
	lanes, channel := pipes[:len(pipes)-1], pipes[len(pipes)-1].(*unixPipe)
	terms.Info.Fabric, terms.Info.PID = Name, int(channel.peer.Pid)
	return stream.NewConn(terms, lanes, newLender(channel)), nil
}

// unixPipe is a socket with the kernel's word on who is at its other end.
type unixPipe struct {
	*stream.SocketPipe
	socket *net.UnixConn
	peer   *unix.Ucred
}

func newPipe(socket *net.UnixConn) (*unixPipe, error) {
	_ = socket.SetWriteBuffer(sendBufferBytes) // only a hint
	pipe, err := stream.NewSocketPipe(socket)
	if err != nil {
		return nil, err
	}
	p := &unixPipe{SocketPipe: pipe, socket: socket}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				p.peer = peer
			}
		})
	}
	return p, nil
}

func (p *unixPipe) checkUser() error {
	if p.peer == nil {
		return status.Errorf(status.PermissionDenied, "shm needs the same user on both sides, but the peer's is unknown")
	}
	if own := os.Geteuid(); int(p.peer.Uid) != own {
		return status.Errorf(status.PermissionDenied, "shm needs the same user on both sides, but they have ids %d and %d", own, p.peer.Uid)
	}
	return nil
}
