package master

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"podlink/engine/internal/random"
	"podlink/engine/internal/syncx"
	"podlink/engine/internal/timers"
	"podlink/engine/respcache"
	"podlink/engine/status"
)

// Limits of a Manager. Past one, the answer is RESOURCE_EXHAUSTED.
const (
	MaxSessions = 1 << 16
	// MaxPrepared is for each of a session's signatures, callables and open partial runs.
	MaxPrepared = 1 << 16
	// MaxNames is for the feeds, fetches and targets of a signature together.
	MaxNames = 1 << 16
)

const (
	trackedRequestIDs = 10_000
	// minSweepPeriod keeps a tiny idle limit from making the sweeper spin.
	minSweepPeriod = 10 * time.Millisecond
)

// ErrShutDown is the answer of a master that has shut down.
var ErrShutDown = status.Errorf(status.Unavailable, "the master has shut down")

// Manager is a Master that keeps the sessions and leaves graphs to an Executor.
type Manager struct {
	executor  Executor
	idleLimit time.Duration
	recent    *respcache.RecentRequestIDs
	ctx       context.Context // ends with Shutdown
	cancel    context.CancelCauseFunc
	counts    struct{ created, expired, steps, failed atomic.Int64 }

	mu       sync.RWMutex
	sessions map[string]*graphSession // nil after Shutdown
	closing  map[*graphSession]bool
	// users counts all that may use the executor: sessions, calls outside a session and
	// the sweeper. It has one more until Shutdown has closed the sessions.
	users   int
	stopped chan struct{} // closed when the last user has left after Shutdown
}

var _ Master = (*Manager)(nil)

// NewManager starts a master. If idleLimit is positive, a session that has been
// unused for longer is closed.
func NewManager(executor Executor, idleLimit time.Duration) *Manager {
	m := &Manager{
		executor: executor, idleLimit: idleLimit,
		sessions: map[string]*graphSession{}, closing: map[*graphSession]bool{}, users: 1, stopped: make(chan struct{}),
	}
	m.recent, _ = respcache.NewRecentRequestIDs(trackedRequestIDs, 1) // these arguments are valid
	m.ctx, m.cancel = context.WithCancelCause(context.Background())
	if idleLimit > 0 {
		m.users++
		go m.sweep()
	}
	return m
}

// Shutdown unregisters the master, closes its sessions, and waits until the
// executor is no longer in use. Past ctx it goes on in the background, and may
// be called again to wait for that.
func (m *Manager) Shutdown(ctx context.Context) error {
	UnregisterAll(m)
	m.mu.Lock()
	running := m.sessions != nil
	sessions := m.forgetAll()
	m.sessions = nil
	m.mu.Unlock()
	if running {
		m.cancel(ErrShutDown)
		_ = m.complete(ctx, func(ctx context.Context) error { // the wait below reports a time-out
			defer m.leave()
			m.closeAll(ctx, sessions)
			return nil
		})
	}
	select {
	case <-m.stopped:
		return nil
	case <-ctx.Done():
		return status.Annotate(status.FromContext(ctx), "shut down master")
	}
}

func (m *Manager) enter() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sessions == nil {
		return ErrShutDown
	}
	m.users++
	return nil
}

func (m *Manager) leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users--; m.users == 0 {
		close(m.stopped)
	}
}

// complete runs work to its end, but waits for it only while ctx lasts. If ctx cannot
// end, work runs on the caller's goroutine.
func (m *Manager) complete(ctx context.Context, work func(context.Context) error) error {
	if ctx.Done() == nil {
		ctx, stop := syncx.Join(ctx, m.ctx)
		defer stop()
		return work(ctx)
	}
	done := make(chan error, 1)
	go func() {
		defer status.Recover(func(bug error) { done <- bug })
		done <- work(Detach(m.ctx))
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return status.FromContext(ctx)
	}
}

// CreateSession implements Master.
func (m *Manager) CreateSession(ctx context.Context, request CreateSessionRequest) (CreateSessionResponse, error) {
	if err := m.enter(); err != nil {
		return CreateSessionResponse{}, err
	}
	defer m.leave()
	ctx, stop := syncx.Join(ctx, m.ctx)
	defer stop()
	devices, err := m.sessionDevices(ctx, request)
	if err != nil {
		return CreateSessionResponse{}, m.explainShutdown(err)
	}
	graph, err := m.executor.Open(ctx, request)
	if err != nil {
		return CreateSessionResponse{}, m.explainShutdown(err)
	}
	s := newGraphSession(graph, devices, m.idleLimit > 0)
	if err = ended(ctx); err == nil {
		err = m.add(s)
	}
	if err != nil {
		graph.Close(ctx)
		return CreateSessionResponse{}, err
	}
	return CreateSessionResponse{Session: s.handle}, nil
}

// explainShutdown replaces the error of an executor that Shutdown has interrupted.
func (m *Manager) explainShutdown(err error) error {
	if err != nil && m.ctx.Err() != nil {
		return ErrShutDown
	}
	return err
}

func (m *Manager) add(s *graphSession) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.sessions == nil:
		return ErrShutDown
	case len(m.sessions) >= MaxSessions:
		return status.Errorf(status.ResourceExhausted, "the master has %d sessions, which is the limit; close some", MaxSessions)
	}
	for s.handle == "" || m.sessions[s.handle] != nil {
		s.handle = fmt.Sprintf("%016x", random.Uint64())
	}
	m.sessions[s.handle] = s
	m.users++
	m.counts.created.Add(1)
	return nil
}

// find returns an open session, or an error with the given code. It needs the lock.
func (m *Manager) find(handle string, ifUnknown status.Code) (*graphSession, error) {
	if s := m.sessions[handle]; s != nil {
		return s, nil
	}
	if m.sessions == nil {
		return nil, ErrShutDown
	}
	return nil, status.Errorf(ifUnknown, "session %.100q is unknown: it was closed, or its master has restarted; create a new one", handle)
}

// use returns a session that stays open until its leave is called.
func (m *Manager) use(handle string, requestID int64, method string) (*graphSession, error) {
	if err := m.recent.TrackUnique(requestID, method); err != nil {
		return nil, m.explainShutdown(err)
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	s, err := m.find(handle, status.Aborted)
	if err == nil {
		s.enter()
	}
	return s, err
}

// CloseSession implements Master.
func (m *Manager) CloseSession(ctx context.Context, handle string) error {
	m.mu.Lock()
	s, err := m.find(handle, status.Aborted)
	if err == nil {
		m.forget(s)
	}
	m.mu.Unlock()
	if err != nil {
		return err
	}
	return m.complete(ctx, func(ctx context.Context) error {
		m.close(ctx, s)
		return nil
	})
}

// forget cancels a session and makes its handle unknown. It needs the lock, and the
// caller must then close the session.
func (m *Manager) forget(s *graphSession) {
	delete(m.sessions, s.handle)
	m.closing[s] = true
	s.beginClose()
}

func (m *Manager) forgetAll() []*graphSession {
	sessions := slices.Collect(maps.Values(m.sessions))
	for _, s := range sessions {
		m.forget(s)
	}
	return sessions
}

func (m *Manager) close(ctx context.Context, s *graphSession) {
	defer m.leave()
	s.close(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.closing, s)
}

func (m *Manager) closeAll(ctx context.Context, sessions []*graphSession) {
	for _, s := range sessions {
		m.close(ctx, s)
	}
}

// Reset implements Master.
func (m *Manager) Reset(ctx context.Context, request ResetRequest) error {
	if _, err := parseFilters(request.DeviceFilters); err != nil {
		return err
	}
	if err := m.enter(); err != nil {
		return err
	}
	m.mu.Lock()
	closedByOthers := slices.Collect(maps.Keys(m.closing))
	sessions := m.forgetAll()
	m.mu.Unlock()
	request = ResetRequest{slices.Clone(request.Containers), slices.Clone(request.DeviceFilters)} // the work may outlast the call
	return m.complete(ctx, func(ctx context.Context) error {
		defer m.leave()
		m.closeAll(ctx, sessions)
		for _, s := range closedByOthers {
			<-s.closed
		}
		return m.explainShutdown(m.executor.Reset(ctx, request))
	})
}

func (m *Manager) sweep() {
	defer m.leave()
	defer status.Recover(func(error) {}) // sessions then stay until they are closed
	ticker := time.NewTicker(min(timers.MasterSweep, max(m.idleLimit, minSweepPeriod)))
	defer ticker.Stop()
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-ticker.C:
			m.closeAll(Detach(m.ctx), m.forgetIdle())
		}
	}
}

func (m *Manager) forgetIdle() (idle []*graphSession) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.sessions {
		if s.idleTime() > m.idleLimit {
			m.forget(s)
			idle = append(idle, s)
		}
	}
	m.counts.expired.Add(int64(len(idle)))
	return idle
}

// ManagerStats describes a Manager at one moment.
type ManagerStats struct {
	Sessions        int   `json:"sessions"`
	RunningCalls    int   `json:"running_calls"`
	Callables       int   `json:"callables"`
	PartialRuns     int   `json:"partial_runs"`
	SessionsCreated int64 `json:"sessions_created"`
	SessionsExpired int64 `json:"sessions_expired"`
	// Steps counts each part of a partial run, and includes StepsFailed.
	Steps       int64 `json:"steps"`
	StepsFailed int64 `json:"steps_failed"`
}

// Stats returns the current figures.
func (m *Manager) Stats() ManagerStats {
	m.mu.RLock()
	defer m.mu.RUnlock()
	stats := ManagerStats{
		Sessions: len(m.sessions), SessionsCreated: m.counts.created.Load(), SessionsExpired: m.counts.expired.Load(),
		Steps: m.counts.steps.Load(), StepsFailed: m.counts.failed.Load(),
	}
	for _, s := range m.sessions {
		s.addTo(&stats)
	}
	return stats
}
