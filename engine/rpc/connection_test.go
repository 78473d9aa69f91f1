package rpc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestAConnectionsContextEndsWhenItBreaks(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		session := rpctest.Connect(t, client, server)
		first := testkit.Must(session.Connection(t.Context()))
		require.NoError(t, first.Err())
		session.Peer().Link().Reconnect()
		testkit.Receive(t, first.Done())
		second := testkit.Must(session.Connection(t.Context()))
		require.NoError(t, second.Err())

		server.Close()
		testkit.Receive(t, second.Done())
		testkit.RequireCode(t, status.Unavailable, testkit.ErrOf(session.Connection(t.Context())))
	})
}

// A socket may still be reading it, and the peer would take whatever is written there next for the reply.
func TestTheMemoryOfAKeptReplyIsReusedOnlyIfThatWasAcknowledged(t *testing.T) {
	for _, acknowledged := range []bool{true, false} {
		const size = 32 << 20
		client, server := pair(t, "tcp")
		pool := memory.NewSharedPool()
		defer pool.Close()
		sent, released := testkit.Filled(t, pool, size, 7), make(chan struct{})
		server.Handle("get", rpc.Handler{Serve: func(r *rpc.Incoming) {
			r.Reply(rpc.Message{Buffers: []memory.Buffer{sent.Retain()}, Kept: true})
			close(released)
		}})
		valve := rpctest.NewValve(t, server.Address())
		session := testkit.Must(client.Connect(t.Context(), valve.Address()))
		if acknowledged {
			testkit.Must(session.Call(t.Context(), rpc.Request{Method: "get"})).Release()
			testkit.Eventually(t, func() bool { return acceptedSession(server).Stats().CachedReplies == 0 })
		} else {
			defer valve.Shut()()
			session.Start(rpc.Request{Method: "get"}, func(reply rpc.Message, _ error) { reply.Release() })
		}
		testkit.Receive(t, released)
		server.Close()
		segment, _ := sent.Segment()
		sent.Release()
		next := testkit.Must(pool.Alloc(size))
		nextSegment, _ := next.Segment()
		assert.Equal(t, acknowledged, segment == nextSegment)
		next.Release()
	}
}
