package call_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func connect(t *testing.T, fabricName string) (server *rpc.Hub, s *rpc.Session) {
	server = rpctest.NewHub(t, fabricName, rpctest.Options{})
	return server, rpctest.Connect(t, rpctest.NewHub(t, fabricName, rpctest.Options{}), server)
}

func newDoubleMethod() *call.Method[int, int] {
	return &call.Method[int, int]{Name: "test.double", Request: call.U64[int], Reply: call.U64[int]}
}

func double(_ *rpc.Session, n int) (int, error) {
	if n < 0 {
		return 0, status.Errorf(status.OutOfRange, "negative")
	}
	return 2 * n, nil
}

func TestEachKindOfHandlerAnswersFailsAndRefusesMalformedRequests(t *testing.T) {
	m := newDoubleMethod()
	for name, serve := range map[string]func(*rpc.Hub){
		"inline": func(hub *rpc.Hub) { m.ServeInline(hub, double) },
		"blocking": func(hub *rpc.Hub) {
			m.ServeBlocking(hub, func(_ context.Context, from *rpc.Session, n int) (int, error) { return double(from, n) })
		},
		"later": func(hub *rpc.Hub) {
			m.Serve(hub, func(in *rpc.Incoming, n int) error {
				reply, err := double(in.Session, n)
				if err == nil {
					go m.Answer(in, reply)
				}
				return err
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			server, s := connect(t, "tcp")
			serve(server)
			assert.Equal(t, 42, testkit.Must(m.Call(t.Context(), s, 21)))
			testkit.RequireCode(t, status.OutOfRange, testkit.ErrOf(m.Call(t.Context(), s, -1)), "negative")
			testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(s.Call(t.Context(), rpc.Request{Method: m.Name})), "malformed")
		})
	}
}

func TestBuffersAreReleasedOnceWhetherTheReplyIsReadRefusedOrIgnored(t *testing.T) {
	echo := call.Method[[]memory.Buffer, []memory.Buffer]{Name: "test.echo", Request: call.Buffers, Reply: call.Buffers, ReleaseReply: memory.ReleaseAll}
	expectsNothing := call.Method[[]memory.Buffer, call.None]{Name: echo.Name, Request: call.Buffers}
	server, s := connect(t, "inproc") // it hands the caller's own buffers over
	echo.ServeInline(server, func(_ *rpc.Session, buffers []memory.Buffer) ([]memory.Buffer, error) {
		return memory.RetainAll(buffers), nil
	})
	var freed atomic.Bool
	sent := []memory.Buffer{memory.Wrap([]byte("data"), func() { freed.Store(true) })}

	echo.Post(s, sent)
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(expectsNothing.Call(t.Context(), s, sent)), "left over")
	reply := testkit.Must(echo.Call(t.Context(), s, sent))
	memory.ReleaseAll(sent)
	require.False(t, freed.Load())
	assert.Equal(t, "data", string(reply[0].Bytes()))
	memory.ReleaseAll(reply)
	testkit.Eventually(t, freed.Load)
}

func TestAScatterGoesWhereItIsPlacedAndComesBackIntoTheCallers(t *testing.T) {
	scatter := func(c *call.Coder, data *[]byte) { c.Message().Scatter.Pieces = [][]byte{*data} }
	m := call.Method[[]byte, []byte]{Name: "test.bounce", Request: scatter, Reply: scatter, Repeatable: true}
	server, s := connect(t, "tcp")
	stored, got := make([]byte, 4), make([]byte, 4)
	m.ServePlaced(server, func(_ *rpc.Session, _ []byte, size int) (fabric.Scatter, error) {
		return fabric.Scatter{Pieces: [][]byte{stored[:size]}}, nil
	}, func(in *rpc.Incoming, _ []byte) error {
		m.Answer(in, stored)
		return nil
	})
	done := make(chan error, 1)
	m.Start(s, []byte("data"), call.Options{Into: fabric.Scatter{Pieces: [][]byte{got}}}, func(_ []byte, err error) { done <- err })
	require.NoError(t, testkit.Receive(t, done))
	assert.Equal(t, "data", string(got))
}

func TestAReplyThatComesAfterItsCallerHasLeftIsUndone(t *testing.T) {
	m := newDoubleMethod()
	server, s := connect(t, "tcp")
	ctx, cancel := context.WithCancel(t.Context())
	m.ServeBlocking(server, func(served context.Context, from *rpc.Session, n int) (int, error) {
		cancel()
		<-served.Done()
		return double(from, n)
	})
	undone := make(chan int, 1)
	_, err := m.CallOrUndo(ctx, s, 2, func(_ *rpc.Session, reply int) { undone <- reply })
	testkit.RequireCode(t, status.Cancelled, err)
	assert.Equal(t, 4, testkit.Receive(t, undone))
}

func TestACallThatNeedsAFeatureIsNotSentToAnOlderPeer(t *testing.T) {
	m := newDoubleMethod()
	m.Needs = []rpc.Feature{rpc.FeatureColumns}
	older, s := connect(t, "inproc")
	m.ServeInline(older, double)
	testkit.RequireCode(t, status.Unimplemented, testkit.ErrOf(m.Call(t.Context(), s, 1)), `"test.double"`, "older release")
	var started error
	m.Start(s, 1, call.Options{}, func(_ int, err error) { started = err }).Cancel()
	testkit.RequireCode(t, status.Unimplemented, started)

	newer := rpctest.NewHub(t, "inproc", rpctest.Options{})
	newer.Offer(rpc.FeatureColumns)
	m.ServeInline(newer, double)
	assert.Equal(t, 2, testkit.Must(m.Call(t.Context(), rpctest.Connect(t, older, newer), 1)))
}

func TestRetryTakesAnUnsentCallToTheRestartedPeer(t *testing.T) {
	m := newDoubleMethod()
	server, first := connect(t, "tcp")
	address := rpctest.Crash(t, server, first)
	var reply int
	done := testkit.Start(func() (err error) {
		reply, err = call.Retry(t.Context(), first.Peer(), false, func(s *rpc.Session) (int, error) { return m.Call(t.Context(), s, 4) })
		return err
	})
	testkit.Eventually(t, func() bool { return first.Stats().CallsInFlight == 1 })
	restarted := rpctest.NewHub(t, "tcp", rpctest.Options{})
	m.ServeInline(restarted, double)
	require.NoError(t, restarted.StopListening())
	require.NoError(t, restarted.Listen(address))
	require.NoError(t, testkit.Receive(t, done))
	assert.Equal(t, 8, reply)
}

func TestDecodingAllocatesNothingAndEncodingOnlyTheBody(t *testing.T) {
	m := newDoubleMethod()
	// The race detector makes a pool drop some items at random, so this takes the best run.
	least := 100.0
	for range 100 {
		least = min(least, testing.AllocsPerRun(1, func() {
			request := testkit.Must(m.Prepare(nil, 1000))
			testkit.Must(m.Result(request.Message, nil))
		}))
	}
	assert.EqualValues(t, 1, least)
}
