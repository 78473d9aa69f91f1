package rpc_test

import (
	"bytes"
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric/tcp"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

const (
	deadCalls = 8
	deadBytes = 32 << 20
)

// slowLink is a session through a valve. Its one large buffer has a count of those in use.
type slowLink struct {
	*rpctest.Valve
	server  *rpc.Hub
	session *rpc.Session
	data    memory.Buffer
	inUse   atomic.Int32
}

func onSlowLinks(t *testing.T, test func(t *testing.T, l *slowLink, giveUp func())) {
	for _, tt := range []struct {
		name                 string
		checksums, reconnect bool
	}{{"plain", false, false}, {"with checksums", true, false}, {"across a reconnection", false, true}} {
		t.Run(tt.name, func(t *testing.T) {
			l := &slowLink{server: rpctest.NewHub(t, "tcp", rpctest.Options{Checksums: tt.checksums})}
			l.server.Handle("echo", rpc.Handler{Serve: echo})
			l.Valve = rpctest.NewValve(t, l.server.Address())
			peer, err := rpctest.NewHub(t, "tcp", rpctest.Options{}).Dial(t.Context(), l.Address())
			require.NoError(t, err)
			l.session, err = peer.Session(t.Context())
			require.NoError(t, err)
			l.data = memory.Wrap(make([]byte, deadBytes), nil)

			open := l.Shut()
			defer open()
			test(t, l, func() {
				if tt.reconnect {
					peer.Link().Reconnect()
				}
				open()
			})
			testkit.Eventually(t, func() bool { return l.session.Stats().CallsInFlight == 0 && l.inUse.Load() == 0 })
			testkit.Eventually(t, func() bool { return acceptedSession(l.server).Stats().CachedReplies == 0 })
			assert.Less(t, l.Bytes(), deadBytes, "not even the messages that had begun cross whole")

			live := bytes.Repeat([]byte("live"), 1<<20)
			reply, err := l.session.Call(t.Context(), rpc.Request{Method: "echo", Message: rpc.Message{Buffers: []memory.Buffer{memory.Wrap(live, nil)}}})
			require.NoError(t, err)
			defer reply.Release()
			assert.True(t, bytes.Equal(live, reply.Buffers[0].Bytes()))
		})
	}
}

func (l *slowLink) large() rpc.Message {
	l.inUse.Add(1)
	return rpc.Message{Buffers: []memory.Buffer{memory.Wrap(l.data.Bytes(), func() { l.inUse.Add(-1) })}}
}

func TestRequestsThatTimedOutDoNotCrossTheLink(t *testing.T) {
	onSlowLinks(t, func(t *testing.T, l *slowLink, open func()) {
		l.server.Handle("work", rpc.Handler{Serve: func(*rpc.Incoming) { t.Error("a call ran that never arrived whole") }})
		for range deadCalls {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			_, err := l.session.Call(ctx, rpc.Request{Method: "work", Message: l.large()})
			cancel()
			require.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
		}
		// Only the one that has begun on each lane waits for the link.
		testkit.Eventually(t, func() bool { return l.inUse.Load() <= tcp.DefaultStreams })
		open()
	})
}

func TestRepliesThatNobodyWaitsForDoNotCrossTheLink(t *testing.T) {
	for name, repeatable := range map[string]bool{"cached": false, "repeatable": true} {
		t.Run(name, func(t *testing.T) {
			onSlowLinks(t, func(t *testing.T, l *slowLink, open func()) {
				var runs atomic.Int32
				cancels := make(chan func(), 1)
				l.server.Handle("work", rpc.Handler{Repeatable: repeatable, Serve: func(r *rpc.Incoming) {
					runs.Add(1)
					r.Reply(l.large())
					(<-cancels)()
				}})
				for range deadCalls {
					ctx, cancel := context.WithCancel(t.Context())
					cancels <- cancel
					_, err := l.session.Call(ctx, rpc.Request{Method: "work"})
					require.Equal(t, status.Cancelled, status.CodeOf(err))
				}
				held := int32(tcp.DefaultStreams)
				if !repeatable {
					// A lane's first reply may fit into its socket once it is cut short.
					// The cache keeps that one too, until the caller has read it.
					held *= 2
				}
				testkit.Eventually(t, func() bool { return l.inUse.Load() <= held })
				open()
				testkit.Eventually(t, func() bool { return l.session.Stats().CallsInFlight == 0 })
				assert.EqualValues(t, deadCalls, runs.Load())
			})
		})
	}
}

func TestALargeReplyStillComesToWhoeverMustUndoIt(t *testing.T) {
	client, server := pair(t, "tcp")
	ctx, cancel := context.WithCancel(t.Context())
	server.Handle("create", rpc.Handler{Serve: rpc.Blocking(func(ctx context.Context, _ *rpc.Incoming) (rpc.Message, error) {
		cancel()
		<-ctx.Done()
		return rpc.Message{Body: make([]byte, 1<<20)}, nil
	})})
	late := make(chan int, 1)
	_, err := rpctest.Connect(t, client, server).Call(ctx, rpc.Request{Method: "create", Late: func(m rpc.Message) { late <- len(m.Body) }})
	assert.Equal(t, status.Cancelled, status.CodeOf(err))
	assert.Equal(t, 1<<20, <-late)
}

func TestACancelledCallRunsAtMostOnceAndSaysWhetherItDid(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		const rounds, calls = 20, 12
		client, server := pair(t, fabricName)
		var runs [rounds * calls]atomic.Int32
		server.Handle("count", rpc.Handler{Serve: func(r *rpc.Incoming) {
			runs[r.Body[0]].Add(1)
			assert.Equal(t, r.Buffers[0].Len(), bytes.Count(r.Buffers[0].Bytes(), r.Body))
			r.Release()
			r.Reply(rpc.Message{})
		}})
		session, pool := rpctest.Connect(t, client, server), memory.NewSharedPool()
		defer pool.Close()
		var outcomes [rounds * calls]chan error
		for n := range outcomes {
			outcomes[n] = make(chan error, 1)
			buffer := testkit.Filled(t, pool, []int{10, 30 << 10, 300 << 10, 3 << 20}[n%4], byte(n))
			request := rpc.Request{Method: "count", Message: rpc.Message{Body: []byte{byte(n)}, Buffers: []memory.Buffer{buffer}}}
			call := session.Start(request, func(_ rpc.Message, err error) { outcomes[n] <- err })
			if n%3 > 0 {
				time.AfterFunc(time.Duration(n%7)*200*time.Microsecond, call.Cancel)
			}
			if n%(2*calls) == calls {
				session.Peer().Link().Reconnect()
			}
		}
		for n, outcome := range outcomes {
			if err := <-outcome; err == nil || n%3 == 0 {
				require.EqualValues(t, 1, runs[n].Load(), "call %d: %v", n, err)
			} else {
				require.Equal(t, status.Cancelled, status.CodeOf(err), "call %d: %v", n, err)
				require.Zero(t, runs[n].Load(), "call %d", n)
			}
		}
	})
}
