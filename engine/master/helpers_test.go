package master_test

import (
	"context"
	"encoding/binary"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/link"
	"podlink/engine/master"
	"podlink/engine/master/graph"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/engine/tensor"
	"podlink/hccl"
	hccltest "podlink/tests/hccl"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

const (
	// brief is a limit that a blocked call is sure to reach.
	brief = 50 * time.Millisecond
	local = "local"
)

const testGraph = `
input a, b
sum = add(a, b)
twice = add(a, a)
same = identity(a)
count: count()
block: block()
broken = fail(a)
`

// fixture is a Manager and a client of it. Its executor is the default one, with
// hooks around it.
type fixture struct {
	*master.Client
	t       *testing.T
	ctx     context.Context
	manager *master.Manager
	// Only for a remote client:
	server, caller       *master.Service
	serverHub, callerHub *rpc.Hub

	liveValues, runs, plans, openGraphs atomic.Int64
	// entered and interrupted tell when a blocking function or hook began, and why it ended.
	entered     chan struct{}
	interrupted chan error
	unblock     func()
	unblocked   chan struct{}
	hooks       sync.Map // operation → func(context.Context) error
	resets      chan master.ResetRequest
}

func onEveryPath(t *testing.T, test func(*testing.T, *fixture)) {
	t.Run(local, func(t *testing.T) { test(t, newFixture(t, local, options{})) })
	onEveryFabric(t, test)
	t.Run("hccl", func(t *testing.T) { test(t, newFixture(t, "hccl", options{})) })
}

func onEveryFabric(t *testing.T, test func(*testing.T, *fixture)) {
	rpctest.OnEveryFabric(t, func(t *testing.T, name string) { test(t, newFixture(t, name, options{})) })
}

type options struct {
	defaultLimit, idleLimit time.Duration
}

func newFixture(t *testing.T, path string, o options) *fixture {
	f := &fixture{
		t: t, ctx: t.Context(), entered: make(chan struct{}, 100), interrupted: make(chan error, 100),
		unblocked: make(chan struct{}), resets: make(chan master.ResetRequest, 100),
	}
	f.unblock = sync.OnceFunc(func() { close(f.unblocked) })
	executor, err := graph.NewExecutor(f.functions())
	require.NoError(t, err)
	f.manager = master.NewManager(hookedExecutor{executor, f}, o.idleLimit)
	t.Cleanup(func() {
		require.NoError(t, f.manager.Shutdown(context.Background()))
		require.Zero(t, f.openGraphs.Load(), "graphs left open")
		testkit.Eventually(t, func() bool { return f.liveValues.Load() == 0 }, "values are released")
	})
	if path == local {
		require.NoError(t, master.Register(t.Name(), f.manager, o.defaultLimit))
		f.Client = master.Lookup(t.Name())
	} else {
		f.serverHub, f.callerHub = newHubs(t, path)
		f.server, f.caller = newService(t, f.serverHub), newService(t, f.callerHub)
		require.NoError(t, f.server.Serve(f.manager, o.defaultLimit))
		f.Client, err = f.caller.Connect(f.ctx, "tcp://"+f.serverHub.Address())
		require.NoError(t, err)
	}
	require.Equal(t, path == local, f.Local())
	t.Cleanup(f.unblock)
	return f
}

func newHubs(t *testing.T, fabricName string) (server, caller *rpc.Hub) {
	if fabricName != "hccl" {
		return rpctest.NewHub(t, fabricName, rpctest.Options{}), rpctest.NewHub(t, fabricName, rpctest.Options{})
	}
	network := hccltest.NewNetwork()
	onStandIn := func(id uint64, address string) *rpc.Hub {
		protocol := stream.Config{Identity: fabric.Identity{Life: id, ClusterID: id}, Silence: testkit.Timeout, Log: slog.New(slog.DiscardHandler)}
		hub := rpc.NewHub(link.Config{
			Fabric:    hccl.New(hccl.Config{Library: hccltest.New(t, network).Library, Native: true, Config: protocol}),
			ClusterID: id, PeerTimeout: 2 * testkit.Timeout,
		})
		t.Cleanup(hub.Close)
		require.NoError(t, hub.Listen(address))
		return hub
	}
	return onStandIn(1, "127.0.0.2:7000"), onStandIn(2, "127.0.0.3:7000")
}

func newService(t *testing.T, hub *rpc.Hub) *master.Service {
	service := master.NewService(hub)
	t.Cleanup(service.Close)
	return service
}

func (f *fixture) functions() map[string]master.Function {
	return map[string]master.Function{
		"add": func(_ context.Context, call master.FunctionCall) ([]master.Value, error) {
			return []master.Value{f.number(numberOf(call.Inputs[0]) + numberOf(call.Inputs[1]))}, nil
		},
		"identity": func(_ context.Context, call master.FunctionCall) ([]master.Value, error) {
			return []master.Value{call.Inputs[0].Retain()}, nil
		},
		"count": func(context.Context, master.FunctionCall) ([]master.Value, error) {
			f.runs.Add(1)
			return nil, nil
		},
		"block": func(ctx context.Context, _ master.FunctionCall) ([]master.Value, error) { return nil, f.block(ctx) },
		"hook": func(ctx context.Context, _ master.FunctionCall) ([]master.Value, error) {
			return nil, f.hook(ctx, "function")
		},
		"fail": func(context.Context, master.FunctionCall) ([]master.Value, error) {
			return nil, &status.Error{Code: status.OutOfRange, Message: "no good", Type: "ValueError"}
		},
	}
}

// block waits until it is unblocked or cancelled.
func (f *fixture) block(ctx context.Context) error {
	f.runs.Add(1)
	f.entered <- struct{}{}
	select {
	case <-f.unblocked:
		return nil
	case <-ctx.Done():
		f.interrupted <- status.FromContext(ctx)
		return status.Errorf(status.Internal, "words of its own")
	}
}

// stall is block for code that ignores its cancellation.
func (f *fixture) stall(ctx context.Context) error { return f.block(context.WithoutCancel(ctx)) }

func (f *fixture) on(operation string, hook func(context.Context) error) {
	f.hooks.Store(operation, hook)
}

func (f *fixture) hook(ctx context.Context, operation string) error {
	if hook, set := f.hooks.Load(operation); set {
		return hook.(func(context.Context) error)(ctx)
	}
	return nil
}

type hookedExecutor struct {
	master.Executor
	f *fixture
}

var (
	masterCPU = master.Device{Name: "/job:chief/replica:0/task:0/device:CPU:0", Type: "CPU", MemoryBytes: 1 << 33}
	workerGPU = master.Device{Name: "/job:worker/replica:0/task:1/device:GPU:0", Type: "GPU"}
	serverCPU = master.Device{Name: "/job:ps/replica:0/task:0/device:CPU:0", Type: "CPU"}
)

func (x hookedExecutor) ListDevices(ctx context.Context, _ []string, _ []byte) (master.Devices, error) {
	return master.Devices{Local: []master.Device{masterCPU}, Remote: []master.Device{workerGPU, serverCPU}}, x.f.hook(ctx, "devices")
}

func (x hookedExecutor) Reset(ctx context.Context, request master.ResetRequest) error {
	err := x.f.hook(ctx, "reset")
	x.f.resets <- request
	return err
}

func (x hookedExecutor) Open(ctx context.Context, request master.CreateSessionRequest) (master.Graph, error) {
	if err := x.f.hook(ctx, "open"); err != nil {
		return nil, err
	}
	g, err := x.Executor.Open(context.Background(), request)
	if err == nil {
		x.f.openGraphs.Add(1)
	}
	return hookedGraph{g, x.f}, err
}

type hookedGraph struct {
	master.Graph
	f *fixture
}

func (g hookedGraph) Extend(ctx context.Context, graphDef []byte) error {
	if err := g.f.hook(ctx, "extend"); err != nil {
		return err
	}
	return g.Graph.Extend(context.Background(), graphDef)
}

func (g hookedGraph) Plan(ctx context.Context, signature master.Signature) (master.Plan, error) {
	if err := g.f.hook(ctx, "plan"); err != nil {
		return nil, err
	}
	g.f.plans.Add(1)
	return g.Graph.Plan(ctx, signature)
}

func (g hookedGraph) Close(context.Context) { g.f.openGraphs.Add(-1) }

// number makes a value whose release the fixture checks.
func (f *fixture) number(n int64) master.Value {
	f.liveValues.Add(1)
	data := memory.Wrap(binary.LittleEndian.AppendUint64(nil, uint64(n)), func() { f.liveValues.Add(-1) })
	return master.Value{Tensors: []tensor.Tensor{{DType: tensor.Int64, Data: data}}}
}

func (f *fixture) numbers(numbers ...int64) (values []master.Value) {
	for _, n := range numbers {
		values = append(values, f.number(n))
	}
	return values
}

func numberOf(v master.Value) int64 {
	return int64(binary.LittleEndian.Uint64(v.Tensors[0].Data.Bytes()))
}

func numbersOf(result master.Result, err error) ([]int64, error) {
	defer master.ReleaseAll(result.Values)
	var numbers []int64
	for _, v := range result.Values {
		numbers = append(numbers, numberOf(v))
	}
	return numbers, err
}

func (f *fixture) session() string {
	f.t.Helper()
	response, err := f.CreateSession(f.ctx, master.NoLimit, master.CreateSessionRequest{GraphDef: []byte(testGraph + "hook: hook()")})
	require.NoError(f.t, err)
	return response.Session
}

type feeds map[string]int64

// run feeds in the map's order, which varies.
func (f *fixture) run(request master.RunStepRequest, given feeds, fetches ...string) ([]int64, error) {
	request.Fetches = fetches
	for name, n := range given {
		request.Feeds, request.Values = append(request.Feeds, name), append(request.Values, f.number(n))
	}
	defer master.ReleaseAll(request.Values)
	return numbersOf(f.RunStep(f.ctx, 0, request))
}

func (f *fixture) step(session string, given feeds, fetches ...string) ([]int64, error) {
	return f.run(master.RunStepRequest{Session: session}, given, fetches...)
}

func (f *fixture) target(ctx context.Context, limit time.Duration, session, name string) error {
	_, err := f.RunStep(ctx, limit, master.RunStepRequest{Session: session, Signature: master.Signature{Targets: []string{name}}})
	return err
}

func (f *fixture) requireUsable(session string) {
	f.t.Helper()
	got, err := f.step(session, feeds{"a": 1, "b": 2}, "sum")
	require.NoError(f.t, err)
	require.Equal(f.t, []int64{3}, got)
}

// started runs a call until it has blocked.
func (f *fixture) started(call func() error) <-chan error {
	done := testkit.Start(call)
	testkit.Receive(f.t, f.entered)
	return done
}

func names(list ...string) []string { return list }
