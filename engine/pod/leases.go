package pod

import (
	"context"
	"sync"
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/internal/random"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// MaxLeases is the most compilations and transfers that one peer may have open.
const MaxLeases = rpc.MaxCalls

// lease is what a server keeps for a peer. Any field may be unset.
type lease struct {
	ref         *Ref
	compilation *Compilation
	// data is being read or, if there is a compilation, written.
	data         memory.Buffer
	gate         memory.Gate
	arrived      []atomic.Bool // for each piece of an upload
	releaseQuota func()

	unwatch func() bool
}

func (l *lease) end() {
	l.gate.Close()
	l.data.Release()
	if l.releaseQuota != nil {
		l.releaseQuota()
	}
	if l.ref != nil {
		l.ref.Release()
	}
	if l.compilation != nil {
		l.compilation.Abandon()
	}
}

func (l *lease) piece(index uint64) (fabric.Scatter, error) {
	if count := pieceCount(l.data.Len()); index >= uint64(count) {
		return fabric.Scatter{}, status.Errorf(status.OutOfRange, "the program has %d pieces, so none has index %d", count, index)
	}
	return piece(l.data.Bytes(), int(index), &l.gate), nil
}

// leases is a server's work in flight: its leases, and the calls that may yet add one.
type leases struct {
	mu        sync.Mutex
	bySession map[*rpc.Session]map[uint64]*lease
	calls     int
	phase     phase
	idle      chan struct{} // closed when draining has left nothing in flight
}

type phase int

const (
	serving  phase = iota
	draining       // peers may finish reading
	stopped
)

// UNAVAILABLE tells a member to ask again, perhaps of the host's next pod.
var (
	errNotServing = status.Errorf(status.Unavailable, "no pod is hosted there")
	errNoLease    = status.Errorf(status.Unavailable, "the pod's host has given up on this transfer or compilation")
)

func newLeases() *leases {
	return &leases{bySession: map[*rpc.Session]map[uint64]*lease{}, idle: make(chan struct{})}
}

// enter counts a call until leave. While draining, it admits only peers that have a lease.
func (t *leases) enter(s *rpc.Session) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.phase != serving && t.bySession[s] == nil {
		return false
	}
	t.calls++
	return true
}

func (t *leases) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls--
	t.noteIdle()
}

func (t *leases) noteIdle() {
	if t.phase == draining && t.calls == 0 && len(t.bySession) == 0 {
		t.phase = stopped
		close(t.idle)
	}
}

// add takes l over, whatever the outcome, and ends it with the session at the latest.
func (t *leases) add(s *rpc.Session, l *lease) (id uint64, err error) {
	t.mu.Lock()
	switch {
	case t.phase == stopped || t.phase == draining && l.compilation != nil:
		err = errNotServing
	case len(t.bySession[s]) >= MaxLeases:
		err = status.Errorf(status.ResourceExhausted, "peer %s has %d compilations and transfers open, which is the limit", s, MaxLeases)
	default:
		// The ID is random, so that a lease of an earlier pod on the same node matches none.
		for id == 0 || t.bySession[s][id] != nil {
			id = random.Uint64()
		}
		if t.bySession[s] == nil {
			t.bySession[s] = map[uint64]*lease{}
		}
		t.bySession[s][id] = l
		l.unwatch = context.AfterFunc(s.Context(), func() { t.release(s, id) })
	}
	t.mu.Unlock()
	if err != nil {
		l.end()
	}
	return id, err
}

// find returns nil for an unknown lease. The lease may end at any moment.
func (t *leases) find(s *rpc.Session, id uint64) *lease {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.bySession[s][id]
}

// take is find, but leaves it to the caller to end the lease.
func (t *leases) take(s *rpc.Session, id uint64) *lease {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.remove(s, id)
}

func (t *leases) remove(s *rpc.Session, id uint64) *lease {
	l := t.bySession[s][id]
	if l == nil {
		return nil
	}
	l.unwatch()
	if delete(t.bySession[s], id); len(t.bySession[s]) == 0 {
		delete(t.bySession, s)
	}
	t.noteIdle()
	return l
}

func (t *leases) release(s *rpc.Session, id uint64) {
	if l := t.take(s, id); l != nil {
		l.end()
	}
}

// advance moves on to a later phase, and ends the leases that it does not allow.
func (t *leases) advance(next phase) {
	var ended []*lease
	t.mu.Lock()
	t.phase = max(t.phase, next)
	for s, byID := range t.bySession {
		for id, l := range byID {
			if t.phase == stopped || l.compilation != nil {
				ended = append(ended, t.remove(s, id))
			}
		}
	}
	t.noteIdle()
	t.mu.Unlock()
	for _, l := range ended {
		l.end()
	}
}

func (t *leases) count() (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, byID := range t.bySession {
		n += len(byID)
	}
	return n
}
