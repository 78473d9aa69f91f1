package hccl

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	hccltest "podlink/tests/hccl"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 20 * time.Second

func within(t testing.TB, timeout time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, time.Millisecond)
}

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
}

func connect(t testing.TB, config Config) pair {
	network := hccltest.NewNetwork()
	p := pair{client: newSide(t, network, config), server: newSide(t, network, config)}
	var err error
	p.listener, err = p.server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.listener.Close() })
	p.near, err = p.client.Dial(within(t, patience), fabric.Route{Local: netip.MustParseAddrPort("127.0.0.2:0"), Remote: p.listener.Address()})
	require.NoError(t, err)
	p.far, err = p.listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = p.near.ForceClose(), p.far.ForceClose() })
	return p
}

// serve runs Serve until the test ends. The result waits for it and says why it returned.
func serve(t testing.TB, conn fabric.Conn, receive func(fabric.Incoming) error) func() error {
	ended := make(chan error, 1)
	go func() { ended <- conn.Serve(receive) }()
	wait := sync.OnceValue(func() error { return <-ended })
	t.Cleanup(func() {
		_ = conn.ForceClose()
		_ = wait()
	})
	return wait
}

func ignore(fabric.Incoming) error { return nil }

// send returns where the message's fate will appear.
func send(conn fabric.Conn, scatter fabric.Scatter) <-chan error {
	done := make(chan error, 1)
	conn.Send(fabric.Message{Scatter: scatter, Confirm: true, Done: func(err error) { done <- err }})
	return done
}

func await[T any](t testing.TB, outcome <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-outcome:
	case <-time.After(patience):
		t.Fatal("nothing happened")
	}
	return value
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

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(data)
	return data
}
