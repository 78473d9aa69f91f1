// Package auto reaches a node at its one TCP address by the fastest way there is:
// directly within a process, by shm within a host, and otherwise by tcp.
//
// A dialer first asks the address who is there. A node listens for its own
// process and host under a name made from that answer.
package auto

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/fabric/inproc"
	"podlink/engine/fabric/shm"
	"podlink/engine/fabric/tcp"
	"podlink/engine/status"
)

// Name is what users call this fabric. A connection bears the name of the one it took.
const Name = "auto"

// Fabric implements fabric.Fabric.
type Fabric struct {
	tcp         *tcp.Fabric
	shortcuts   []fabric.Fabric
	shmOnly     bool
	incarnation uint64
	log         *slog.Logger
}

// New returns the fabric that tries every way. config.Log must be set.
func New(config tcp.Config) *Fabric {
	f := &Fabric{tcp: tcp.New(config), incarnation: config.Identity.Life, log: config.Log}
	f.shortcuts = []fabric.Fabric{inproc.New(config.Identity), shm.New(config.Config)}
	return f
}

// NewShmOnly returns a fabric that takes TCP addresses, but links by shm or not at all.
func NewShmOnly(config tcp.Config) *Fabric {
	config.InquiriesOnly = true
	f := New(config)
	f.shortcuts, f.shmOnly = []fabric.Fabric{shm.New(config.Config)}, true
	return f
}

func localName(incarnation uint64) string { return fmt.Sprintf("podlink-%016x", incarnation) }

// Dial implements fabric.Fabric.
func (f *Fabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	peer, err := f.tcp.Inquire(ctx, route)
	if err != nil {
		return nil, err
	}
	near := fabric.Route{Local: peer.Local, Remote: localName(peer.Life), LinkToken: route.LinkToken}
	for _, shortcut := range f.shortcuts {
		var conn fabric.Conn
		if conn, err = shortcut.Dial(ctx, near); err == nil {
			return locate(conn, peer.Local, peer.Remote), nil
		}
	}
	if f.shmOnly {
		return nil, status.Annotate(err, `the shm fabric needs a peer of this user on this host whose fabric is "shm" or "auto"`)
	}
	f.log.Info("using tcp, not shm", "peer", route.Remote, "reason", err)
	route.Remote = peer.Remote.String() // of a name's addresses, the one that answered
	return f.tcp.Dial(ctx, route)
}

// located is a shortcut's connection under the TCP addresses that led to it.
type located struct {
	fabric.Conn
	info fabric.Info
}

func locate(conn fabric.Conn, local, remote netip.AddrPort) fabric.Conn {
	info := conn.Info()
	info.Local, info.Remote = local, remote
	return &located{conn, info}
}

func (c *located) Info() fabric.Info { return c.info }

// Listen implements fabric.Fabric.
func (f *Fabric) Listen(address string) (fabric.Listener, error) {
	l := &listener{Backlog: fabric.NewBacklog()}
	// The shortcuts come first, so that they are there for whoever finds the address.
	for _, shortcut := range f.shortcuts {
		near, err := shortcut.Listen(localName(f.incarnation))
		switch {
		case err == nil:
			l.parts = append(l.parts, near)
		case f.shmOnly:
			return nil, err
		default:
			f.log.Warn("peers on this host will use tcp", "reason", err)
		}
	}
	public, err := f.tcp.Listen(address)
	if err != nil {
		_ = l.Close()
		return nil, err
	}
	l.parts, l.address = append(l.parts, public), netip.MustParseAddrPort(public.Address())
	for _, part := range l.parts {
		l.forwarders.Go(func() { l.forward(part) })
	}
	return l, nil
}

// listener merges the listeners of all the ways in.
type listener struct {
	*fabric.Backlog
	address    netip.AddrPort
	parts      []fabric.Listener
	forwarders sync.WaitGroup
}

func (l *listener) forward(part fabric.Listener) {
	for {
		conn, err := part.Accept()
		if err != nil {
			return
		}
		if info := conn.Info(); !info.Local.IsValid() {
			conn = locate(conn, l.address, info.Remote)
		}
		l.Offer(conn)
	}
}

func (l *listener) Address() string { return l.address.String() }

func (l *listener) Close() (err error) {
	l.Backlog.Close()
	for _, part := range l.parts {
		err = errors.Join(err, part.Close())
	}
	l.forwarders.Wait()
	return err
}
