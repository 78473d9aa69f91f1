package backoff

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"podlink/engine/internal/timers"
	"podlink/tests/fakeclock"
)

var errNotYet, errNever = errors.New("not yet"), errors.New("never")

func transient(err error) bool { return !errors.Is(err, errNever) }

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func TestThePauseDoublesToItsBoundAndIsJittered(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		b, want := Backoff{Longest: time.Second}, timers.FirstPause
		longest := map[time.Duration]bool{}
		for range 30 {
			got := timed(func() { b.Wait(t.Context()) })
			assert.InDelta(t, want-want/8, got, float64(want/8))
			if want == time.Second {
				longest[got] = true
			}
			want = min(2*want, time.Second)
		}
		assert.Greater(t, len(longest), 1)
		b.Reset()
		assert.Zero(t, timed(func() { b.Sleep(t.Context()) }))
	})
}

func TestHurryEndsAPause(t *testing.T) {
	fakeclock.Run(t, func(t *testing.T) {
		hurry := make(chan struct{})
		close(hurry)
		assert.Zero(t, timed(func() { assert.True(t, (&Backoff{Hurry: hurry}).Wait(t.Context())) }))
	})
}

func TestRetry(t *testing.T) {
	const callerGivesUp = time.Hour
	hang := errors.New("the attempt waits for its context")
	for _, tt := range []struct {
		name     string
		limit    time.Duration
		outcomes []error // the last one repeats
		want     error
		timedOut bool
		takes    time.Duration // unless 0
	}{
		{"it ends at a success", time.Minute, []error{errNotYet, errNotYet, nil}, nil, false, 0},
		{"it ends at a lasting failure", time.Minute, []error{errNotYet, errNever, nil}, errNever, false, 0},
		{"it ends at the limit", time.Minute, []error{errNotYet}, errNotYet, true, time.Minute},
		{"a whole attempt's error is preferred", time.Minute, []error{errNotYet, hang}, errNotYet, true, time.Minute},
		{"the limit cuts an attempt short", time.Minute, []error{hang}, context.DeadlineExceeded, true, time.Minute},
		{"a limit of zero allows one attempt", 0, []error{errNotYet, nil}, errNotYet, true, 0},
		{"a negative limit leaves it to the caller", -1, []error{errNotYet}, errNotYet, false, callerGivesUp},
	} {
		t.Run(tt.name, func(t *testing.T) {
			fakeclock.Run(t, func(t *testing.T) {
				ctx, stop := context.WithTimeout(t.Context(), callerGivesUp)
				defer stop()
				start, attempts := time.Now(), 0
				timedOut, err := Retry(ctx, tt.limit, transient, func(ctx context.Context) error {
					outcome := tt.outcomes[min(attempts, len(tt.outcomes)-1)]
					if attempts++; errors.Is(outcome, hang) {
						<-ctx.Done()
						return ctx.Err()
					}
					return outcome
				})
				assert.Equal(t, tt.want, err)
				assert.Equal(t, tt.timedOut, timedOut)
				if tt.takes > 0 {
					assert.Equal(t, tt.takes, time.Since(start))
				}
			})
		})
	}
}
