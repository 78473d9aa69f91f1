package hccl

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/status"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

func TestNativeConnectionCarriesHeadersAndBuffersBothWays(t *testing.T) {
	p := connect(t, Config{Native: true, Config: stream.Config{Secret: "s", Checksums: true}})
	assert.Equal(t, Name, p.far.Info().Fabric)
	assert.True(t, p.far.Info().Native)
	assert.Equal(t, "127.0.0.2", p.far.Info().Remote.Addr().String())
	conntest.Serve(t, p.far, func(in fabric.Incoming) error {
		buffers, err := in.Read(fabric.Scatter{})
		p.far.Send(fabric.Message{Header: bytes.Clone(in.Header()), Buffers: buffers})
		return err
	})
	sizes := []int{1, 100, 5000, ringBytes - 100, 3*ringBytes + 1, 7, chunkBytes}
	echoed := make(chan []byte, len(sizes))
	conntest.Serve(t, p.near, func(in fabric.Incoming) error {
		buffers, err := in.Read(fabric.Scatter{})
		defer memory.ReleaseAll(buffers)
		if err == nil {
			echoed <- bytes.Clone(buffers[0].Bytes())
		}
		return err
	})
	var sent [][]byte
	for i, size := range sizes {
		sent = append(sent, testkit.RandomBytes(size))
		p.near.Send(fabric.Message{Header: []byte("echo"), Buffers: []memory.Buffer{memory.Wrap(sent[i], nil)}})
	}
	for _, data := range sent {
		require.True(t, bytes.Equal(data, testkit.Receive(t, echoed)), "%d bytes", len(data))
	}
}

func TestNativeGateClosesWhileThePeerIsStalledAndTheConnectionStaysSound(t *testing.T) {
	p := connect(t, Config{Native: true, Config: stream.Config{Silence: time.Minute}})
	conntest.Serve(t, p.near, conntest.Ignore)
	destinations, outcomes := receiveInto(t, p.far)
	var gate memory.Gate
	done := send(p.near, whole(testkit.RandomBytes(3*ringBytes), &gate))
	testkit.Eventually(t, func() bool { return p.near.(nativeConn).Traffic()["sends"] > ringBytes/chunkBytes })
	closeGate(t, &gate)
	destinations <- whole(make([]byte, 3*ringBytes), nil)
	assert.ErrorIs(t, testkit.Receive(t, outcomes), fabric.ErrWithdrawn)
	assert.ErrorIs(t, testkit.Receive(t, done), fabric.ErrFenced)
	destinations <- fabric.Scatter{}
	assert.NoError(t, testkit.Receive(t, send(p.near, fabric.Scatter{})))
}

func TestNativePeerSeesEitherCloseAtOnce(t *testing.T) {
	config := Config{Native: true, Config: stream.Config{Silence: time.Hour}}
	p := connect(t, config)
	conntest.Serve(t, p.near, conntest.Ignore)
	ended := conntest.Serve(t, p.far, conntest.Ignore)
	require.NoError(t, p.near.Close())
	assert.ErrorIs(t, ended(), fabric.ErrPeerClosed)

	p = connect(t, config)
	ended = conntest.Serve(t, p.far, conntest.Ignore)
	require.NoError(t, p.near.ForceClose())
	assert.ErrorContains(t, ended(), "hung up")
}

func TestNativeHeartbeatsFindAFrozenPeer(t *testing.T) {
	p := connect(t, Config{Native: true, Config: stream.Config{Silence: 100 * time.Millisecond}})
	assert.ErrorContains(t, conntest.Serve(t, p.near, conntest.Ignore)(), "silent")
}

func TestNativeRefusalReachesTheDialer(t *testing.T) {
	network := hccltest.NewNetwork()
	listener, err := newSide(t, network, Config{Native: true, Config: stream.Config{Secret: "a"}}).Listen("127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	client := newSide(t, network, Config{Native: true, Config: stream.Config{Secret: "b"}})
	testkit.Eventually(t, func() bool { // a stalled machine may miss the short while for which the refusal is on offer
		_, err := client.Dial(testkit.Within(t, testkit.Timeout), fabric.Route{Remote: listener.Address()})
		return status.CodeOf(err) == status.Unauthenticated
	})
}
