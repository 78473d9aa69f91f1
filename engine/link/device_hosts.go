package link

import (
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// DeviceHostsVariable names the environment variable that holds the table of a DeviceHosts.
const DeviceHostsVariable = "PODLINK_DEVICE_HOSTS"

// DeviceHosts finds a place for the IPs of devices, which no host has.
//
// An IP of this host stays, and the table says where others are. A node whose own IP
// is neither takes its peers to be devices of this host too: a.b.c.d then becomes
// 127.b.c.d, and no traffic leaves the host. A nil DeviceHosts changes no address.
type DeviceHosts struct {
	table      map[netip.Addr]netip.Addr
	onThisHost func(netip.Addr) bool
	// listening is the IP that the node was last told to listen on.
	listening atomic.Pointer[netip.Addr]
}

// ParseDeviceHosts reads a table of the form "DEVICE_IP=HOST_IP,...", which may be empty.
func ParseDeviceHosts(table string) (*DeviceHosts, error) {
	d := &DeviceHosts{table: map[netip.Addr]netip.Addr{}, onThisHost: onThisHost}
	for item := range strings.SplitSeq(table, ",") {
		if strings.TrimSpace(item) == "" {
			continue
		}
		left, right, _ := strings.Cut(item, "=")
		device, _ := netip.ParseAddr(strings.TrimSpace(left))
		host, _ := netip.ParseAddr(strings.TrimSpace(right))
		if !device.Is4() || !host.Is4() {
			return nil, invalid("the device hosts have %.100q, but each item must be DEVICE_IP=HOST_IP, in IPv4", item)
		}
		d.table[device] = host
	}
	return d, nil
}

// SetDeviceHosts lets Listen and packed requests name devices from now on.
func (h *Handler) SetDeviceHosts(hosts *DeviceHosts) { h.hosts.Store(hosts) }

// onThisHost is false only if the kernel says so. Any other fault shows when the IP is used.
func onThisHost(ip netip.Addr) bool {
	probe, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(probe)
	return !errors.Is(unix.Bind(probe, &unix.SockaddrInet4{Addr: ip.As4()}), unix.EADDRNOTAVAIL)
}

func onLoopback(ip netip.Addr) netip.Addr {
	b := ip.As4()
	b[0] = 127
	return netip.AddrFrom4(b)
}

// host returns the host that stands for an IP, if one is known to.
func (d *DeviceHosts) host(ip netip.Addr) (_ netip.Addr, known bool) {
	if host, listed := d.table[ip]; listed {
		return host, true
	}
	return ip, d.onThisHost(ip)
}

// listenAddress returns where a node listens that was given an address.
func (d *DeviceHosts) listenAddress(address string) string {
	given, _ := netip.ParseAddrPort(address)
	if d == nil || !given.Addr().Is4() {
		return address
	}
	d.listening.Store(new(given.Addr()))
	ip, known := d.host(given.Addr())
	if !known {
		ip = onLoopback(ip)
	}
	return netip.AddrPortFrom(ip, given.Port()).String()
}

// place returns an entry with the addresses that the fabric is to use.
func (d *DeviceHosts) place(e entry, op operator) entry {
	if d == nil {
		return e
	}
	own := e.local.Addr()
	if listening := d.listening.Load(); op == opServerUnlink && listening != nil {
		own = *listening // a server unlink need not give a local address
	}
	local, remote := d.pair(own, e.remote.Addr())
	e.local, e.remote = netip.AddrPortFrom(local, e.local.Port()), netip.AddrPortFrom(remote, e.remote.Port())
	return e
}

func (d *DeviceHosts) pair(local, remote netip.Addr) (near, far netip.Addr) {
	near, nearKnown := d.host(local)
	far, farKnown := d.host(remote)
	switch {
	case nearKnown:
		return near, far
	case !farKnown:
		return onLoopback(local), onLoopback(remote)
	case d.onThisHost(far):
		return onLoopback(local), far
	default:
		return netip.IPv4Unspecified(), far
	}
}
