package fabric

import (
	"net"
	"net/netip"
	"strconv"
	"strings"

	"podlink/engine/status"
)

const maxHostBytes = 253

// ParseAddress takes an address as people type it, with stray spaces or a
// "tcp://" in front, and returns it as plain "host:port".
func ParseAddress(typed string) (string, error) {
	refuse := func(why string) (string, error) {
		return "", status.Errorf(status.InvalidArgument, "address %.300q: %s", typed, why)
	}
	text := strings.TrimSpace(typed)
	if scheme, rest, found := strings.Cut(text, "://"); found {
		if !strings.EqualFold(scheme, "tcp") {
			return refuse(`write "host:port" or "tcp://host:port"; the fabric is an option of the node`)
		}
		text = strings.TrimSuffix(rest, "/")
	}
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		return refuse(`write "host:port", with an IPv6 address in brackets, as in "[::1]:7000"`)
	}
	port, err := strconv.ParseUint(strings.TrimSpace(portText), 10, 16)
	if err != nil {
		return refuse("the port must be a number from 0 to 65535")
	}
	host = strings.TrimSpace(host)
	if ip, err := netip.ParseAddr(host); err == nil && isHostName(ip.Zone()) {
		return netip.AddrPortFrom(ip.Unmap(), uint16(port)).String(), nil
	}
	if host == "" {
		return refuse(`the host is missing; write "127.0.0.1", or "0.0.0.0" to listen on every interface`)
	}
	if !isHostName(host) || strings.Trim(host, "0123456789.") == "" {
		return refuse("the host is neither an IP address nor a host name")
	}
	return net.JoinHostPort(strings.ToLower(host), strconv.FormatUint(port, 10)), nil
}

func isHostName(host string) bool {
	return len(host) <= maxHostBytes && !strings.ContainsFunc(host, func(r rune) bool {
		letter := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z'
		return !letter && !strings.ContainsRune("0123456789.-_", r)
	})
}
