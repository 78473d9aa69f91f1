package master_test

import (
	"context"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/master"
	"podlink/engine/status"
	"podlink/tests/testkit"
)

func TestRegistry(t *testing.T) {
	const target = "grpc://host:1"
	first, second := newFixture(t, local, options{}), master.NewManager(nil, 0)
	assert.Nil(t, master.Lookup(target))
	require.NoError(t, master.Register(target, first.manager, 0))
	testkit.RequireCode(t, status.AlreadyExists, master.Register(target, second, 0))
	assert.Nil(t, master.Lookup("host:1"), "the match is exact")

	first.Client = master.Lookup(target)
	s := first.session()
	assert.True(t, master.Unregister(target))
	assert.False(t, master.Unregister(target))
	assert.Nil(t, master.Lookup(target))
	first.requireUsable(s)

	require.NoError(t, master.Register(target, second, 0))
	require.NoError(t, second.Shutdown(t.Context()))
	assert.Nil(t, master.Lookup(target))
}

func TestALocalCallRunsOnItsCallersGoroutine(t *testing.T) {
	f := newFixture(t, local, options{})
	for _, tt := range blockingCalls {
		for _, limit := range []time.Duration{0, time.Hour} {
			s, stack := f.session(), ""
			f.on(tt.hook, func(ctx context.Context) error {
				_, limited := ctx.Deadline()
				assert.Equal(t, limit != 0, limited, "a timer is only for a limit")
				stack = string(debug.Stack())
				return nil
			})
			require.NoError(t, tt.call(f, f.ctx, limit, s))
			assert.Contains(t, stack, t.Name(), tt.name)
			f.hooks.Clear()
		}
	}
}

func TestALocalStepSharesMemory(t *testing.T) {
	f := newFixture(t, local, options{})
	s, signature, values := f.session(), master.Signature{Feeds: names("a"), Fetches: names("same")}, f.numbers(7)
	defer master.ReleaseAll(values)
	handle, err := f.MakeCallable(f.ctx, 0, master.PrepareRequest{Session: s, Signature: signature})
	require.NoError(t, err)
	check := func(result master.Result, err error) {
		require.NoError(t, err)
		defer master.ReleaseAll(result.Values)
		assert.Same(t, &values[0].Tensors[0].Data.Bytes()[0], &result.Values[0].Tensors[0].Data.Bytes()[0])
	}
	check(f.RunStep(f.ctx, 0, master.RunStepRequest{Session: s, Signature: signature, Values: values}))
	check(f.RunCallable(f.ctx, 0, master.RunCallableRequest{Callable: master.Callable{Session: s, Handle: handle}, Values: values}))
}

func TestDispatcher(t *testing.T) {
	d := master.NewDispatcher()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	never := func() error { panic("work that nobody waits for has run") }
	testkit.RequireCode(t, status.Cancelled, d.Do(ended, never))
	testkit.RequireCode(t, status.Cancelled, d.Run(ended))

	done := make(chan error)
	go func() {
		done <- d.Do(t.Context(), func() error { return status.Errorf(status.NotFound, "%s", debug.Stack()) })
	}()
	require.NoError(t, d.Run(t.Context()))
	testkit.RequireCode(t, status.NotFound, testkit.Receive(t, done), "(*Dispatcher).Run")

	go func() { done <- d.Run(t.Context()) }()
	d.Close()
	testkit.RequireCode(t, status.Unavailable, testkit.Receive(t, done))
	testkit.RequireCode(t, status.Unavailable, d.Do(t.Context(), never))
}
