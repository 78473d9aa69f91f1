package kvcache

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/rpc"
	"podlink/engine/status"
)

type direction uint8

const (
	pulling direction = iota
	pushing
	// receiving is the destination's part in a peer's push.
	receiving
	// errand moves no bytes, and is not measured.
	errand
)

var directionNames = [...]string{"pull", "push", "receive"}

var errCancelled = status.Errorf(status.Cancelled, "cancelled")

// Transfer is a pull, a push or an errand in flight. Once it is done, for whatever reason, this
// process no longer touches its blocks. Its methods may be called from any goroutine.
type Transfer struct {
	service   *Service
	direction direction
	// explain adds to a failure what the transfer was.
	explain func(error) error
	parts   []*part
	// The usual single part takes no allocation.
	only     part
	onlyList [1]*part
	start    time.Time
	ready    marks
	// bytes is the size of the plans, once that is known.
	bytes                  atomic.Int64
	unfenced, awaitingHold atomic.Bool
	// An errand sets its result before it succeeds.
	linked     *rpc.Peer
	heldBlocks []int
	// fitted is set once the parts have passed all checks, and begun before any byte moves.
	fitted, begun bool

	ending sync.Once
	done   chan struct{}
	err    error // set before done is closed

	mu       sync.Mutex
	cause    error // of the first abort
	cancel   context.CancelCauseFunc
	timer    *time.Timer
	watchers []func()
}

// spareTransfers takes back those that ended before anyone had seen them.
var spareTransfers = sync.Pool{New: func() any { return new(Transfer) }}

// succeeded stands for every transfer that ends within the call that starts it.
var succeeded = sync.OnceValue(func() *Transfer {
	t := &Transfer{done: make(chan struct{})}
	close(t.done)
	return t
})

func (t *Transfer) init(s *Service, d direction, parts int, explain func(error) error) {
	t.service, t.direction, t.explain = s, d, explain
	if t.onlyList[0], t.parts = &t.only, t.onlyList[:]; parts != 1 {
		t.parts = make([]*part, parts)
		for i := range t.parts {
			t.parts[i] = new(part)
		}
	}
}

// admit counts the transfer as in flight. If it succeeds, complete must follow.
func (t *Transfer) admit() error {
	t.done, t.start = make(chan struct{}), time.Now()
	s := t.service
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return errServiceClosed
	case slices.ContainsFunc(t.parts, func(p *part) bool { return p.entry.transfers == nil }):
		return errCacheClosed
	case s.transfers >= MaxTransfers:
		return status.Errorf(status.ResourceExhausted, "%d transfers are in flight, which is the limit; wait for some", MaxTransfers)
	}
	s.transfers++
	s.tasks.Add(1)
	for _, p := range t.parts {
		p.entry.transfers[t] = struct{}{}
	}
	if len(t.parts) == 0 {
		s.cacheless[t] = struct{}{}
	}
	return nil
}

func (t *Transfer) abortAfter(timeout time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if timeout > 0 && !t.IsDone() {
		t.timer = time.AfterFunc(timeout, func() {
			defer status.Recover(t.finish)
			what := "not finished"
			if t.awaitingHold.Load() {
				what = "the peer did not offer the hold"
			}
			t.abort(status.Errorf(status.DeadlineExceeded, "%s within %v", what, timeout))
		})
	}
}

// context ends when the transfer is aborted. Call it once.
func (t *Transfer) context() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cancel = cancel; t.cause != nil {
		cancel(t.cause)
	}
	return ctx
}

// run completes the transfer with the outcome of work, on a goroutine of its own, once it is ready.
func (t *Transfer) run(work func(ctx context.Context) error) {
	go func() {
		defer status.Recover(t.complete)
		ctx := t.context()
		defer t.cancel(nil)
		err := t.ready.wait(ctx)
		if err == nil {
			err = work(ctx)
		}
		t.complete(err)
	}()
}

// complete takes the outcome of the transfer's work, which an abort may have overtaken.
func (t *Transfer) complete(err error) {
	t.dropLists()
	t.finish(err)
	t.service.tasks.Done()
}

// abort ends the transfer early. A push ends only when the peer has confirmed that
// it writes no more, and any other before abort returns.
func (t *Transfer) abort(cause error) {
	t.mu.Lock()
	if t.cause == nil {
		t.cause = cause
	}
	cause, cancel := t.cause, t.cancel
	t.mu.Unlock()
	if t.direction != pushing {
		t.finish(cause)
	}
	if cancel != nil {
		cancel(cause)
	}
}

// finish fences the transfer and publishes its outcome. Only the first call counts.
func (t *Transfer) finish(err error) {
	var watchers []func()
	t.ending.Do(func() {
		for _, p := range t.parts {
			p.gate.Close()
		}
		s := t.service
		s.mu.Lock()
		s.transfers--
		delete(s.cacheless, t)
		for _, p := range t.parts {
			delete(p.entry.transfers, t)
		}
		s.mu.Unlock()
		t.record(err)

		t.mu.Lock()
		defer t.mu.Unlock()
		if err != nil {
			t.err = t.explain(err)
		}
		if t.timer != nil {
			t.timer.Stop()
		}
		watchers, t.watchers = t.watchers, nil
		close(t.done)
	})
	for _, watcher := range watchers {
		watcher()
	}
}

func (t *Transfer) record(err error) {
	if t.direction == errand {
		return
	}
	m := t.service.meters.transfers[t.direction]
	if err != nil {
		m.failed.Add(1)
		return
	}
	m.succeeded.Add(1)
	m.bytes.Add(int(t.bytes.Load()))
	m.latency.Since(t.start)
}

// IsDone reports whether the transfer has ended.
func (t *Transfer) IsDone() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

// Done is closed when the transfer has ended.
func (t *Transfer) Done() <-chan struct{} { return t.done }

// Err waits for the end. nil means that all bytes are in the destination.
func (t *Transfer) Err() error {
	<-t.done
	return t.err
}

// OnDone calls watcher, which must not block, once the transfer has ended.
func (t *Transfer) OnDone(watcher func()) {
	t.mu.Lock()
	done := t.IsDone()
	if !done {
		t.watchers = append(t.watchers, watcher)
	}
	t.mu.Unlock()
	if done {
		watcher()
	}
}

// Cancel ends a pull before it returns. A push ends once the peer has confirmed
// that it writes no more, or has been silent for FencePatience.
func (t *Transfer) Cancel() {
	if !t.IsDone() {
		t.abort(errCancelled)
	}
}

// Fenced waits for the end, and reports whether the destination's blocks are
// certain not to be written again. It is false only for a push whose peer gave
// no answer, and which may still store bytes that it had begun to fetch.
func (t *Transfer) Fenced() bool {
	<-t.done
	return !t.unfenced.Load()
}
