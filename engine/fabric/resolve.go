package fabric

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"time"

	"podlink/engine/internal/timers"
	"podlink/engine/status"
)

// Resolve returns the addresses that "host:port" stands for, the preferred one first.
func Resolve(ctx context.Context, address string) ([]netip.AddrPort, error) {
	plain, err := ParseAddress(address)
	if err != nil {
		return nil, err
	}
	if numeric, err := netip.ParseAddrPort(plain); err == nil {
		return []netip.AddrPort{numeric}, nil
	}
	host, portText, _ := net.SplitHostPort(plain) // ParseAddress has checked both
	port, _ := strconv.ParseUint(portText, 10, 16)
	ips, err := net.DefaultResolver.LookupIPAddr(ctx, host) // LookupNetIP would drop a zone
	if err != nil {
		why := err.Error() // not wrapped: a time-out of the resolver's is not the caller's deadline
		if lookup, ok := errors.AsType[*net.DNSError](err); ok {
			why = lookup.Err
		}
		return nil, status.Errorf(status.Unavailable, "cannot resolve the host name %q: %s", host, why)
	}
	addresses := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		bare, _ := netip.AddrFromSlice(ip.IP)
		addresses[i] = netip.AddrPortFrom(bare.Unmap().WithZone(ip.Zone), uint16(port))
	}
	return addresses, nil
}

// DialAny returns the first connection that dial makes to one of the addresses, and discards any
// other. It tries them in order, each after a head start for the one before. While one is silent,
// it goes on trying those that failed, where a node may yet start.
func DialAny[C any](ctx context.Context, addresses []netip.AddrPort, dial func(context.Context, netip.AddrPort) (C, error), discard func(C)) (_ C, firstErr error) {
	if len(addresses) == 1 {
		return dial(ctx, addresses[0])
	}
	type outcome struct {
		index int
		conn  C
		err   error
	}
	ctx, cancel := context.WithCancel(ctx)
	outcomes, dialing := make(chan outcome, len(addresses)), map[int]bool{}
	defer func() {
		cancel()
		for range len(dialing) {
			if late := <-outcomes; late.err == nil {
				discard(late.conn)
			}
		}
	}()
	pause := min(timers.AddressHeadStart, timers.AddressRound/time.Duration(len(addresses)))
	for turn := 0; ; turn++ {
		if i := turn % len(addresses); !dialing[i] && (turn == i || ctx.Err() == nil) {
			dialing[i] = true
			go func() {
				defer status.Recover(func(bug error) { outcomes <- outcome{index: i, err: bug} })
				conn, err := dial(ctx, addresses[i])
				outcomes <- outcome{i, conn, err}
			}()
		}
		allTried, next := turn+1 >= len(addresses), time.After(pause)
		for waiting := true; waiting; {
			select {
			case <-next:
				waiting = false
			case o := <-outcomes:
				delete(dialing, o.index)
				if o.err == nil {
					return o.conn, nil
				}
				if firstErr = cmp.Or(firstErr, o.err); allTried && len(dialing) == 0 {
					return o.conn, firstErr
				}
				waiting = allTried
			}
		}
	}
}
