// Package hccl is the fabric between Ascend devices: Huawei's libhccd.so, loaded
// through purego on first use. None of it has run on a device.
//
// By default a connection carries bare messages, one HCCL message each, as
// LLM-DataDist does. With Config.Native it carries podlink's own protocol.
//
// The vendor's calls never block and nothing announces a message, so all waiting
// is polling. A goroutine that is likely to be answered soon polls for itself.
// One poller for the whole fabric does the rest, and slows down as things go quiet.
package hccl

import (
	"cmp"
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/status"
)

// Name is the fabric's name in fabric.Info.
const Name = "hccl"

// Config sets the fabric up. The zero value speaks LLM-DataDist's messages through
// the default library.
type Config struct {
	// Library is the vendor's file. It defaults to LibraryVariable, then DefaultLibrary.
	Library string
	// Local is the device's IP, for routes that name none. It defaults to the IP that
	// the fabric listens on.
	Local netip.Addr
	// Native chooses podlink's own protocol. Both ends must agree on it.
	Native bool
	// Without Native, only the Log of Config is used.
	stream.Config
	// Insecure allows listening beyond loopback without a secret, which
	// LLM-DataDist's messages cannot have.
	Insecure bool
}

// Fabric implements fabric.Fabric, fabric.Allocator, fabric.Registrar and fabric.Closer.
type Fabric struct {
	config Config
	poller *poller
	closed atomic.Bool

	mu       sync.Mutex
	loaded   *library
	listenIP netip.Addr
	retired  callTallies
}

// New returns the fabric for one node. It loads and starts nothing.
func New(config Config) *Fabric {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	longest := longestPause
	if config.Native && config.Silence > 0 {
		longest = max(min(longest, config.Silence/8), longestNap) // a heartbeat must not go unseen
	}
	return &Fabric{config: config, poller: newPoller(longest, config.Log)}
}

// Load loads the library now, and says what is missing if it cannot.
func (f *Fabric) Load() error {
	_, err := f.library()
	return err
}

func (f *Fabric) library() (lib *library, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.loaded == nil {
		f.loaded, err = load(f.config.Library)
	}
	return f.loaded, err
}

// Close force-closes the connections and listeners that are left, waits for the
// fabric's goroutine, and gives idle memory back.
func (f *Fabric) Close() {
	f.closed.Store(true)
	for _, source := range f.poller.list() {
		_ = source.ForceClose() // nobody is left to tell
	}
	f.poller.running.Wait()
	f.mu.Lock()
	lib := f.loaded
	f.mu.Unlock()
	if lib != nil {
		f.trim(lib)
	}
}

// Dial implements fabric.Fabric. HCCL cannot tell a peer that is absent from one
// that is slow, so it waits for either until ctx ends.
func (f *Fabric) Dial(ctx context.Context, route fabric.Route) (fabric.Conn, error) {
	if f.config.Native {
		return f.dialNative(ctx, route)
	}
	c, err := f.dial(ctx, route)
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (f *Fabric) dial(ctx context.Context, route fabric.Route) (*conn, error) {
	addresses, err := resolve(ctx, route.Remote)
	if err != nil {
		return nil, err
	}
	return fabric.DialAny(ctx, addresses,
		func(ctx context.Context, remote netip.AddrPort) (*conn, error) {
			return f.connect(ctx, route.Local, remote)
		},
		func(late *conn) { _ = late.ForceClose() })
}

func (f *Fabric) connect(ctx context.Context, asked, remote netip.AddrPort) (*conn, error) {
	h, err := f.newHandle()
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	ip := cmp.Or(asked.Addr(), f.config.Local, f.listenIP).Unmap()
	f.mu.Unlock()
	if err := h.connect(ctx, netip.AddrPortFrom(ip, asked.Port()), remote); err != nil {
		_ = h.close(fnForceClose) // the first failure says more
		return nil, err
	}
	return newConn(h, h.claim.address, remote), nil
}

// resolve turns "host:port" into the IPv4 addresses that HCCL needs.
func resolve(ctx context.Context, address string) ([]netip.AddrPort, error) {
	addresses, err := fabric.Resolve(ctx, address)
	addresses = slices.DeleteFunc(addresses, func(a netip.AddrPort) bool { return !a.Addr().Is4() })
	if err == nil && len(addresses) == 0 {
		return nil, status.Errorf(status.InvalidArgument, "address %q: HCCL takes only IPv4", address)
	}
	return addresses, err
}
