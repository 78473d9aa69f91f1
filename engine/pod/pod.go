package pod

import (
	"context"
	"sync"
	"time"

	"podlink/engine/internal/syncx"
	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/status"
)

// Pod is a pod as its host or one of its members sees it. For as long as the
// host keeps a key's program, everyone who asks for the key gets those bytes.
// Its methods may be called from any goroutine.
type Pod struct {
	role     role
	service  *Service
	waitTime *metrics.Histogram
	open     context.Context
	cancel   context.CancelCauseFunc
	closing  sync.Once
}

// role is how a pod reaches the host's cache: directly, or over a link.
type role interface {
	begin(ctx context.Context, key string) (memory.Buffer, compileLease, error)
	stats() PodStats
	close(grace context.Context)
}

// compileLease stands for a Compilation in the host's cache. Exactly one of its
// methods is called.
type compileLease interface {
	complete(ctx context.Context, program []byte) (Outcome, error)
	fail(ctx context.Context, err error) error
	abandon()
}

func (s *Service) newPod(r role) (*Pod, error) {
	p := &Pod{role: r, service: s, waitTime: s.hub.Metrics().Histogram("pod_wait_seconds")}
	p.open, p.cancel = context.WithCancelCause(context.Background())
	if err := s.track(p); err != nil {
		return nil, err
	}
	return p, nil
}

// CompileIfAbsent returns a key's program, which the caller releases and must not
// change. compile runs in one process of the pod, and its error reaches every
// caller that was waiting.
func (p *Pod) CompileIfAbsent(ctx context.Context, key string, compile func() ([]byte, error)) (memory.Buffer, error) {
	cached, turn, err := p.Begin(ctx, key)
	if turn == nil {
		return cached, err
	}
	defer turn.Abandon()
	program, err := compile()
	if err != nil {
		_ = turn.Fail(ctx, err) // if the host does not hear of it, a waiter takes over
		return memory.Buffer{}, err
	}
	outcome, err := turn.Complete(ctx, program)
	if outcome.Accepted {
		return memory.Wrap(program, nil), nil
	}
	return outcome.Program, err
}

// Begin is the first half of CompileIfAbsent. It returns either the program or,
// if nobody else is compiling it, the caller's turn to.
func (p *Pod) Begin(ctx context.Context, key string) (memory.Buffer, *Turn, error) {
	name := Key{Prefix: key}
	if err := name.check(); err != nil {
		return memory.Buffer{}, nil, status.Annotate(err, "compile %s", name)
	}
	if p.open.Err() != nil {
		return memory.Buffer{}, nil, status.Annotate(context.Cause(p.open), "compile %s", name)
	}
	defer p.waitTime.Since(time.Now())
	ctx, stop := syncx.Join(ctx, p.open)
	defer stop()
	program, lease, err := p.role.begin(ctx, key)
	if lease == nil {
		return program, nil, err
	}
	// Closing a host ends its members' leases, and one of them may have passed to this call.
	if p.open.Err() != nil {
		lease.abandon()
		return memory.Buffer{}, nil, status.Annotate(context.Cause(p.open), "compile %s", name)
	}
	return memory.Buffer{}, &Turn{pod: p, key: name, lease: lease, unwatch: context.AfterFunc(p.open, lease.abandon)}, nil
}

// Turn is the right to compile a key for the pod. It ends with the first of
// Complete, Fail and Abandon.
type Turn struct {
	pod   *Pod
	key   Key
	lease compileLease
	// unwatch returns true at most once, and never if closing the pod has abandoned the lease.
	unwatch func() bool
}

// Outcome says which program the pod settled on.
type Outcome struct {
	// Accepted is false if the host gave up on this process while it compiled,
	// and took another's result. Then the caller must use Program, and release it.
	Accepted bool
	Program  memory.Buffer
}

// end gives the lease to the caller, or says why it is gone.
func (t *Turn) end() error {
	if t.unwatch() {
		return nil
	}
	if t.pod.open.Err() != nil {
		return context.Cause(t.pod.open)
	}
	return errEnded
}

// Complete gives the pod a copy of program, which it borrows until it returns. If
// ctx ends first, a waiter takes over.
func (t *Turn) Complete(ctx context.Context, program []byte) (outcome Outcome, err error) {
	defer func() { err = status.Annotate(err, "publish the program of %s", t.key) }()
	if err := checkProgramSize(uint64(len(program))); err != nil {
		_ = t.Fail(ctx, err) // if the host does not hear of it, a waiter takes over
		return Outcome{}, err
	}
	if err := t.end(); err != nil {
		return Outcome{}, err
	}
	ctx, stop := syncx.Join(ctx, t.pod.open)
	defer stop()
	return t.lease.complete(ctx, program)
}

// Fail gives the compiler's error to every waiter, and caches nothing. Its own
// error says that the host may not have heard, in which case a waiter takes over.
func (t *Turn) Fail(ctx context.Context, compileErr error) error {
	err := t.end()
	if err == nil {
		ctx, stop := syncx.Join(ctx, t.pod.open)
		defer stop()
		err = t.lease.fail(ctx, compileErr)
	}
	return status.Annotate(err, "report the failure of %s", t.key)
}

// Abandon lets a waiter take over. It does not wait.
func (t *Turn) Abandon() {
	if t.end() == nil {
		t.lease.abandon()
	}
}

// PodStats describes a pod at one moment.
type PodStats struct {
	// Role is "host" or "member".
	Role string `json:"role"`
	// HostConfig is the one that a member heard last.
	HostConfig
	// Cache and Leases are the host's. Leases counts the compilations and
	// transfers that members have open.
	Cache  *CacheStats `json:"cache,omitempty"`
	Leases int         `json:"leases"`
	// Copies is a member's.
	Copies *ClientStats `json:"copies,omitempty"`
}

// Stats returns the current figures.
func (p *Pod) Stats() PodStats { return p.role.stats() }

// Close is Shutdown with ShutdownGrace.
func (p *Pod) Close() {
	grace, stop := context.WithTimeout(context.Background(), ShutdownGrace)
	defer stop()
	p.Shutdown(grace)
}

// Shutdown cancels the pod's calls and abandons its turns. A host first lets
// members finish reading, until grace ends. Programs that were returned stay
// valid. It may be repeated.
func (p *Pod) Shutdown(grace context.Context) {
	p.closing.Do(func() {
		p.cancel(status.Errorf(status.Cancelled, "the pod was closed"))
		p.role.close(grace)
		p.service.forget(p)
	})
}
