package syncx_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/internal/syncx"
	"podlink/tests/fakeclock"
	"podlink/tests/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

func TestDeferredWorkRunsInOrderOnceTheMutexIsFree(t *testing.T) {
	var mu syncx.Mutex
	for _, count := range []int{1, 4, 5, 20, 2} {
		var ran []int
		mu.Lock()
		for i := range count {
			mu.Later(func() {
				mu.Lock()
				mu.Later(func() { ran = append(ran, i) })
				mu.Unlock()
			})
		}
		assert.Empty(t, ran)
		mu.Unlock()
		assert.Equal(t, testkit.Range(0, count), ran)
	}
}

type counter struct{ released *int }

func (c counter) Release() { *c.released++ }

func TestReleasingLaterAllocatesNothing(t *testing.T) {
	var mu syncx.ReleasingMutex[counter]
	c := counter{new(int)}
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		mu.Lock()
		mu.ReleaseLater(c)
		mu.Unlock()
	}))
	assert.Equal(t, 11, *c.released) // AllocsPerRun warms up with one more run
}

// waiters records the order in which waits on one condition return.
type waiters struct {
	mu    sync.Mutex
	cond  syncx.Cond
	woken []string
}

func (w *waiters) add(ctx context.Context, name string) {
	go func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.cond.Wait(ctx, &w.mu)
		w.woken = append(w.woken, name)
	}()
	synctest.Wait()
}

// after runs act under the lock, and returns the waiters that it woke.
func (w *waiters) after(act func()) (woken []string) {
	w.mu.Lock()
	act()
	w.mu.Unlock()
	synctest.Wait()
	w.mu.Lock() // a timer may wake a waiter next, and nothing else orders the two
	defer w.mu.Unlock()
	woken, w.woken = w.woken, nil
	return woken
}

func TestSignalWakesTheOldestWaiterAndBroadcastAll(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var w waiters
		assert.Empty(t, w.after(w.cond.Signal))
		for range 2 { // the second round uses the first one's channels
			w.add(t.Context(), "a")
			w.add(context.Background(), "b")
			w.add(t.Context(), "c")
			assert.Equal(t, 3, w.cond.Waiting())
			assert.Equal(t, []string{"a"}, w.after(w.cond.Signal))
			assert.ElementsMatch(t, []string{"b", "c"}, w.after(w.cond.Broadcast))
			assert.Zero(t, w.cond.Waiting())
		}
	})
}

func TestAContextEndsOnlyItsOwnWait(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var w waiters
		w.add(testkit.Within(t, time.Hour), "limited")
		w.add(t.Context(), "other")
		assert.Empty(t, w.after(func() {}))
		time.Sleep(time.Hour)
		assert.Equal(t, []string{"limited"}, w.after(func() {}))
		assert.Equal(t, []string{"other"}, w.after(w.cond.Signal))
	})
}

func TestASignalForACancelledWaiterIsPassedOn(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var w waiters
		ctx, cancel := context.WithCancel(t.Context())
		w.add(ctx, "cancelled")
		w.add(t.Context(), "next")
		assert.Equal(t, []string{"cancelled", "next"}, w.after(func() {
			cancel()
			w.cond.Signal()
		}))
		w.add(t.Context(), "a")
		w.add(t.Context(), "b")
		assert.Equal(t, 2, w.cond.Waiting(), "no wake-up is left over")
		w.after(w.cond.Broadcast)
	})
}

func TestAWaitRunsDeferredWorkAndHearsItsBroadcast(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		var mu syncx.Mutex
		var cond syncx.Cond
		mu.Lock()
		defer mu.Unlock()
		mu.Later(func() {
			mu.Lock()
			defer mu.Unlock()
			cond.Broadcast()
		})
		ctx := testkit.Within(t, time.Hour)
		cond.Wait(ctx, &mu)
		assert.NoError(t, ctx.Err())
	})
}

type key struct{}

func TestAJoinedContextEndsWithItsOwnerAndHasItsCallersValues(t *testing.T) {
	cause := errors.New("the owner closed")
	for name, caller := range map[string]context.Context{
		"a caller with no values":  context.Background(),
		"a caller that never ends": context.WithValue(context.Background(), key{}, 1),
		"a caller that may end":    context.WithValue(t.Context(), key{}, 2),
	} {
		t.Run(name, func(t *testing.T) {
			owner, end := context.WithCancelCause(context.Background())
			ctx, stop := syncx.Join(caller, owner)
			defer stop()
			require.NoError(t, ctx.Err())
			assert.Equal(t, caller.Value(key{}), ctx.Value(key{}))
			end(cause)
			testkit.Receive(t, ctx.Done())
			assert.Equal(t, cause, context.Cause(ctx))

			late, stop := syncx.Join(caller, owner)
			defer stop()
			assert.Equal(t, cause, context.Cause(late), "an owner that has ended shows at once")
		})
	}
}

func TestAJoinedContextEndsWithItsCaller(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		ctx, stop := syncx.Join(testkit.Within(t, time.Hour), t.Context())
		defer stop()
		<-ctx.Done()
		assert.Equal(t, context.DeadlineExceeded, ctx.Err())
	})
}
