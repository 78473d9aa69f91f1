// Package rpctest sets up hubs for the tests of services.
package rpctest

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/auto"
	"podlink/engine/fabric/inproc"
	"podlink/engine/fabric/shm"
	"podlink/engine/fabric/tcp"
	"podlink/engine/internal/random"
	"podlink/engine/internal/timers"
	"podlink/engine/link"
	"podlink/engine/rpc"
)

// Fabrics lists the fabrics that need no vendor library.
var Fabrics = []string{inproc.Name, shm.Name, tcp.Name}

// OnEveryFabric runs a test once for each of Fabrics.
func OnEveryFabric(t *testing.T, test func(t *testing.T, fabricName string)) {
	for _, name := range Fabrics {
		t.Run(name, func(t *testing.T) { test(t, name) })
	}
}

// Options changes a hub from the usual.
type Options struct {
	// Listen is "127.0.0.1:0" if empty.
	Listen string
	// PeerTimeout is a minute if 0, so that a busy machine loses no peer.
	PeerTimeout time.Duration
	Checksums   bool
	Features    []rpc.Feature
}

// NewHub returns a listening hub that is closed with the test.
func NewHub(t testing.TB, fabricName string, options Options) *rpc.Hub {
	t.Helper()
	if options.Listen == "" {
		options.Listen = "127.0.0.1:0"
	}
	if options.PeerTimeout == 0 {
		options.PeerTimeout = time.Minute
	}
	var config tcp.Config
	config.Identity = fabric.Identity{Life: random.Uint64(), ClusterID: random.Uint64()}
	config.Silence, config.Checksums, config.Log = timers.Silence(options.PeerTimeout), options.Checksums, slog.New(slog.DiscardHandler)
	hub := rpc.NewHub(link.Config{
		Fabric: map[string]fabric.Fabric{
			inproc.Name: auto.New(config), shm.Name: auto.NewShmOnly(config), tcp.Name: tcp.New(config),
		}[fabricName],
		ClusterID: config.Identity.ClusterID, PeerTimeout: options.PeerTimeout,
	})
	t.Cleanup(hub.Close)
	for _, feature := range options.Features {
		hub.Offer(feature)
	}
	require.NoError(t, hub.Listen(options.Listen))
	return hub
}

// Connect links one hub to another and returns the dialer's session.
func Connect(t testing.TB, from, to *rpc.Hub) *rpc.Session {
	t.Helper()
	peer, err := from.Dial(t.Context(), to.Address())
	require.NoError(t, err)
	session, err := peer.Session(t.Context())
	require.NoError(t, err)
	return session
}

// Crash makes a hub vanish from a session's view, with no farewell, and returns the
// address that it has left free.
func Crash(t testing.TB, hub *rpc.Hub, from *rpc.Session) (address string) {
	t.Helper()
	address = hub.Address()
	require.NoError(t, hub.StopListening())
	from.Peer().Link().Reconnect()
	require.False(t, from.Peer().Link().AwaitReturn(t.Context()))
	return address
}
