package mover

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/status"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestAWindowStaysFullAndNoFuller(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		start := time.Now()
		startedAt := make([]time.Duration, 7)
		require.NoError(t, InWindow(t.Context(), 3, len(startedAt), func(_ context.Context, index int) error {
			startedAt[index] = time.Since(start) / time.Second
			time.Sleep(time.Second)
			if index == 0 {
				time.Sleep(time.Minute) // a slow piece holds up only its own slot
			}
			return nil
		}))
		require.Equal(t, []time.Duration{0, 0, 0, 1, 1, 2, 2}, startedAt)
		require.NoError(t, InWindow(t.Context(), 3, 0, nil))
	})
}

func TestAFailureCancelsThePiecesInFlightAndWaitsForThem(t *testing.T) {
	for want, fail := range map[string]func() error{
		"broken":         func() error { return errors.New("broken") },
		"bug in podlink": func() error { panic("a bug") },
	} {
		fakeclock.Run(t, func(t *testing.T) {
			var started, ended atomic.Int32
			err := InWindow(t.Context(), 3, 100, func(ctx context.Context, index int) error {
				started.Add(1)
				defer ended.Add(1)
				time.Sleep(time.Second)
				if index == 1 {
					return fail()
				}
				<-ctx.Done()
				time.Sleep(time.Second)
				return errors.New("a later failure")
			})
			require.ErrorContains(t, err, want)
			require.Equal(t, []int32{3, 3}, []int32{started.Load(), ended.Load()})
		})
	}
}

func TestNoPieceStartsAfterTheContextHasEnded(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	testkit.RequireCode(t, status.Cancelled, InWindow(ctx, 1, 100, func(_ context.Context, index int) error {
		assert.Zero(t, index)
		cancel()
		return nil
	}))
}

func TestAWindowOfCallsEndsWithoutThePeer(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	var unanswered []func(error)
	outcomes := make(chan error, 2)
	startWindow(ctx, 2, func() (int, bool) { return 0, true },
		func(_ context.Context, _ int, done func(error)) { unanswered = append(unanswered, done) },
		func(err error) { outcomes <- err })
	cancel()
	testkit.RequireCode(t, status.Cancelled, testkit.Receive(t, outcomes))
	for _, answer := range unanswered {
		answer(nil)
	}
	require.Len(t, unanswered, 2)
	require.Empty(t, outcomes)
}
