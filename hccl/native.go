package hccl

import (
	"context"
	"errors"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
)

// nativeConn speaks podlink's protocol. It has one lane, because a process can
// dial only one connection to an IP.
type nativeConn struct {
	fabric.Conn
	bare *conn
}

// Traffic implements fabric.TrafficCounter. The counters are those of the HCCL connection underneath.
func (c nativeConn) Traffic() map[string]int64 { return c.bare.Traffic() }

func assemble(terms stream.Terms, pipes []stream.Pipe) (fabric.Conn, error) {
	if len(pipes) != 1 {
		return nil, status.Errorf(status.InvalidArgument, "the peer asks for %d lanes, but HCCL has one", len(pipes))
	}
	bare := pipes[0].(*pipe).conn
	terms.Info.Fabric, terms.Info.Local, terms.Info.Remote = Name, bare.info.Local, bare.info.Remote
	return nativeConn{stream.NewConn(terms, pipes, nil), bare}, nil
}

func (f *Fabric) dialNative(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	terms, pipes, err := stream.Dial(ctx, f.config.Config, route, 1, func(ctx context.Context) (stream.Pipe, error) {
		c, err := f.dial(ctx, route)
		if errors.Is(err, tcpConnect) || errors.Is(err, roceConnect) {
			err = status.Errorf(status.Unavailable, "%w", err)
		}
		if err != nil {
			return nil, err
		}
		return newPipe(c)
	})
	if err != nil {
		return nil, err
	}
	return assemble(terms, pipes)
}

func (f *Fabric) listenNative(l *listener) fabric.Listener {
	accept := func() (stream.Arrival, error) {
		accepted, err := l.Accept()
		if err != nil {
			return stream.Arrival{}, err
		}
		c := accepted.(*conn)
		return stream.Arrival{
			From:   c.info.Remote.Addr().String(),
			Open:   func(context.Context) (stream.Pipe, error) { return newPipe(c) },
			Refuse: func(error) { _ = c.ForceClose() },
		}, nil
	}
	return stream.Listen(f.config.Config, stream.Source{Address: l.Address(), Accept: accept, Close: l.Close, Assemble: assemble})
}
