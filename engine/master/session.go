package master

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"podlink/engine/internal/random"
	"podlink/engine/internal/syncx"
	"podlink/engine/status"
)

var errSessionClosed = status.Errorf(status.Cancelled, "the session was closed")

// graphSession is what the Master interface calls a session. It is unrelated to rpc.Session.
type graphSession struct {
	handle  string
	graph   Graph
	devices Devices
	ctx     context.Context // ends when the session begins to close
	cancel  context.CancelCauseFunc
	unused  chan struct{} // closed when it is closing and the last call has left
	closed  chan struct{}

	// graphLock is taken to extend the graph or to plan, and guards the next two.
	graphLock *semaphore.Weighted
	version   int64
	plans     map[string]Plan // by sorted signature

	// calls counts the running calls. closingFlag is added to it when closing begins.
	calls   atomic.Int64
	timed   bool // whether lastUse is kept, which costs each call a reading of the clock
	created time.Time
	lastUse atomic.Int64              // in nanoseconds since created
	latest  atomic.Pointer[boundPlan] // lets a repeated step skip the lock

	mu           sync.Mutex
	boundPlans   map[string]*boundPlan // by signature, as callers order it
	callables    map[int64]callable
	partialRuns  map[string]*partialRun
	nextCallable int64
	nextPartial  int64
}

type callable struct {
	*boundPlan
	options []byte
}

func newGraphSession(graph Graph, devices Devices, timed bool) *graphSession {
	s := &graphSession{
		graph: graph, devices: devices, timed: timed, created: time.Now(),
		unused: make(chan struct{}), closed: make(chan struct{}), graphLock: semaphore.NewWeighted(1),
		plans: map[string]Plan{}, boundPlans: map[string]*boundPlan{},
		callables: map[int64]callable{}, partialRuns: map[string]*partialRun{},
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

const closingFlag = 1 << 62

// enter counts a call. It needs the manager's lock, so it cannot come after beginClose.
func (s *graphSession) enter() { s.calls.Add(1) }

func (s *graphSession) leave() {
	if s.timed {
		s.lastUse.Store(int64(time.Since(s.created)))
	}
	if s.calls.Add(-1) == closingFlag {
		close(s.unused)
	}
}

func (s *graphSession) idleTime() time.Duration {
	if s.calls.Load() > 0 {
		return 0
	}
	return time.Since(s.created) - time.Duration(s.lastUse.Load())
}

func (s *graphSession) beginClose() {
	s.cancel(errSessionClosed)
	if s.calls.Add(closingFlag) == closingFlag {
		close(s.unused)
	}
}

// close waits for the calls that beginClose has cancelled, and then closes the graph.
func (s *graphSession) close(ctx context.Context) {
	defer close(s.closed)
	<-s.unused
	for _, run := range s.partialRuns {
		run.End(ctx)
	}
	s.graph.Close(ctx)
}

func (s *graphSession) addTo(stats *ManagerStats) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats.RunningCalls += int(s.calls.Load())
	stats.Callables += len(s.callables)
	stats.PartialRuns += len(s.partialRuns)
}

// Step IDs are a sequence with a random start, because asking the system for each
// one would cost more than the rest of a local step.
var (
	firstStepID = sync.OnceValue(random.Uint64)
	stepCount   atomic.Uint64
)

// NewStepID returns 56 pseudo-random bits with bit 56 set. A process never repeats one.
func NewStepID() uint64 {
	const stride = 0x9e3779b97f4a7c15 // odd, so the sequence visits every value
	return (firstStepID()+stepCount.Add(1)*stride)&(1<<56-1) | 1<<56
}

// inSession runs work while the session is open, and cancels it if that is closed.
func inSession[R any](ctx context.Context, m *Manager, handle string, requestID int64, method string,
	work func(context.Context, *graphSession) (R, error),
) (response R, err error) {
	s, err := m.use(handle, requestID, method)
	if err != nil {
		return response, err
	}
	defer s.leave()
	ctx, stop := syncx.Join(ctx, s.ctx)
	defer stop()
	if response, err = work(ctx, s); err != nil && ctx.Err() != nil {
		err = status.FromContext(ctx)
	} else if result, isStep := any(&response).(*Result); isStep && s.ctx.Err() != nil {
		*result, err = Settle(s.ctx, *result, err) // ctx itself ends a moment after the session does
	}
	return response, err
}

// ExtendSession implements Master.
func (m *Manager) ExtendSession(ctx context.Context, request ExtendSessionRequest) (int64, error) {
	return inSession(ctx, m, request.Session, 0, "", func(ctx context.Context, s *graphSession) (int64, error) {
		if err := acquire(ctx, s.graphLock); err != nil {
			return 0, err
		}
		defer s.graphLock.Release(1)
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
	return m.counted(inSession(ctx, m, request.Session, request.RequestID, "RunStep", func(ctx context.Context, s *graphSession) (Result, error) {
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
	return inSession(ctx, m, request.Session, request.RequestID, "MakeCallable", func(ctx context.Context, s *graphSession) (int64, error) {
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
	return m.counted(inSession(ctx, m, request.Session, request.RequestID, "RunCallable", func(ctx context.Context, s *graphSession) (Result, error) {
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
