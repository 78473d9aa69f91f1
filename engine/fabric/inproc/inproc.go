// Package inproc is the fabric between nodes of one process. Nothing is encoded:
// buffers change hands, and a scatter is copied straight to its destination.
package inproc

import (
	"context"
	"net/netip"
	"os"
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/status"
)

// Name is the fabric's name in fabric.Info.
const Name = "inproc"

var registry = struct {
	sync.Mutex
	listeners map[string]*listener
}{listeners: map[string]*listener{}}

// Fabric reaches the listeners of this process. An address is any name; one of
// the form "ip:0" is given a port that no other listener has.
type Fabric struct{ identity fabric.Identity }

// New returns the fabric for one node.
func New(identity fabric.Identity) *Fabric { return &Fabric{identity} }

type listener struct {
	*fabric.Backlog
	address  string
	identity fabric.Identity
}

// Listen implements fabric.Fabric.
func (f *Fabric) Listen(address string) (fabric.Listener, error) {
	registry.Lock()
	defer registry.Unlock()
	if parsed, err := netip.ParseAddrPort(address); err == nil && parsed.Port() == 0 {
		for port := uint16(1); port == 1 || registry.listeners[address] != nil; port++ {
			address = netip.AddrPortFrom(parsed.Addr(), port).String()
		}
	}
	if registry.listeners[address] != nil {
		return nil, status.Errorf(status.AlreadyExists, "listen on %s: the address is in use", address)
	}
	l := &listener{Backlog: fabric.NewBacklog(), address: address, identity: f.identity}
	registry.listeners[address] = l
	return l, nil
}

func (l *listener) Address() string { return l.address }

func (l *listener) Close() error {
	registry.Lock()
	defer registry.Unlock()
	if registry.listeners[l.address] == l {
		delete(registry.listeners, l.address)
	}
	l.Backlog.Close()
	return nil
}

// Dial implements fabric.Fabric.
func (f *Fabric) Dial(_ context.Context, route fabric.Route) (fabric.Conn, error) {
	registry.Lock()
	l := registry.listeners[route.Remote]
	registry.Unlock()
	if l == nil {
		return nil, status.Errorf(status.Unavailable, "no node of this process listens on %s", route.Remote)
	}
	remote, _ := netip.ParseAddrPort(route.Remote) // a plain name has no IP
	describe := func(peer fabric.Identity, local, remote netip.AddrPort) fabric.Info {
		return fabric.Info{
			Fabric: Name, Local: local, Remote: remote, Native: true, Life: peer.Life,
			ClusterID: peer.ClusterID, LinkToken: route.LinkToken, Lends: true, PID: os.Getpid(),
		}
	}
	near, far := newPair(describe(l.identity, route.Local, remote), describe(f.identity, remote, route.Local))
	go l.Offer(far)
	return near, nil
}
