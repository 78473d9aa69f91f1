package master_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/tests/testkit"
)

func (f *fixture) peer() *rpc.Peer {
	peer, err := f.callerHub.Dial(f.ctx, f.serverHub.Address())
	require.NoError(f.t, err)
	return peer
}

func (f *fixture) served(counter string) int64 { return f.serverHub.Metrics().Counter(counter).Value() }

func TestConnectPrefersTheMasterOfThisProcess(t *testing.T) {
	f := newFixture(t, "tcp", options{})
	address := f.serverHub.Address()
	isLocal := func(target string) bool {
		client, err := f.caller.Connect(f.ctx, target)
		require.NoError(t, err)
		defer client.Close()
		return client.Local()
	}
	assert.True(t, isLocal(address))
	assert.False(t, isLocal("grpc://"+address))

	require.NoError(t, f.server.Serve(nil, 0))
	assert.False(t, isLocal(address))
	testkit.RequireCode(t, status.Unavailable, create(f, f.ctx, 0, ""), "serves no master")
	testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.caller.Connect(f.ctx, "trainer")), `"trainer"`, "not registered", "host:port")
}

func TestAStepWhoseReplyIsLostRunsOnce(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		s, peer := f.session(), f.peer()
		step := f.started(func() error { return f.target(f.ctx, 0, s, "block") })
		peer.Link().Reconnect()
		testkit.Eventually(t, func() bool { return f.served("rpc_response_cache_hits_total") > 0 }, "the call is sent again")
		f.unblock()
		require.NoError(t, testkit.Receive(t, step))
		assert.EqualValues(t, 1, f.runs.Load())

		f.on("function", func(context.Context) error {
			f.runs.Add(1)
			if rand.N(8) == 0 {
				peer.Link().Reconnect()
			}
			return nil
		})
		var steps sync.WaitGroup
		for i := range int64(4) {
			steps.Go(func() {
				for j := range int64(25) {
					got, err := f.run(master.RunStepRequest{Session: s, Signature: hookTarget}, feeds{"a": 100 * i, "b": j}, "sum")
					assert.NoError(t, err)
					assert.Equal(t, []int64{100*i + j}, got)
				}
			})
		}
		steps.Wait()
		assert.EqualValues(t, 101, f.runs.Load())
	})
}

func TestACancellationSurvivesACut(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		s := f.session()
		ctx, cancel := context.WithCancel(f.ctx)
		step := f.started(func() error { return f.target(ctx, 0, s, "block") })
		f.peer().Link().Reconnect()
		cancel()
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, step))
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, f.interrupted))
	})
}

func TestTheSessionsOfAClientThatIsGoneAreClosed(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		own, err := f.manager.CreateSession(f.ctx, master.CreateSessionRequest{})
		require.NoError(t, err)
		s := f.session()
		require.NoError(t, f.manager.CloseSession(f.ctx, f.session()))
		testkit.Eventually(t, func() bool { return f.server.Stats().PeerSessions == 1 }, "a session that was closed locally is forgotten")
		step := f.started(func() error { return f.target(f.ctx, 0, s, "block") })

		f.callerHub.Close()
		require.Error(t, testkit.Receive(t, step))
		require.Error(t, testkit.Receive(t, f.interrupted))
		testkit.Eventually(t, func() bool { return f.served("master_sessions_orphaned_total") == 1 }, "the session is closed")
		assert.Equal(t, 1, f.manager.Stats().Sessions)
		require.NoError(t, f.manager.CloseSession(f.ctx, own.Session))
	})
}

func TestARestartedMaster(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		s, address, fabricName := f.session(), f.serverHub.Address(), f.peer().Link().Info().Fabric
		step := f.started(func() error { return f.target(f.ctx, 0, s, "block") })
		f.server.Close()
		f.serverHub.Close()
		testkit.RequireCode(t, status.Unavailable, testkit.Receive(t, step))
		testkit.Eventually(t, func() bool { return f.peer().Current() == nil }, "the client notices")

		next := newService(t, rpctest.NewHub(t, fabricName, rpctest.Options{Listen: address}))
		require.NoError(t, next.Serve(f.manager, 0))
		testkit.RequireCode(t, status.Aborted, f.target(f.ctx, testkit.Timeout, s, "block"), "restarted")
		assert.EqualValues(t, 1, f.runs.Load(), "the step is not sent to the new incarnation")
		f.requireUsable(f.session())
	})
}

func TestValuesOfAnyFormArrive(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		alloc := memory.Alloc
		if pool := f.Pool(); pool != nil {
			alloc = pool.Alloc
		}
		large, err := alloc(8 << 20)
		require.NoError(t, err)
		_, _ = rand.NewChaCha8([32]byte{}).Read(large.Bytes())
		sent := master.Value{Structure: "nested", Tensors: []tensor.Tensor{
			{DType: tensor.Float32, Shape: []int64{0, 3}},
			{DType: tensor.Uint8, Shape: []int64{8, 1 << 20}, Data: large},
		}}
		defer sent.Release()
		result, err := f.RunStep(f.ctx, 0, master.RunStepRequest{
			Session: f.session(), Signature: master.Signature{Feeds: names("a", "b"), Fetches: names("b", "same")}, Values: []master.Value{sent, {}},
		})
		require.NoError(t, err)
		defer master.ReleaseAll(result.Values)
		assert.Empty(t, result.Values[0].Tensors)
		got := result.Values[1]
		assert.Equal(t, sent.Structure, got.Structure)
		require.Len(t, got.Tensors, 2)
		for i, want := range sent.Tensors {
			assert.Equal(t, want.DType, got.Tensors[i].DType)
			assert.Equal(t, want.Shape, got.Tensors[i].Shape)
			assert.True(t, string(want.Data.Bytes()) == string(got.Tensors[i].Data.Bytes()))
		}
	})
}

func TestLargeValuesAreLentOnSharedMemory(t *testing.T) {
	f := newFixture(t, "shm", options{})
	// A write by the owner after sending shows in the receiver only if nothing was copied.
	argument, err := master.PoolFor(f.peer()).Alloc(1 << 20)
	require.NoError(t, err)
	defer argument.Release()
	retained := make(chan memory.Buffer, 2)
	asValue := func(b memory.Buffer) []master.Value {
		return []master.Value{{Tensors: []tensor.Tensor{{DType: tensor.Uint8, Shape: []int64{1 << 20}, Data: b}}}}
	}
	_, err = f.server.Expose("swap", func(ctx context.Context, call master.FunctionCall) ([]master.Value, error) {
		reply, err := master.ReplyPool(ctx).Alloc(1 << 20)
		retained <- call.Inputs[0].Tensors[0].Data.Retain()
		retained <- reply.Retain()
		return asValue(reply), err
	})
	require.NoError(t, err)
	outputs, err := master.Call(f.ctx, f.peer(), "swap", asValue(argument))
	require.NoError(t, err)
	defer master.ReleaseAll(outputs)
	received, reply := <-retained, <-retained
	defer memory.ReleaseAll([]memory.Buffer{received, reply})
	argument.Bytes()[99], reply.Bytes()[99] = 41, 42
	assert.EqualValues(t, 41, received.Bytes()[99])
	assert.EqualValues(t, 42, outputs[0].Tensors[0].Data.Bytes()[99])
}

func TestExposedFunctions(t *testing.T) {
	onEveryFabric(t, func(t *testing.T, f *fixture) {
		peer, withdraw := f.peer(), map[string]func(){}
		for name, function := range f.functions() {
			var err error
			withdraw[name], err = f.server.Expose(name, function)
			require.NoError(t, err)
		}
		call := func(ctx context.Context, name string, given ...int64) ([]int64, error) {
			inputs := f.numbers(given...)
			defer master.ReleaseAll(inputs)
			outputs, err := master.Call(ctx, peer, name, inputs)
			return numbersOf(master.Result{Values: outputs}, err)
		}
		got, err := call(f.ctx, "add", 2, 3)
		require.NoError(t, err)
		assert.Equal(t, []int64{5}, got)
		testkit.RequireCode(t, status.OutOfRange, testkit.ErrOf(call(f.ctx, "fail")), `call "fail"`, "no good")
		testkit.RequireCode(t, status.Internal, testkit.ErrOf(call(f.ctx, "add")), "bug") // it panics
		testkit.RequireCode(t, status.AlreadyExists, testkit.ErrOf(f.server.Expose("add", nil)))
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.server.Expose("", nil)))

		ctx, cancel := context.WithCancel(f.ctx)
		blocked := f.started(func() error { return testkit.ErrOf(call(ctx, "block")) })
		cancel()
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, blocked))
		require.Error(t, testkit.Receive(t, f.interrupted))

		withdraw["add"]()
		testkit.RequireCode(t, status.NotFound, testkit.ErrOf(call(f.ctx, "add")), `"add"`, `"identity"`)
		assert.Equal(t, names("block", "count", "fail", "hook", "identity"), f.server.Stats().Functions)
		assert.GreaterOrEqual(t, f.serverHub.Metrics().Histogram("master_call_seconds").Distribution().Count, int64(4))
		assert.Positive(t, f.served("master_call_failed_total"))
	})
}

func TestABusyNodeQueuesStepsButStillClosesSessions(t *testing.T) {
	const steps = master.MaxRunningRequests + 10
	f := newFixture(t, "inproc", options{})
	f.on("function", func(ctx context.Context) error {
		f.runs.Add(1)
		<-ctx.Done()
		return nil
	})
	s := f.session()
	var callers sync.WaitGroup
	for range steps {
		callers.Go(func() { assert.Error(t, f.target(f.ctx, 0, s, "hook")) })
	}
	testkit.Eventually(t, func() bool {
		return f.server.Stats().RunningRequests == steps && f.runs.Load() >= master.MaxRunningRequests
	}, "all have arrived")
	require.NoError(t, f.CloseSession(f.ctx, testkit.Timeout, s))
	callers.Wait()
	assert.EqualValues(t, master.MaxRunningRequests, f.runs.Load())
}
