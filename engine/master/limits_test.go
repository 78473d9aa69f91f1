package master_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/rpc/rpctest"
	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

type blockingCall struct {
	name, hook string
	call       func(f *fixture, ctx context.Context, limit time.Duration, session string) error
}

var hookTarget = master.Signature{Targets: names("hook")}

var blockingCalls = []blockingCall{
	{"CreateSession waiting for workers", "devices", create},
	{"CreateSession", "open", create},
	{"ExtendSession", "extend", func(f *fixture, ctx context.Context, limit time.Duration, s string) error {
		return testkit.ErrOf(f.ExtendSession(ctx, limit, master.ExtendSessionRequest{Session: s}))
	}},
	{"RunStep", "function", func(f *fixture, ctx context.Context, limit time.Duration, s string) error {
		return f.target(ctx, limit, s, "hook")
	}},
	{"PartialRunSetup", "plan", setUp},
	{"MakeCallable", "plan", makeCallable},
	{"RunCallable", "function", func(f *fixture, ctx context.Context, limit time.Duration, s string) error {
		handle, err := f.MakeCallable(f.ctx, 0, master.PrepareRequest{Session: s, Signature: hookTarget})
		require.NoError(f.t, err)
		return testkit.ErrOf(f.RunCallable(ctx, limit, master.RunCallableRequest{Callable: master.Callable{Session: s, Handle: handle}}))
	}},
	{"ListDevices", "devices", func(f *fixture, ctx context.Context, limit time.Duration, _ string) error {
		return testkit.ErrOf(f.ListDevices(ctx, limit, ""))
	}},
}

func create(f *fixture, ctx context.Context, limit time.Duration, _ string) error {
	return testkit.ErrOf(f.CreateSession(ctx, limit, master.CreateSessionRequest{}))
}

func setUp(f *fixture, ctx context.Context, limit time.Duration, s string) error {
	return testkit.ErrOf(f.PartialRunSetup(ctx, limit, master.PrepareRequest{Session: s, Signature: hookTarget}))
}

func makeCallable(f *fixture, ctx context.Context, limit time.Duration, s string) error {
	return testkit.ErrOf(f.MakeCallable(ctx, limit, master.PrepareRequest{Session: s, Signature: hookTarget}))
}

func TestEveryBlockingCallCanBeCancelled(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		for _, tt := range blockingCalls {
			t.Log(tt.name)
			s := f.session()
			f.on(tt.hook, f.block)
			ctx, cancel := context.WithCancel(f.ctx)
			done := f.started(func() error { return tt.call(f, ctx, 0, s) })
			cancel()
			testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, done))
			testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, f.interrupted))

			f.hooks.Clear()
			testkit.RequireCode(t, status.Cancelled, tt.call(f, ctx, 0, s)) // a cancellation that came first is not lost
			f.requireUsable(s)
		}
	})
}

func TestEveryBlockingCallHonoursItsLimit(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		for _, tt := range blockingCalls {
			t.Log(tt.name)
			s := f.session()
			f.on(tt.hook, f.block)
			testkit.RequireCode(t, status.DeadlineExceeded, tt.call(f, f.ctx, brief, s))
			testkit.Eventually(t, func() bool { return f.manager.Stats().RunningCalls == 0 }, "the master gives up too")
			f.hooks.Clear()
			f.requireUsable(s)
		}
	})
}

func TestTheDeadlineReachesTheStep(t *testing.T) {
	for _, path := range append(names(local), rpctest.Fabrics...) {
		t.Run(path, func(t *testing.T) {
			f := newFixture(t, path, options{defaultLimit: time.Hour})
			left := make(chan time.Duration, 1)
			f.on("function", func(ctx context.Context) error {
				deadline, limited := ctx.Deadline()
				left <- map[bool]time.Duration{true: time.Until(deadline)}[limited]
				return nil
			})
			s := f.session()
			for limit, want := range map[time.Duration]time.Duration{0: time.Hour, 5 * time.Hour: 5 * time.Hour, 10 * time.Minute: 10 * time.Minute, -5: 0} {
				require.NoError(t, f.target(f.ctx, limit, s, "hook"))
				assert.InDelta(t, want.Seconds(), (<-left).Seconds(), 30, "limit %v", limit)
			}
		})
	}
}

func TestALocalStepPastItsLimitIsWaitedFor(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		f := newFixture(t, local, options{defaultLimit: time.Second})
		f.on("function", func(context.Context) error {
			time.Sleep(time.Minute)
			return nil
		})
		s, start := f.session(), time.Now()
		testkit.RequireCode(t, status.DeadlineExceeded, f.target(f.ctx, 0, s, "hook"))
		assert.Equal(t, time.Minute, time.Since(start))
	})
}

func TestACallThatReportsFailureHasHadNoEffect(t *testing.T) {
	tests := []struct {
		blockingCall
		made func(master.ManagerStats) int
	}{
		{blockingCall{"CreateSession", "open", create}, func(s master.ManagerStats) int { return s.Sessions - 1 }},
		{blockingCall{"PartialRunSetup", "plan", setUp}, func(s master.ManagerStats) int { return s.PartialRuns }},
		{blockingCall{"MakeCallable", "plan", makeCallable}, func(s master.ManagerStats) int { return s.Callables }},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			onEveryPath(t, func(t *testing.T, f *fixture) {
				s := f.session()
				f.on(tt.hook, f.stall)
				ctx, cancel := context.WithCancel(f.ctx)
				done := f.started(func() error { return tt.call(f, ctx, 0, s) })
				cancel()
				want := 0
				if f.Local() {
					f.unblock()
					if testkit.Receive(t, done) == nil {
						want = 1
					}
				} else {
					testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, done))
					f.unblock()
					testkit.Eventually(t, func() bool { return f.server.Stats().RunningRequests == 0 }, "the call ends")
				}
				testkit.Eventually(t, func() bool { return tt.made(f.manager.Stats()) == want }, "what was made is what was reported")
			})
		})
	}
}

func TestAnExtensionThatOutlastsItsLimitIsNotHidden(t *testing.T) {
	onEveryPath(t, func(t *testing.T, f *fixture) {
		s := f.session()
		f.on("extend", func(ctx context.Context) error {
			_ = f.block(ctx)
			return nil
		})
		ctx, cancel := context.WithCancel(f.ctx)
		var version int64
		done := f.started(func() (err error) {
			version, err = f.ExtendSession(ctx, 0, master.ExtendSessionRequest{Session: s})
			return err
		})
		cancel()
		require.NoError(t, testkit.Receive(t, done))
		assert.EqualValues(t, 1, version)
	})
}

func TestARemoteExtensionWithoutAVerdictSaysSo(t *testing.T) {
	f := newFixture(t, "tcp", options{})
	s := f.session()
	f.on("extend", f.stall)
	ctx, cancel := context.WithCancel(f.ctx)
	done := f.started(func() error { return testkit.ErrOf(f.ExtendSession(ctx, 0, master.ExtendSessionRequest{Session: s})) })
	cancel()
	testkit.RequireCode(t, status.Unknown, testkit.Receive(t, done), "has not said whether")
}

func TestACloseOrResetThatTimesOutCompletes(t *testing.T) {
	for _, resets := range []bool{false, true} {
		onEveryPath(t, func(t *testing.T, f *fixture) {
			s := f.session()
			f.on("function", f.stall)
			step := f.started(func() error { return f.target(f.ctx, 0, s, "hook") })
			if resets {
				testkit.RequireCode(t, status.DeadlineExceeded, f.Reset(f.ctx, time.Nanosecond, master.ResetRequest{}))
			} else {
				testkit.RequireCode(t, status.DeadlineExceeded, f.CloseSession(f.ctx, brief, s))
			}
			testkit.Eventually(t, func() bool { return f.manager.Stats().Sessions == 0 }, "the handle is forgotten")
			assert.EqualValues(t, 1, f.openGraphs.Load())
			f.unblock()
			testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, step))
			testkit.Eventually(t, func() bool { return f.openGraphs.Load() == 0 }, "the graph is closed")
			if resets {
				testkit.Receive(t, f.resets)
			}
		})
	}
}

func TestIdleSessionsAreClosed(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		f := newFixture(t, local, options{idleLimit: time.Minute})
		unused, extended, stepped, busy := f.session(), f.session(), f.session(), f.session()
		open := func() (sessions []string) {
			synctest.Wait()
			for _, s := range names(unused, extended, stepped, busy) {
				if testkit.ErrOf(f.ListDevices(f.ctx, 0, s)) == nil {
					sessions = append(sessions, s)
				}
			}
			return sessions
		}
		step := f.started(func() error { return f.target(f.ctx, 0, busy, "block") })
		time.Sleep(55 * time.Second)
		require.NoError(t, testkit.ErrOf(f.ExtendSession(f.ctx, 0, master.ExtendSessionRequest{Session: extended})))
		f.requireUsable(stepped)
		time.Sleep(14 * time.Second)
		assert.Len(t, open(), 4, "the sweep comes every 10 s")
		time.Sleep(time.Second)
		assert.Equal(t, names(extended, stepped, busy), open())

		time.Sleep(time.Hour)
		assert.Equal(t, names(busy), open(), "a running step is use")
		f.unblock()
		require.NoError(t, <-step)
		time.Sleep(time.Minute)
		assert.Equal(t, names(busy), open(), "idle time starts when the step ends")
		time.Sleep(10 * time.Second)
		assert.Empty(t, open())
		assert.EqualValues(t, 4, f.manager.Stats().SessionsExpired)
	})
}

func TestShutdownDoesNotWaitForTheNextSweep(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		f := newFixture(t, local, options{idleLimit: time.Hour})
		f.session()
		start := time.Now()
		require.NoError(t, f.manager.Shutdown(f.ctx))
		assert.Zero(t, time.Since(start))
	})
}

func TestASessionHoldsOnlySoMuch(t *testing.T) {
	f := newFixture(t, local, options{})
	s := f.session()
	for range master.MaxPrepared {
		require.NoError(t, makeCallable(f, context.Background(), 0, s))
	}
	testkit.RequireCode(t, status.ResourceExhausted, makeCallable(f, f.ctx, 0, s), "65536 callables")
	testkit.RequireCode(t, status.ResourceExhausted, testkit.ErrOf(f.step(s, nil, make([]string, master.MaxNames+1)...)), "65537")
}
