package rpc_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestOnlyCallsThatWereNotSentOrAreHarmlessGoToThePeersNextIncarnation(t *testing.T) {
	client, server := pair(t, "tcp")
	arrived := make(chan struct{})
	server.Handle("work", rpc.Handler{Serve: func(*rpc.Incoming) { arrived <- struct{}{} }})
	first := rpctest.Connect(t, client, server)
	start := func(harmless bool) <-chan error {
		outcome := make(chan error, 1)
		go func() {
			_, err := first.Peer().Call(t.Context(), rpc.Request{Method: "work", Harmless: harmless})
			outcome <- err
		}()
		return outcome
	}
	sent, harmless := start(false), start(true)
	<-arrived
	<-arrived

	address := rpctest.Crash(t, server, first)
	unsent := start(false)
	testkit.Eventually(t, func() bool { return first.Stats().CallsInFlight == 3 })
	var runs atomic.Int32
	reborn := rpctest.NewHub(t, "tcp", rpctest.Options{})
	reborn.Handle("work", rpc.Handler{Serve: func(r *rpc.Incoming) {
		runs.Add(1)
		r.Reply(rpc.Message{})
	}})
	require.NoError(t, reborn.StopListening())
	require.NoError(t, reborn.Listen(address))

	assert.Equal(t, status.Unavailable, status.CodeOf(<-sent))
	assert.NoError(t, <-harmless)
	assert.NoError(t, <-unsent)
	assert.EqualValues(t, 2, runs.Load())
}

func TestRefreshFindsOutWhetherThePeerHasRestarted(t *testing.T) {
	client, server := pair(t, "tcp")
	first := rpctest.Connect(t, client, server)
	address := rpctest.Crash(t, server, first)
	assert.Same(t, first, first.Peer().Refresh(t.Context()))
	rpctest.NewHub(t, "tcp", rpctest.Options{Listen: address})
	next := first.Peer().Refresh(t.Context())
	require.NotNil(t, next)
	assert.NotEqual(t, first.Info().Life, next.Info().Life)
}
