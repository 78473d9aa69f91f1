package hccl

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"podlink/engine/status"
)

// claim is the local address of a connection or a listener.
type claim struct {
	address netip.AddrPort
	listens bool
}

// claims keeps a process to one local IP at a time. The vendor lets it bind a second,
// and then fails each handshake there until the connections of the first are closed.
type claims struct {
	mu   sync.Mutex
	list []*claim
}

// conflict says why a claim cannot work. It needs the lock. A listener is in the way of
// another, and of a dial to itself, but not of other dials.
func (c *claims) conflict(wanted claim, remote netip.AddrPort) error {
	for _, other := range c.list {
		if other.address.Addr() == wanted.address.Addr() || (other.listens && !wanted.listens && other.address != remote) {
			continue
		}
		holder := "has connections"
		if other.listens {
			holder = "listens"
		}
		return status.Errorf(status.FailedPrecondition,
			"cannot use the local IP %s while this process %s on %s: HCCL allows a process one at a time; "+
				"close what uses the other, or give each device a process of its own", wanted.address.Addr(), holder, other.address.Addr())
	}
	return nil
}

// take claims an address. A dial without an IP gets the one in use, or else the peer's
// if that is on loopback.
func (c *claims) take(wanted claim, remote netip.AddrPort) (*claim, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var fallback netip.Addr
	if len(c.list) > 0 {
		fallback = c.list[len(c.list)-1].address.Addr()
	} else if remote.Addr().IsLoopback() {
		fallback = remote.Addr()
	}
	wanted.address = netip.AddrPortFrom(cmp.Or(wanted.address.Addr(), fallback), wanted.address.Port())
	if !wanted.address.Addr().Is4() {
		return nil, status.Errorf(status.FailedPrecondition, "HCCL needs the IPv4 address of the local device; let the node listen on it")
	}
	if err := c.conflict(wanted, remote); err != nil {
		return nil, err
	}
	c.list = append(c.list, &wanted)
	return &wanted, nil
}

// accepted records a connection that the vendor has already built.
func (c *claims) accepted(address netip.AddrPort) *claim {
	c.mu.Lock()
	defer c.mu.Unlock()
	made := &claim{address: address}
	c.list = append(c.list, made)
	return made
}

// explain names the cause of a failed handshake at an address, if that is another IP.
func (c *claims) explain(address netip.AddrPort, failure error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.conflict(claim{address: address}, netip.AddrPort{}), failure)
}

// release takes nil too.
func (c *claims) release(held *claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.list = slices.DeleteFunc(c.list, func(other *claim) bool { return other == held })
}
