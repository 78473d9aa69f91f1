package mover

import (
	"cmp"
	"context"
	"sync"

	"podlink/engine/status"
)

// window keeps a bounded number of a transfer's pieces in flight. It has that many
// slots, and each takes the next piece when its last has ended. After a failure no
// piece starts, and the context of those in flight ends.
type window[P any] struct {
	ctx    context.Context // for the pieces
	cancel context.CancelCauseFunc
	// next runs under the lock, and never once done has been called.
	next func() (piece P, more bool)
	done func(error)

	mu      sync.Mutex
	slots   int // that have not run out of pieces
	failure error
	ended   bool
}

func newWindow[P any](ctx context.Context, slots int, next func() (P, bool), done func(error)) *window[P] {
	w := &window[P]{next: next, done: done, slots: slots}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	return w
}

// advance takes the outcome of a slot's piece, and returns its next if there is one.
func (w *window[P]) advance(err error) (piece P, more bool) {
	piece, more, last := w.take(err)
	if last {
		w.end(nil)
	} else if err != nil {
		w.cancel(err)
	}
	return piece, more
}

func (w *window[P]) take(err error) (piece P, more, last bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failure = cmp.Or(w.failure, err); w.failure == nil && !w.ended {
		piece, more = w.next()
	}
	if more && w.ctx.Err() != nil {
		w.failure, more = status.FromContext(w.ctx), false
	}
	if !more {
		w.slots--
	}
	return piece, more, w.slots == 0
}

// end reports the first failure, or else err, unless the end has been reported.
func (w *window[P]) end(err error) {
	w.mu.Lock()
	ended := w.ended
	w.ended, err = true, cmp.Or(w.failure, err)
	w.mu.Unlock()
	if !ended {
		w.done(err)
		w.cancel(err)
	}
}

// runWindow moves pieces with a function that blocks, on a goroutine for each slot,
// of which the caller's is one. It returns when no piece is in flight.
func runWindow[P any](ctx context.Context, slots int, next func() (P, bool), move func(context.Context, P) error) error {
	return await(func(done func(error)) {
		w := newWindow(ctx, slots, next, done)
		work := func() {
			defer status.Recover(func(bug error) { w.advance(bug) })
			for piece, more := w.advance(nil); more; {
				piece, more = w.advance(move(w.ctx, piece))
			}
		}
		for range slots - 1 {
			go work()
		}
		work()
	})
}

// startWindow moves pieces with a function that calls back. The next piece starts on
// the goroutine that ended the last, because waking another would slow the copies down.
// When ctx ends, done does not wait for the pieces in flight.
func startWindow[P any](ctx context.Context, slots int, next func() (P, bool), start func(context.Context, P, func(error)), done func(error)) {
	w := newWindow(ctx, slots, next, done)
	unwatch := func() bool { return false }
	w.done = func(err error) {
		unwatch()
		done(err)
	}
	w.mu.Lock() // keeps an early end from reading unwatch before it is set
	unwatch = context.AfterFunc(ctx, func() { w.end(status.FromContext(ctx)) })
	w.mu.Unlock()

	var advance func(error)
	advance = func(err error) {
		defer status.Recover(w.end)
		if piece, more := w.advance(err); more {
			start(w.ctx, piece, advance)
		}
	}
	for range slots {
		advance(nil)
	}
}

// InWindow calls move with each index below count, in order, and with at most width
// calls at a time. The first failure ends the context of the others and is returned,
// once they all have. It is for a service whose pieces are messages of its own.
func InWindow(ctx context.Context, width, count int, move func(ctx context.Context, index int) error) error {
	started := 0
	next := func() (index int, more bool) {
		started++
		return started - 1, started <= count
	}
	return runWindow(ctx, max(1, min(width, count)), next, move)
}
