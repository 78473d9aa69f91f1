package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

func pair(t *testing.T, fabricName string) (client, server *rpc.Hub) {
	return rpctest.NewHub(t, fabricName, rpctest.Options{}), rpctest.NewHub(t, fabricName, rpctest.Options{})
}

// acceptedSession returns the server's side of its only link.
func acceptedSession(server *rpc.Hub) *rpc.Session {
	return rpc.PeerOf(server.Links().Links()[0]).Current()
}

func echo(request *rpc.Incoming) { request.Reply(request.Message) }

func TestBodiesAndBuffersMakeTheRoundTrip(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		server.Handle("echo", rpc.Handler{Serve: echo})
		session := rpctest.Connect(t, client, server)
		assert.Equal(t, fabricName, session.Info().Fabric)
		pool := memory.NewSharedPool()
		defer pool.Close()

		sizes := []int{0, 1, 5000, 3 << 20}
		request := rpc.Request{Method: "echo", Message: rpc.Message{Body: []byte("hello")}}
		for i, size := range sizes {
			request.Buffers = append(request.Buffers, testkit.Filled(t, pool, size, byte(i)))
		}
		reply, err := session.Call(t.Context(), request)
		require.NoError(t, err)
		defer reply.Release()
		assert.Equal(t, "hello", string(reply.Body))
		require.Len(t, reply.Buffers, len(sizes))
		for i, size := range sizes {
			assert.True(t, bytes.Equal(bytes.Repeat([]byte{byte(i)}, size), reply.Buffers[i].Bytes()), "buffer %d", i)
		}
	})
}

func TestErrorsKeepCodeTextAndType(t *testing.T) {
	client, server := pair(t, "tcp")
	server.Handle("fail", rpc.Handler{Serve: func(r *rpc.Incoming) {
		r.Fail(&status.Error{Code: status.Unavailable, Message: "no disk", Type: "OSError"})
	}})
	server.Handle("panic", rpc.Handler{Serve: func(*rpc.Incoming) { panic("oops") }})
	session := rpctest.Connect(t, client, server)

	_, err := session.Call(t.Context(), rpc.Request{Method: "fail"})
	assert.Equal(t, &status.Error{Code: status.Unavailable, Message: "no disk", Type: "OSError"}, err)
	_, err = session.Call(t.Context(), rpc.Request{Method: "panic"})
	assert.Equal(t, status.Internal, status.CodeOf(err))
	_, err = session.Call(t.Context(), rpc.Request{Method: "missing"})
	assert.Equal(t, status.Unimplemented, status.CodeOf(err))
	assert.ErrorContains(t, err, `"missing"`)
	_, err = session.Call(t.Context(), rpc.Request{Method: "fail", Message: rpc.Message{Body: make([]byte, fabric.MaxHeaderBytes)}})
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
	assert.Zero(t, session.Peer().Link().Stats().Reconnections)
}

func TestEveryCallTakesEffectOnceWhileConnectionsBreak(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		const callers, callsEach = 8, 150
		client, server := pair(t, fabricName)
		var runs [2][callers * callsEach]atomic.Int32
		for side, hub := range []*rpc.Hub{server, client} {
			hub.Handle("count", rpc.Handler{Serve: func(r *rpc.Incoming) {
				n := binary.LittleEndian.Uint32(r.Body)
				runs[side][n].Add(1)
				if n%97 == 0 {
					r.Session.Peer().Link().Reconnect() // this reply is certain to be lost
				}
				echo(r)
			}})
		}
		sessions := []*rpc.Session{rpctest.Connect(t, client, server), nil}
		testkit.Eventually(t, func() bool { return acceptedSession(server) != nil })
		sessions[1] = acceptedSession(server)
		pool := memory.NewSharedPool()
		defer pool.Close()

		var all sync.WaitGroup
		for _, session := range sessions {
			for caller := range callers {
				all.Go(func() {
					for n := caller * callsEach; n < (caller+1)*callsEach; n++ {
						size := []int{10, 200 << 10}[rand.N(2)]
						reply, err := session.Call(t.Context(), rpc.Request{Method: "count", Message: rpc.Message{
							Body: binary.LittleEndian.AppendUint32(nil, uint32(n)), Buffers: []memory.Buffer{testkit.Filled(t, pool, size, byte(n))},
						}})
						if assert.NoError(t, err) {
							assert.Equal(t, size, bytes.Count(reply.Buffers[0].Bytes(), []byte{byte(n)}))
							reply.Release()
						}
					}
				})
			}
		}
		all.Wait()
		for side := range runs {
			for n := range runs[side] {
				require.EqualValues(t, 1, runs[side][n].Load(), "runs of call %d on side %d", n, side)
			}
		}
		assert.Positive(t, server.Metrics().Counter("rpc_response_cache_hits_total").Value())
		for _, session := range sessions {
			testkit.Eventually(t, func() bool { return session.Stats().CachedReplies == 0 })
		}
	})
}

func TestCancellationAndDeadlinesReachTheHandler(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		started, ended := make(chan struct{}, 1), make(chan status.Code, 1)
		server.Handle("wait", rpc.Handler{Serve: rpc.Blocking(func(ctx context.Context, _ *rpc.Incoming) (rpc.Message, error) {
			started <- struct{}{}
			<-ctx.Done()
			ended <- status.CodeOf(status.FromContext(ctx))
			return rpc.Message{}, status.FromContext(ctx)
		})})
		session := rpctest.Connect(t, client, server)

		for _, breakFirst := range []bool{false, true} {
			outcome := make(chan error, 1)
			call := session.Start(rpc.Request{Method: "wait"}, func(_ rpc.Message, err error) { outcome <- err })
			<-started
			if breakFirst {
				session.Peer().Link().Reconnect()
			}
			call.Cancel()
			assert.Equal(t, status.Cancelled, <-ended)
			assert.Equal(t, status.Cancelled, status.CodeOf(<-outcome))
		}

		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := session.Call(ctx, rpc.Request{Method: "wait"})
		assert.Equal(t, status.DeadlineExceeded, status.CodeOf(err))
		assert.Equal(t, status.DeadlineExceeded, <-ended)
		testkit.Eventually(t, func() bool { return acceptedSession(server).Stats().CachedReplies == 0 })
	})
}

func TestASuccessThatComesTooLateCanBeUndone(t *testing.T) {
	client, server := pair(t, "tcp")
	requests := make(chan *rpc.Incoming, 1)
	ctx, cancel := context.WithCancel(t.Context())
	server.Handle("create", rpc.Handler{Serve: func(r *rpc.Incoming) {
		requests <- r
		cancel()
	}})
	late := make(chan string, 1)
	_, err := rpctest.Connect(t, client, server).Call(ctx, rpc.Request{Method: "create", Late: func(m rpc.Message) { late <- string(m.Body) }})
	assert.Equal(t, status.Cancelled, status.CodeOf(err))
	(<-requests).Reply(rpc.Message{Body: []byte("handle")})
	assert.Equal(t, "handle", <-late)
}

func TestScattersLandWhereEachSideSays(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		stored := make([]byte, 6)
		var placed atomic.Int32
		server.Handle("swap", rpc.Handler{
			Place: func(_ *rpc.Session, body []byte, _ int) (fabric.Scatter, error) {
				if len(body) > 0 {
					return fabric.Scatter{}, status.Errorf(status.NotFound, "no such place")
				}
				placed.Add(1)
				return fabric.Scatter{Pieces: [][]byte{stored[3:], stored[:3]}}, nil
			},
			Serve: func(r *rpc.Incoming) {
				r.Session.Peer().Link().Reconnect()
				r.Reply(rpc.Message{Scatter: fabric.Scatter{Pieces: [][]byte{stored}}})
			},
		})
		session := rpctest.Connect(t, client, server)
		got := make([]byte, 6)
		request := rpc.Request{Method: "swap", Into: fabric.Scatter{Pieces: [][]byte{got[:1], got[1:]}}}
		request.Scatter.Pieces = [][]byte{[]byte("ab"), []byte("cdef")}
		_, err := session.Call(t.Context(), request)
		require.NoError(t, err)
		assert.Equal(t, "defabc", string(got))
		assert.EqualValues(t, 1, placed.Load(), "a request that was served must not be written again")

		request.Body = []byte("elsewhere")
		_, err = session.Call(t.Context(), request)
		assert.Equal(t, status.NotFound, status.CodeOf(err))
	})
}

func TestARestartedPeerIsANewOne(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		address := server.Address()
		arrived := make(chan struct{})
		server.Handle("work", rpc.Handler{Serve: func(*rpc.Incoming) { close(arrived) }})
		first := rpctest.Connect(t, client, server)
		outcome := make(chan error, 1)
		first.Start(rpc.Request{Method: "work"}, func(_ rpc.Message, err error) { outcome <- err })
		<-arrived

		// A crash says no farewell.
		require.NoError(t, server.StopListening())
		server.Links().Links()[0].Reconnect()
		var reran atomic.Bool
		reborn := rpctest.NewHub(t, fabricName, rpctest.Options{Listen: address})
		reborn.Handle("work", rpc.Handler{Serve: func(*rpc.Incoming) { reran.Store(true) }})
		reborn.Handle("echo", rpc.Handler{Serve: echo})

		err := <-outcome
		assert.Equal(t, status.Unavailable, status.CodeOf(err))
		assert.ErrorContains(t, err, address)
		assert.ErrorContains(t, err, "restarted")
		second, err := first.Peer().Session(t.Context())
		require.NoError(t, err)
		assert.NotEqual(t, first.Info().Life, second.Info().Life)
		_, err = second.Call(t.Context(), rpc.Request{Method: "echo"})
		require.NoError(t, err)
		assert.False(t, reran.Load(), "a call to the old incarnation reached the new one")
		_, err = first.Call(t.Context(), rpc.Request{Method: "echo"})
		assert.ErrorContains(t, err, "restarted")
	})
}

func TestAPeerThatLeavesEndsTheSessionAtOnce(t *testing.T) {
	rpctest.OnEveryFabric(t, func(t *testing.T, fabricName string) {
		client, server := pair(t, fabricName)
		session := rpctest.Connect(t, client, server)
		server.Close()
		<-session.Context().Done()
		assert.ErrorIs(t, session.Err(), fabric.ErrPeerClosed)
		assert.Len(t, client.Links().Links(), 1, "a link that is retained keeps redialing")
		session.Peer().Release()
		testkit.Eventually(t, func() bool { return len(client.Links().Links()) == 0 })
	})
}

// The kernel reads a large buffer until the peer has it, which may be after the session.
func TestTheBuffersOfAnUnansweredCallAreNeverReused(t *testing.T) {
	client, server := pair(t, "tcp")
	arrived := make(chan struct{})
	server.Handle("echo", rpc.Handler{Serve: echo})
	server.Handle("hang", rpc.Handler{Serve: func(request *rpc.Incoming) {
		request.Release()
		close(arrived)
	}})
	session, pool := rpctest.Connect(t, client, server), memory.NewSharedPool()
	defer pool.Close()
	neighbour := testkit.Filled(t, pool, 1<<20, 0) // keeps the segment mapped
	defer neighbour.Release()
	segmentAfter := func(method string) *memory.Segment {
		reply, _ := session.Call(t.Context(), rpc.Request{Method: method, Message: rpc.Message{Buffers: []memory.Buffer{testkit.Filled(t, pool, 1<<20, 1)}}})
		reply.Release()
		next := testkit.Filled(t, pool, 1<<20, 2)
		defer next.Release()
		segment, _ := next.Segment()
		return segment
	}
	first, _ := neighbour.Segment()
	assert.Same(t, first, segmentAfter("echo"))
	go func() {
		<-arrived
		server.Close()
	}()
	assert.NotSame(t, first, segmentAfter("hang"))
}

func TestCallsBeyondTheLimitAreRefusedAtOnce(t *testing.T) {
	client, server := pair(t, "tcp")
	server.Handle("never", rpc.Handler{Serve: func(*rpc.Incoming) {}})
	session := rpctest.Connect(t, client, server)
	var finished atomic.Int32
	for range rpc.MaxCalls {
		session.Start(rpc.Request{Method: "never"}, func(rpc.Message, error) { finished.Add(1) })
	}
	_, err := session.Call(t.Context(), rpc.Request{Method: "never"})
	assert.Equal(t, status.ResourceExhausted, status.CodeOf(err))
	assert.Zero(t, finished.Load())
	client.Close()
	assert.EqualValues(t, rpc.MaxCalls, finished.Load())
}

func BenchmarkEmptyCall(b *testing.B) {
	for _, fabricName := range rpctest.Fabrics {
		b.Run(fabricName, func(b *testing.B) {
			server := rpctest.NewHub(b, fabricName, rpctest.Options{})
			server.Handle("echo", rpc.Handler{Serve: echo})
			session := rpctest.Connect(b, rpctest.NewHub(b, fabricName, rpctest.Options{}), server)
			b.ReportAllocs()
			for b.Loop() {
				if _, err := session.Call(b.Context(), rpc.Request{Method: "echo"}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
