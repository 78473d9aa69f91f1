package master_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

var sumOfAB = master.Signature{Feeds: names("a", "b"), Fetches: names("sum")}

func TestCreateSession(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		request := master.CreateSessionRequest{GraphDef: []byte(testGraph)}
		first, err := f.CreateSession(f.ctx, 0, request)
		require.NoError(t, err)
		assert.Regexp(t, "^[0-9a-f]{16}$", first.Session)
		assert.Zero(t, first.GraphVersion)
		assert.Equal(t, testGraph, string(request.GraphDef), "the request is unchanged")
		assert.NotEqual(t, first.Session, f.session())

		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.CreateSession(f.ctx, 0, master.CreateSessionRequest{GraphDef: []byte("x = (")})), "line 1")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.CreateSession(f.ctx, 0, master.CreateSessionRequest{DeviceFilters: names("/job:")})), `"/job:"`)
		assert.Equal(t, 2, f.manager.Stats().Sessions)
	})
}

func TestUnknownAndClosedSessions(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		closed := f.session()
		require.NoError(t, f.CloseSession(f.ctx, 0, closed))
		for _, s := range names("0123456789abcdef", closed) {
			prepare, callable := master.PrepareRequest{Session: s, Signature: sumOfAB}, master.Callable{Session: s}
			for _, err := range []error{
				testkit.ErrOf(f.ExtendSession(f.ctx, 0, master.ExtendSessionRequest{Session: s})),
				f.target(f.ctx, 0, s, "count"),
				testkit.ErrOf(f.PartialRunSetup(f.ctx, 0, prepare)),
				testkit.ErrOf(f.MakeCallable(f.ctx, 0, prepare)),
				testkit.ErrOf(f.RunCallable(f.ctx, 0, master.RunCallableRequest{Callable: callable})),
				f.ReleaseCallable(f.ctx, 0, callable),
				f.CloseSession(f.ctx, 0, s),
			} {
				testkit.RequireCode(t, status.Aborted, err, s)
			}
			testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.ListDevices(f.ctx, 0, s)), s)
		}
	})
}

func TestExtendSession(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		extend := func(version int64, text string) (int64, error) {
			return f.ExtendSession(f.ctx, 0, master.ExtendSessionRequest{Session: s, GraphDef: []byte(text), CurrentGraphVersion: version})
		}
		version, err := extend(0, "")
		require.NoError(t, err)
		require.EqualValues(t, 1, version, "even no nodes raise the version")

		testkit.RequireCode(t, status.Aborted, testkit.ErrOf(extend(0, "more = add(sum, a)")), "version 1, not 0")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(extend(1, "more = add(sum, a)\nsum = add(a, a)")), `"sum" is in use`)
		testkit.RequireCode(t, status.NotFound, testkit.ErrOf(f.step(s, feeds{"a": 1, "b": 2}, "more")))

		version, err = extend(1, "more = add(sum, a)")
		require.NoError(t, err)
		require.EqualValues(t, 2, version)
		got, err := f.step(s, feeds{"a": 1, "b": 2}, "more")
		require.NoError(t, err)
		assert.Equal(t, []int64{4}, got)
	})
}

func TestRunStep(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		got, err := f.step(s, feeds{"a": 5, "b": 2}, "twice", "sum", "b", "twice")
		require.NoError(t, err)
		assert.Equal(t, []int64{10, 7, 2, 10}, got)

		testkit.RequireCode(t, status.NotFound, testkit.ErrOf(f.step(s, feeds{"a": 1}, "nowhere")), `"nowhere"`)
		testkit.RequireCode(t, status.NotFound, f.target(f.ctx, 0, s, "nowhere"), `"nowhere"`)
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.step(s, feeds{"a": 1}, "sum")), `"b"`, "not fed")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.step(s, feeds{"a": 1})), "nothing to do")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.RunStep(f.ctx, 0, master.RunStepRequest{Session: s, Signature: sumOfAB})), "2 feeds", "0 values")
		fedAlready := master.RunStepRequest{Session: s, Signature: master.Signature{Feeds: names("a")}, Values: f.numbers(1)}
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(f.run(fedAlready, feeds{"a": 2}, "twice")), "fed twice")

		_, err = f.step(s, feeds{"a": 1}, "twice", "broken")
		testkit.RequireCode(t, status.OutOfRange, err, `node "broken"`, "no good")
		assert.Equal(t, "ValueError", status.From(err).Type)
		f.requireUsable(s)
	})
}

func TestStepsRunSideBySide(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		block := func() error { return f.target(f.ctx, 0, s, "block") }
		first, second := f.started(block), f.started(block)
		f.requireUsable(s)
		f.unblock()
		require.NoError(t, testkit.Receive(t, first))
		require.NoError(t, testkit.Receive(t, second))
	})
}

func TestAPlanIsBuiltOnceForACombination(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		var steps sync.WaitGroup
		for i := range int64(16) {
			steps.Go(func() {
				fetches, want := names("sum", "twice"), []int64{i + 100, 2 * i}
				if i%2 == 0 {
					fetches, want = names("twice", "sum"), []int64{2 * i, i + 100}
				}
				got, err := f.step(s, feeds{"a": i, "b": 100}, fetches...)
				assert.NoError(t, err)
				assert.Equal(t, want, got)
			})
		}
		steps.Wait()
		assert.EqualValues(t, 1, f.plans.Load())
		f.requireUsable(s)
		assert.EqualValues(t, 2, f.plans.Load())
	})
}

func TestStepIDs(t *testing.T) {
	var union uint64
	for range 1000 {
		id := master.NewStepID()
		require.EqualValues(t, 1, id>>56)
		union |= id
	}
	assert.EqualValues(t, uint64(1<<57-1), union)
}

func (f *fixture) partialRun(session string, signature master.Signature) func(feeds, ...string) ([]int64, error) {
	handle, err := f.PartialRunSetup(f.ctx, 0, master.PrepareRequest{Session: session, Signature: signature})
	require.NoError(f.t, err)
	return func(given feeds, fetches ...string) ([]int64, error) {
		return f.run(master.RunStepRequest{Session: session, PartialRun: handle}, given, fetches...)
	}
}

func TestPartialRun(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		part := f.partialRun(s, master.Signature{Feeds: names("b", "a"), Fetches: names("twice", "sum"), Targets: names("count")})
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(feeds{"a": 9}, "sum")), `"b"`, "not been fed")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(feeds{"a": 9}, "same")), "not declared")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(feeds{"sum": 9})), "not declared")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(feeds{"a": 9}, "twice", "twice")), "already")

		got, err := part(feeds{"a": 3}, "twice")
		require.NoError(t, err, "refused parts use nothing up")
		assert.Equal(t, []int64{6}, got)
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(feeds{"a": 4})), "already")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(nil, "twice")), "already")
		require.NoError(t, testkit.ErrOf(part(feeds{"b": 10})))
		assert.Zero(t, f.runs.Load())

		got, err = part(nil, "sum")
		require.NoError(t, err)
		assert.Equal(t, []int64{13}, got)
		assert.EqualValues(t, 1, f.runs.Load(), "the last part runs the targets")
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(nil, "sum")), "has ended")
	})
}

func TestPartialRunHandlesCountInEachSession(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		for _, s := range names(f.session(), f.session()) {
			for _, want := range names("0", "1") {
				handle, err := f.PartialRunSetup(f.ctx, 0, master.PrepareRequest{Session: s, Signature: sumOfAB})
				require.NoError(t, err)
				require.Equal(t, want, handle)
				// The fixture checks that closing releases what an open run holds.
				require.NoError(t, testkit.ErrOf(f.run(master.RunStepRequest{Session: s, PartialRun: handle}, feeds{"a": 1})))
			}
		}
	})
}

func TestAFailureEndsAPartialRun(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		part := f.partialRun(f.session(), master.Signature{Feeds: names("a"), Fetches: names("broken", "twice")})
		testkit.RequireCode(t, status.OutOfRange, testkit.ErrOf(part(feeds{"a": 1}, "broken")))
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(part(nil, "twice")), "has ended")
		assert.Zero(t, f.manager.Stats().PartialRuns)
	})
}

func TestRacingPartsAreEachAcceptedOnce(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		for range 20 {
			part := f.partialRun(s, master.Signature{Feeds: names("a", "b"), Fetches: names("sum", "twice")})
			var accepted, fedA atomic.Int64
			var parts sync.WaitGroup
			for i := range int64(8) {
				parts.Go(func() {
					if got, err := part(feeds{"a": i}, "twice"); err == nil {
						accepted.Add(1)
						fedA.Store(i)
						assert.Equal(t, []int64{2 * i}, got)
					}
				})
			}
			parts.Wait()
			require.EqualValues(t, 1, accepted.Load())
			got, err := part(feeds{"b": 100}, "sum")
			require.NoError(t, err)
			require.Equal(t, []int64{100 + fedA.Load()}, got)
		}
	})
}

func TestCallables(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		request := master.PrepareRequest{Session: s, Signature: master.Signature{Feeds: names("b", "a"), Fetches: names("twice", "sum")}}
		run := func(handle int64, given ...int64) ([]int64, error) {
			values := f.numbers(given...)
			defer master.ReleaseAll(values)
			return numbersOf(f.RunCallable(f.ctx, 0, master.RunCallableRequest{Callable: master.Callable{Session: s, Handle: handle}, Values: values}))
		}
		for want := range int64(2) {
			handle, err := f.MakeCallable(f.ctx, 0, request)
			require.NoError(t, err)
			require.Equal(t, want, handle)
		}
		got, err := run(0, 100, 1)
		require.NoError(t, err)
		assert.Equal(t, []int64{2, 101}, got)
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(run(0, 100)), "2 feeds", "1 values")

		for range 2 {
			require.NoError(t, f.ReleaseCallable(f.ctx, 0, master.Callable{Session: s}))
		}
		testkit.RequireCode(t, status.InvalidArgument, testkit.ErrOf(run(0, 100, 1)), "released")
		require.NoError(t, testkit.ErrOf(run(1, 100, 1)))
	})
}

func TestCloseSessionCancelsStepsAndWaitsForThem(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		var finished atomic.Bool
		f.on("function", func(ctx context.Context) error {
			defer finished.Store(true)
			_ = f.block(ctx)
			return f.stall(ctx)
		})
		s := f.session()
		step := f.started(func() error { return f.target(f.ctx, 0, s, "hook") })
		closing := f.started(func() error {
			err := f.CloseSession(f.ctx, 0, s)
			assert.True(t, finished.Load())
			return err
		})
		testkit.RequireCode(t, status.Aborted, f.target(f.ctx, 0, s, "count"))
		assert.EqualValues(t, 1, f.openGraphs.Load())
		f.unblock()
		require.NoError(t, testkit.Receive(t, closing))
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, step), "session was closed")
	})
}

func TestListDevices(t *testing.T) {
	type devices = []master.Device
	tests := []struct {
		name    string
		request master.CreateSessionRequest
		want    master.Devices
	}{
		{"all are local", master.CreateSessionRequest{}, master.Devices{Local: devices{masterCPU, workerGPU, serverCPU}}},
		{"filters choose workers", master.CreateSessionRequest{DeviceFilters: names("/job:ps")}, master.Devices{Local: devices{masterCPU, serverCPU}}},
		{"any filter will do", master.CreateSessionRequest{DeviceFilters: names("/job:ps/task:7", "/gpu:*")}, master.Devices{Local: devices{masterCPU, workerGPU}}},
		{
			"its own cluster is remote", master.CreateSessionRequest{Cluster: []byte("mine"), DeviceFilters: names("/job:*/task:01/device:GPU")},
			master.Devices{Local: devices{masterCPU}, Remote: devices{workerGPU}},
		},
	}
	onEveryPath(t, func(t *testing.T, f *fixture) {
		got, err := f.ListDevices(f.ctx, 0, "")
		require.NoError(t, err)
		assert.Equal(t, master.Devices{Local: devices{masterCPU}, Remote: devices{workerGPU, serverCPU}}, got)
		for _, tt := range tests {
			created, err := f.CreateSession(f.ctx, 0, tt.request)
			require.NoError(t, err)
			got, err := f.ListDevices(f.ctx, 0, created.Session)
			require.NoError(t, err)
			assert.Equal(t, tt.want, got, tt.name)
		}
	})
}

func TestReset(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		idle, busy := f.session(), f.session()
		for _, filter := range names("job:ps", "/job:1x", "/task:-1", "/device:", "/job:ps//", "/gpu", "/what:1") {
			testkit.RequireCode(t, status.InvalidArgument, f.Reset(f.ctx, 0, master.ResetRequest{DeviceFilters: names(filter)}), fmt.Sprintf("%q", filter))
		}
		f.requireUsable(idle)

		step := f.started(func() error { return f.target(f.ctx, 0, busy, "block") })
		request := master.ResetRequest{Containers: names("tables"), DeviceFilters: names("/job:nobody")}
		require.NoError(t, f.Reset(f.ctx, 0, request))
		assert.Zero(t, f.openGraphs.Load())
		assert.Equal(t, request, testkit.Receive(t, f.resets))
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, step))
		testkit.RequireCode(t, status.Aborted, f.CloseSession(f.ctx, 0, idle))

		f.on("reset", func(context.Context) error { return status.Errorf(status.DataLoss, "worker 3 failed") })
		testkit.RequireCode(t, status.DataLoss, f.Reset(f.ctx, 0, master.ResetRequest{}), "worker 3")
		f.requireUsable(f.session())
	})
}

func TestRepeatedRequestIDs(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s, count := f.session(), master.Signature{Targets: names("count")}
		step := func(session string, id int64) error {
			return testkit.ErrOf(f.RunStep(f.ctx, 0, master.RunStepRequest{Session: session, Signature: count, RequestID: id}))
		}
		calls := []func(id int64) error{
			func(id int64) error { return step(s, id) },
			func(id int64) error {
				return testkit.ErrOf(f.PartialRunSetup(f.ctx, 0, master.PrepareRequest{Session: s, Signature: count, RequestID: id}))
			},
			func(id int64) error {
				return testkit.ErrOf(f.MakeCallable(f.ctx, 0, master.PrepareRequest{Session: s, Signature: count, RequestID: id}))
			},
			func(id int64) error {
				return testkit.ErrOf(f.RunCallable(f.ctx, 0, master.RunCallableRequest{Callable: master.Callable{Session: s}, RequestID: id}))
			},
		}
		for i, first := range calls {
			require.NoError(t, first(0))
			require.NoError(t, first(0))
			require.NoError(t, first(int64(i+1)))
			runs := f.runs.Load()
			for _, again := range calls {
				testkit.RequireCode(t, status.Aborted, again(int64(i+1)), "received before")
			}
			require.Equal(t, runs, f.runs.Load())
		}
		testkit.RequireCode(t, status.Aborted, step("unknown", 77), "unknown")
		testkit.RequireCode(t, status.Aborted, step(s, 77), "received before")

		if f.Local() {
			for id := range int64(9_999) {
				require.NoError(t, step(s, 1000+id))
			}
			testkit.RequireCode(t, status.Aborted, step(s, 77))
			require.NoError(t, step(s, 4), "the last 10,000 are remembered")
		}
	})
}

func TestShutdown(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		step := f.started(func() error { return f.target(f.ctx, 0, s, "block") })
		f.on("open", f.block)
		creating := f.started(func() error { return testkit.ErrOf(f.CreateSession(f.ctx, 0, master.CreateSessionRequest{})) })
		require.NoError(t, f.manager.Shutdown(f.ctx))
		assert.Zero(t, f.openGraphs.Load())
		testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, step))
		assert.Nil(t, master.Lookup(t.Name()))
		for _, err := range []error{
			testkit.Receive(t, creating),
			testkit.ErrOf(f.CreateSession(f.ctx, 0, master.CreateSessionRequest{})),
			f.target(f.ctx, 0, s, "count"),
			f.CloseSession(f.ctx, 0, s),
			testkit.ErrOf(f.ListDevices(f.ctx, 0, "")),
			testkit.ErrOf(f.ListDevices(f.ctx, 0, s)),
			f.Reset(f.ctx, 0, master.ResetRequest{}),
		} {
			testkit.RequireCode(t, status.Unavailable, err, "shut down")
		}
	})
}
