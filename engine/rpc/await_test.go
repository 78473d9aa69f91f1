package rpc_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/inproc"
	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
)

// inprocHub uses no socket, so it runs on the fake clock.
func inprocHub(t *testing.T, incarnation uint64, peerTimeout time.Duration) *rpc.Hub {
	hub := rpc.NewHub(link.Config{Fabric: inproc.New(fabric.Identity{Life: incarnation}), PeerTimeout: peerTimeout})
	t.Cleanup(hub.Close)
	return hub
}

// lostPeer returns a peer that has closed, and whose link keeps dialing.
func lostPeer(t *testing.T, peerTimeout time.Duration) *rpc.Peer {
	server := inprocHub(t, 1, 0)
	require.NoError(t, server.Listen("127.0.0.1:0"))
	s, err := inprocHub(t, 2, peerTimeout).Connect(t.Context(), server.Address())
	require.NoError(t, err)
	server.Close()
	<-s.Context().Done()
	return s.Peer()
}

func TestAwaitGivesUpAtItsLimit(t *testing.T) {
	const callerGivesUp = 2 * time.Minute
	for _, tt := range []struct {
		name                      string
		peerTimeout, limit, takes time.Duration
		code                      status.Code
	}{
		{"the default peer time-out", 0, 0, link.DefaultPeerTimeout, status.Unavailable},
		{"a longer peer time-out", time.Minute, 0, time.Minute, status.Unavailable},
		{"a limit of its own", time.Minute, time.Second, time.Second, status.Unavailable},
		{"no limit but the caller's", time.Second, -1, callerGivesUp, status.DeadlineExceeded},
	} {
		t.Run(tt.name, func(t *testing.T) {
			fakeclock.Run(t, func(t *testing.T) {
				peer, start := lostPeer(t, tt.peerTimeout), time.Now()
				ctx, stop := context.WithTimeout(t.Context(), callerGivesUp)
				defer stop()
				_, err := peer.Await(ctx, tt.limit)
				assert.Equal(t, tt.code, status.CodeOf(err))
				assert.ErrorContains(t, err, peer.Address())
				assert.Equal(t, tt.takes, time.Since(start))
			})
		})
	}
}

func TestAwaitReturnsTheSessionOfAPeerThatComesBack(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		peer, restarted := lostPeer(t, time.Minute), inprocHub(t, 3, 0)
		time.AfterFunc(50*time.Second, func() { assert.NoError(t, restarted.Listen(peer.Address())) })
		s, err := peer.Await(t.Context(), 0)
		require.NoError(t, err)
		assert.EqualValues(t, 3, s.Info().Life)
	})
}
