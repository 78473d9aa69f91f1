package hccl

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// side is a fabric on a stand-in device of its own.
type side struct {
	*Fabric
	device *hccltest.Device
}

func newSide(t testing.TB, network string, config Config) side {
	device := hccltest.New(t, network)
	config.Library, config.Identity.Life = device.Library, rand.Uint64()
	f := New(config)
	t.Cleanup(f.Close)
	return side{f, device}
}

// pair is a connection from 127.0.0.2 to 127.0.0.1.
type pair struct {
	client, server side
	near, far      fabric.Conn
	listener       fabric.Listener
	network        string
}

func connect(t testing.TB, config Config) pair {
	network := hccltest.NewNetwork()
	p := pair{network: network, client: newSide(t, network, config), server: newSide(t, network, config)}
	var err error
	p.listener, err = p.server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.listener.Close() })
	return p.another(t)
}

// another connects the same two sides again.
func (p pair) another(t testing.TB) pair {
	var err error
	p.near, err = p.client.Dial(testkit.Within(t, testkit.Timeout), route("127.0.0.2", p.listener.Address()))
	require.NoError(t, err)
	p.far, err = p.listener.Accept()
	require.NoError(t, err)
	t.Cleanup(p.close)
	return p
}

func (p pair) close() { _, _ = p.near.ForceClose(), p.far.ForceClose() }

func route(localIP, remote string) fabric.Route {
	return fabric.Route{Local: netip.MustParseAddrPort(localIP + ":0"), Remote: remote}
}

// zeros returns memory that moves without a copy.
func (s side) zeros(t testing.TB, size int) []byte {
	buffer := testkit.Must(s.Allocate(size))
	t.Cleanup(buffer.Release)
	return buffer.Bytes()
}

// send returns where the message's outcome will appear.
func send(conn fabric.Conn, scatter fabric.Scatter) <-chan error {
	return conntest.Send(conn, fabric.Message{Scatter: scatter, Confirm: true})
}

func whole(data []byte, gate *memory.Gate) fabric.Scatter {
	return fabric.Scatter{Pieces: [][]byte{data}, Gate: gate}
}

// cut splits data into count pieces, some of which may be empty.
func cut(data []byte, count int) fabric.Scatter {
	var scatter fabric.Scatter
	for i := range count {
		scatter.Pieces = append(scatter.Pieces, data[len(data)*i/count:len(data)*(i+1)/count])
	}
	return scatter
}
