package rpctest

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/tcp"
)

// Valve is a relay for one link of the tcp fabric. It stands in for a slow link
// without a clock: while it is shut, only the lane of small messages moves.
type Valve struct {
	listener net.Listener
	shut     sync.RWMutex
	bytes    atomic.Int64
}

// NewValve returns an open valve before a node. It must be open when the test ends.
func NewValve(t testing.TB, target string) *Valve {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	v := &Valve{listener: listener}
	go func() {
		for n := 0; ; n++ {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", target)
			if err != nil {
				_ = near.Close()
				continue
			}
			bulk := n%(1+tcp.DefaultStreams) > 0
			go v.pump(near, far, bulk)
			go v.pump(far, near, bulk)
		}
	}()
	return v
}

func (v *Valve) pump(from, to net.Conn, bulk bool) {
	defer to.Close()
	data := make([]byte, 128<<10)
	_ = from.(*net.TCPConn).SetReadBuffer(len(data))
	for {
		n, err := from.Read(data)
		if err != nil {
			return
		}
		if bulk {
			v.shut.RLock()
			v.shut.RUnlock() //nolint:staticcheck // it only waits
		}
		v.bytes.Add(int64(n))
		if _, err := to.Write(data[:n]); err != nil {
			return
		}
	}
}

// Address is what to dial.
func (v *Valve) Address() string { return v.listener.Addr().String() }

// Shut holds large messages back until open is called, which may be repeated.
func (v *Valve) Shut() (open func()) {
	v.shut.Lock()
	return sync.OnceFunc(v.shut.Unlock)
}

// Bytes counts what has passed, in both directions.
func (v *Valve) Bytes() int { return int(v.bytes.Load()) }
