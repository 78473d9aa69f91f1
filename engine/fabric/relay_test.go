package fabric_test

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/tcp"
	"podlink/engine/status"
	"podlink/tests/testkit/conntest"
)

// startRelay forwards connections to target. alter gets the bytes of the n-th
// connection in both directions, and returns those to pass on.
func startRelay(t *testing.T, target string, alter func(n int, outbound bool, data []byte) []byte) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	pump := func(n int, outbound bool, from, to net.Conn) {
		defer to.Close()
		for data := make([]byte, 64<<10); ; {
			size, err := from.Read(data)
			if err != nil {
				return
			}
			_, _ = to.Write(alter(n, outbound, data[:size]))
		}
	}
	go func() {
		for n := 0; ; n++ {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			if far, err := net.Dial("tcp", target); assert.NoError(t, err) {
				go pump(n, true, near, far)
				go pump(n, false, far, near)
			}
		}
	}()
	return listener.Addr().String()
}

func TestAFlippedBitAnywhereInAFrameIsCaught(t *testing.T) {
	config := newConfig()
	config.Checksums, config.Silence = true, 24*time.Hour // one side's wish is enough, and no heartbeat shifts the bytes
	plain := newConfig()
	plain.Silence = config.Silence
	listener := listen(t, tcp.New(plain))
	const frameBytes = 24 + len("header") + 4 + len("payload") + 8
	for position := range frameBytes {
		var armed atomic.Bool
		address := startRelay(t, listener.Address(), func(_ int, outbound bool, data []byte) []byte {
			if outbound && armed.Swap(false) && assert.Len(t, data, frameBytes) {
				data[position] ^= 0x10
			}
			return data
		})
		near, far := connect(t, tcp.New(config), listener, address)
		armed.Store(true)
		near.Send(fabric.Message{Header: []byte("header"), Scatter: conntest.Whole([]byte("payload"))})
		arrivals := make(chan received, 1)
		assert.ErrorContains(t, <-serve(far, collect(arrivals)), "checksum", "byte %d", position)
		if len(arrivals) > 0 {
			assert.Equal(t, status.Unavailable, status.CodeOf((<-arrivals).err), "byte %d", position)
		}
	}
}

func TestHeartbeatsFindAStalledLane(t *testing.T) {
	for name, stalls := range map[string]func(lane int) bool{
		"every lane":      func(int) bool { return true },
		"only bulk lanes": func(lane int) bool { return lane > 0 },
	} {
		t.Run(name, func(t *testing.T) {
			quick := newConfig()
			quick.Silence = 400 * time.Millisecond
			listener := listen(t, tcp.New(quick))
			var stalled atomic.Bool
			address := startRelay(t, listener.Address(), func(lane int, _ bool, data []byte) []byte {
				if stalled.Load() && stalls(lane) {
					return nil
				}
				return data
			})
			near, far := connect(t, tcp.New(newConfig()), listener, address)
			serve(near, conntest.Ignore)
			ended := serve(far, conntest.Ignore)
			select {
			case err := <-ended:
				t.Fatalf("an idle connection broke: %v", err)
			case <-time.After(3 * quick.Silence):
			}
			stalled.Store(true)
			near.Send(fabric.Message{Header: []byte("x"), Scatter: conntest.Whole(make([]byte, 1<<20))})
			assert.ErrorContains(t, <-ended, "silent for 400ms")
		})
	}
}

func TestNeitherTheSecretNorWithTLSThePayloadCrossesTheWire(t *testing.T) {
	const secret, payload = "correct horse battery", "the weights themselves"
	authority := newAuthority(t)
	for _, withTLS := range []bool{false, true} {
		newFabric := func() fabric.Fabric {
			config := newConfig()
			if config.Secret = secret; withTLS {
				config.TLS = authority.issue(t, authority)
			}
			return tcp.New(config)
		}
		var mu sync.Mutex
		var seen []byte
		listener := listen(t, newFabric())
		near, far := connect(t, newFabric(), listener, startRelay(t, listener.Address(), func(_ int, _ bool, data []byte) []byte {
			mu.Lock()
			defer mu.Unlock()
			seen = append(seen, data...)
			return data
		}))
		serve(near, conntest.Ignore)
		serve(far, conntest.Ignore)
		require.NoError(t, <-conntest.Send(near, fabric.Message{Scatter: conntest.Whole([]byte(payload)), Confirm: true}))
		mu.Lock()
		assert.False(t, bytes.Contains(seen, []byte(secret)))
		assert.Equal(t, !withTLS, bytes.Contains(seen, []byte(payload)))
		mu.Unlock()
	}
}
