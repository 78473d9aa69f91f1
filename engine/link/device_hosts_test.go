package link

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hostsOf is for a host whose one IP is 10.0.0.1. No socket sees these addresses.
func hostsOf(t testing.TB, table string) *DeviceHosts {
	hosts, err := ParseDeviceHosts(table)
	require.NoError(t, err)
	hosts.onThisHost = func(ip netip.Addr) bool { return ip.String() == "10.0.0.1" || ip.IsUnspecified() }
	return hosts
}

func between(local, remote string) entry {
	return entry{local: netip.MustParseAddrPort(local + ":1"), remote: netip.MustParseAddrPort(remote + ":2")}
}

func TestWhereALinkBetweenDevicesRuns(t *testing.T) {
	tests := []struct {
		name, table string
		given, want entry
	}{
		{"two devices meet on loopback", "", between("10.1.2.3", "10.1.2.4"), between("127.1.2.3", "127.1.2.4")},
		{"a host's peers are hosts", "", between("10.0.0.1", "10.1.2.4"), between("10.0.0.1", "10.1.2.4")},
		{"a device reaches this host", "", between("10.1.2.3", "10.0.0.1"), between("127.1.2.3", "10.0.0.1")},
		{"only the peer is listed", "10.1.2.4=10.0.0.2", between("10.1.2.3", "10.1.2.4"), between("0.0.0.0", "10.0.0.2")},
		{"both are listed", "10.1.2.4=10.0.0.2, 10.1.2.3 = 10.0.0.1,", between("10.1.2.3", "10.1.2.4"), between("10.0.0.1", "10.0.0.2")},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) { assert.Equal(t, tt.want, hostsOf(t, tt.table).place(tt.given, opLink)) })
	}
}

func TestWhereADeviceListens(t *testing.T) {
	hosts := hostsOf(t, "10.1.2.4=10.0.0.1")
	for given, want := range map[string]string{
		"10.1.2.3:5": "127.1.2.3:5", "10.1.2.4:5": "10.0.0.1:5", "10.0.0.1:5": "10.0.0.1:5", "[::1]:5": "[::1]:5", "name:5": "name:5",
	} {
		assert.Equal(t, want, hosts.listenAddress(given))
	}
}

func TestAServerUnlinkGoesByTheListenersIP(t *testing.T) {
	hosts, given := hostsOf(t, ""), between("0.0.0.0", "10.1.2.4")
	hosts.listenAddress("10.1.2.3:5")
	assert.Equal(t, "127.1.2.4:2", hosts.place(given, opServerUnlink).remote.String())
	assert.Equal(t, given, hosts.place(given, opLink))
}

func TestABadTableOfHostsIsNamed(t *testing.T) {
	for _, item := range []string{"a=b", "10.1.2.3", "10.1.2.3=", "10.1.2.3=::1", "10.1.2.3=10.0.0.1=10.0.0.2"} {
		_, err := ParseDeviceHosts("10.1.2.4=10.0.0.1," + item)
		assert.ErrorContains(t, err, `"`+item+`"`)
	}
}

func FuzzDeviceHosts(f *testing.F) {
	f.Add("10.1.2.4=10.0.0.2, 10.1.2.3=10.0.0.1")
	f.Add("=,::ffff:10.1.2.3=10.0.0.1")
	f.Fuzz(func(t *testing.T, table string) {
		if _, err := ParseDeviceHosts(table); err == nil {
			placed := hostsOf(t, table).place(between("10.1.2.3", "10.1.2.4"), opLink)
			require.True(t, placed.local.Addr().Is4() && placed.remote.Addr().Is4())
		}
	})
}
