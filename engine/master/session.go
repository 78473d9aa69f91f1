package master

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/status"
)

var errSessionClosed = status.Errorf(status.Cancelled, "the session was closed")

type session struct {
	handle  string
	graph   Graph
	devices Devices
	ctx     context.Context // ends when the session begins to close
	cancel  context.CancelCauseFunc
	unused  chan struct{} // closed when the last call has left after that
	closed  chan struct{}

	// changing is held to extend the graph or to plan, and guards the next two.
	changing turns
	version  int64
	plans    map[string]Plan // by sorted signature

	// calls counts the running ones, and has interrupted added when closing begins.
	calls   atomic.Int64
	timed   bool // whether anyone reads lastUse, which costs a look at the clock
	created time.Time
	lastUse atomic.Int64            // since created
	latest  atomic.Pointer[binding] // spares a repeated step the lock

	mu           sync.Mutex
	bindings     map[string]*binding // by signature, as callers order it
	callables    map[int64]callable
	partialRuns  map[string]*partialRun
	nextCallable int64
	nextPartial  int64
}

type callable struct {
	*binding
	options []byte
}

func newSession(graph Graph, devices Devices, timed bool) *session {
	s := &session{
		graph: graph, devices: devices, timed: timed, created: time.Now(),
		unused: make(chan struct{}), closed: make(chan struct{}), changing: make(turns, 1),
		plans: map[string]Plan{}, bindings: map[string]*binding{},
		callables: map[int64]callable{}, partialRuns: map[string]*partialRun{},
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

const interrupted = 1 << 62

// enter needs the manager's lock, so it never follows interrupt.
func (s *session) enter() { s.calls.Add(1) }

func (s *session) leave() {
	if s.timed {
		s.lastUse.Store(int64(time.Since(s.created)))
	}
	if s.calls.Add(-1) == interrupted {
		close(s.unused)
	}
}

func (s *session) idleTime() time.Duration {
	if s.calls.Load() > 0 {
		return 0
	}
	return time.Since(s.created) - time.Duration(s.lastUse.Load())
}

func (s *session) interrupt() {
	s.cancel(errSessionClosed)
	if s.calls.Add(interrupted) == interrupted {
		close(s.unused)
	}
}

// close follows interrupt.
func (s *session) close(ctx context.Context) {
	defer close(s.closed)
	<-s.unused
	for _, run := range s.partialRuns {
		run.End(ctx)
	}
	s.graph.Close(ctx)
}

func (s *session) addTo(stats *ManagerStats) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats.RunningCalls += int(s.calls.Load())
	stats.Callables += len(s.callables)
	stats.PartialRuns += len(s.partialRuns)
}

// NewStepID returns 56 random bits with bit 56 set.
func NewStepID() uint64 { return rand.Uint64()>>8 | 1<<56 }

// within runs work while the session is open, and cancels it if that is closed.
func within[R any](ctx context.Context, m *Manager, handle string, requestID int64, method string,
	work func(context.Context, *session) (R, error),
) (response R, err error) {
	s, err := m.use(handle, requestID, method)
	if err != nil {
		return response, err
	}
	defer s.leave()
	ctx, stop := join(ctx, s.ctx)
	defer stop()
	if response, err = work(ctx, s); err != nil && ctx.Err() != nil {
		err = status.FromContext(ctx)
	} else if result, isStep := any(&response).(*Result); isStep && s.ctx.Err() != nil {
		*result, err = Settle(s.ctx, *result, err) // ctx hears of the closing a moment later
	}
	return response, err
}

// ExtendSession implements Master.
func (m *Manager) ExtendSession(ctx context.Context, request ExtendSessionRequest) (int64, error) {
	return within(ctx, m, request.Session, 0, "", func(ctx context.Context, s *session) (int64, error) {
		if err := s.changing.take(ctx); err != nil {
			return 0, err
		}
		defer s.changing.give()
		if request.CurrentGraphVersion != s.version {
			return 0, status.Errorf(status.Aborted, "the graph of session %q has version %d, not %d", s.handle, s.version, request.CurrentGraphVersion)
		}
		if err := s.graph.Extend(ctx, request.GraphDef); err != nil {
			return 0, err
		}
		s.version++
		return s.version, nil
	})
}

// RunStep implements Master.
func (m *Manager) RunStep(ctx context.Context, request RunStepRequest) (Result, error) {
	return m.counted(within(ctx, m, request.Session, request.RequestID, "RunStep", func(ctx context.Context, s *session) (Result, error) {
		if request.PartialRun != "" {
			return s.runPart(ctx, &request)
		}
		b, err := s.bind(ctx, &request.Signature)
		if err != nil {
			return Result{}, err
		}
		return b.run(ctx, request.Values, request.Options)
	}))
}

func (m *Manager) counted(result Result, err error) (Result, error) {
	m.counts.steps.Add(1)
	if err != nil {
		m.counts.failed.Add(1)
	}
	return result, err
}

// MakeCallable implements Master.
func (m *Manager) MakeCallable(ctx context.Context, request PrepareRequest) (int64, error) {
	return within(ctx, m, request.Session, request.RequestID, "MakeCallable", func(ctx context.Context, s *session) (int64, error) {
		b, err := s.bind(ctx, &request.Signature)
		if err != nil {
			return 0, err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if err := checkRoom(len(s.callables), "callables"); err != nil {
			return 0, err
		}
		handle := s.nextCallable
		s.nextCallable++
		s.callables[handle] = callable{b, slices.Clone(request.Options)}
		return handle, nil
	})
}

func checkRoom(count int, what string) error {
	if count >= MaxPrepared {
		return status.Errorf(status.ResourceExhausted, "the session has %d %s, which is the limit", MaxPrepared, what)
	}
	return nil
}

// RunCallable implements Master.
func (m *Manager) RunCallable(ctx context.Context, request RunCallableRequest) (Result, error) {
	return m.counted(within(ctx, m, request.Session, request.RequestID, "RunCallable", func(ctx context.Context, s *session) (Result, error) {
		s.mu.Lock()
		c, known := s.callables[request.Handle]
		s.mu.Unlock()
		if !known {
			return Result{}, status.Errorf(status.InvalidArgument, "session %q has no callable %d: it was released, or never made", s.handle, request.Handle)
		}
		return c.run(ctx, request.Values, c.options)
	}))
}

// ReleaseCallable implements Master.
func (m *Manager) ReleaseCallable(_ context.Context, c Callable) error {
	s, err := m.use(c.Session, 0, "")
	if err != nil {
		return err
	}
	defer s.leave()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.callables, c.Handle)
	return nil
}
