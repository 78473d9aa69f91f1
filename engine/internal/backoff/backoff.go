// Package backoff spaces the attempts at something that may succeed later.
package backoff

import (
	"cmp"
	"context"
	"time"

	"podlink/engine/internal/random"
	"podlink/engine/internal/timers"
)

// Backoff is a pause that doubles. The zero value is ready to use, and has no pause yet.
type Backoff struct {
	// Longest bounds the pause. Zero stands for timers.LongestRetryPause.
	Longest time.Duration
	// Hurry, if set, cuts a pause short.
	Hurry <-chan struct{}

	pause time.Duration
}

// Wait follows a failed attempt: it is Grow and then Sleep.
func (b *Backoff) Wait(ctx context.Context) bool {
	b.Grow()
	return b.Sleep(ctx)
}

// Grow doubles the pause.
func (b *Backoff) Grow() {
	b.pause = max(timers.FirstPause, min(2*b.pause, cmp.Or(b.Longest, timers.LongestRetryPause)))
}

// Reset takes the pause back to none.
func (b *Backoff) Reset() { b.pause = 0 }

// Sleep waits out the pause, and reports whether ctx is still live. It leaves out a random
// part, up to a quarter, so that the peers of a restarted node do not come back in step.
func (b *Backoff) Sleep(ctx context.Context) bool {
	if b.pause > 0 {
		select {
		case <-time.After(b.pause - random.UpTo(b.pause/4)):
		case <-b.Hurry:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Retry repeats attempt while it fails with an error that is transient, until ctx ends or limit
// has passed. A negative limit is none. The attempt's context ends with either.
//
// timedOut reports that the limit ended it. The error is then that of the last attempt which ran
// to its end, if any did, since one that was cut short says less.
func Retry(ctx context.Context, limit time.Duration, transient func(error) bool, attempt func(context.Context) error) (timedOut bool, err error) {
	limited := ctx
	if limit >= 0 {
		var stop context.CancelFunc
		limited, stop = context.WithTimeout(ctx, limit)
		defer stop()
	}
	var pause Backoff
	for {
		latest := attempt(limited)
		if latest == nil || !transient(latest) {
			return false, latest
		}
		if err == nil || limited.Err() == nil {
			err = latest
		}
		if !pause.Wait(limited) {
			return ctx.Err() == nil, err
		}
	}
}
