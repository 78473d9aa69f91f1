package pod

import (
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"strconv"

	"podlink/engine/status"
)

// MaxHosts limits a host configuration.
const MaxHosts = 1 << 16

// HostConfig is what every host of a pod is told about it. Its encoding is JSON.
type HostConfig struct {
	// ServerAddress is where the compilation cache is served.
	ServerAddress  string  `json:"server_address"`
	DevicesPerHost []int32 `json:"devices_per_host"`
}

func (c HostConfig) check() error {
	if hosts := len(c.DevicesPerHost); hosts == 0 || hosts > MaxHosts {
		return status.Errorf(status.InvalidArgument, "there are device counts for %d hosts, but a pod has 1 to %d", hosts, MaxHosts)
	}
	for host, devices := range c.DevicesPerHost {
		if devices < 0 {
			return status.Errorf(status.InvalidArgument, "host %d has %d devices, but must have 0 or more", host, devices)
		}
	}
	return nil
}

func (c HostConfig) encode() ([]byte, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	return json.Marshal(c)
}

// ParseHostConfig reads what ConstructTpuPodState returned.
func ParseHostConfig(encoded []byte) (HostConfig, error) {
	var c HostConfig
	if err := json.Unmarshal(encoded, &c); err != nil {
		return HostConfig{}, status.Errorf(status.InvalidArgument, "malformed host configuration: %w", err)
	}
	return c, status.Annotate(c.check(), "malformed host configuration")
}

// dialable turns a listener's address into the one that other hosts dial, which
// cannot be "every interface".
func dialable(bound string) (address string, port int) {
	parsed, err := netip.ParseAddrPort(bound)
	if err != nil {
		return bound, -1
	}
	port = int(parsed.Port())
	if host, err := os.Hostname(); err == nil && parsed.Addr().IsUnspecified() {
		return net.JoinHostPort(host, strconv.Itoa(port)), port
	}
	return bound, port
}
