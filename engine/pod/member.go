package pod

import (
	"context"
	"sync/atomic"
	"time"

	"podlink/engine/internal/backoff"
	"podlink/engine/internal/call"
	"podlink/engine/internal/syncx"
	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// DefaultCopyBytes is the usual budget for a member's copies of programs.
const DefaultCopyBytes = 1 << 30

// Join makes the node a member of the pod that is hosted at an address. It keeps
// copyBytes of programs, to save fetching them again. timeout is how long it
// waits for the host, now and whenever that is lost; see NewClient.
func (s *Service) Join(ctx context.Context, address string, copyBytes int64, timeout time.Duration) (_ *Pod, err error) {
	defer func() { err = status.Annotate(err, "join the pod at %q", address) }()
	client, err := s.NewClient(address, copyBytes, timeout)
	if err != nil {
		return nil, err
	}
	m := &member{
		client:        client,
		uploadedBytes: s.hub.Metrics().Counter("pod_uploaded_bytes_total"),
		lateResults:   s.hub.Metrics().Counter("pod_late_results_total"),
	}
	ctx, stop := syncx.Join(ctx, client.open)
	defer stop()
	if err := m.withHost(ctx, func(*rpc.Session) error { return nil }); err != nil {
		client.Close()
		return nil, err
	}
	return s.newPod(m)
}

// member asks the host about every key, and keeps its copies by uid. A copy
// can thus save a transfer, but can never differ from what the host has now.
type member struct {
	client                     *Client
	joined                     atomic.Pointer[membership]
	uploadedBytes, lateResults *metrics.Counter
}

type membership struct {
	session *rpc.Session
	config  HostConfig
}

// withHost repeats attempt while it fails because the host is lost or serves no pod.
// It gives up once either has lasted for longer than the client's time-out.
func (m *member) withHost(ctx context.Context, attempt func(*rpc.Session) error) error {
	var refusedSince time.Time
	var pause backoff.Backoff
	for rejoin := false; ; rejoin = true {
		s, err := m.client.session(ctx)
		if err != nil {
			return err
		}
		if joined := m.joined.Load(); rejoin || joined == nil || joined.session != s {
			err = m.join(ctx, s)
		}
		if err == nil {
			err = attempt(s)
		}
		switch timeout := m.client.timeout; {
		case err == nil || ctx.Err() != nil:
			return err
		case s.Err() != nil:
			refusedSince = time.Time{}
			pause.Reset()
		case status.CodeOf(err) != status.Unavailable:
			return err
		case refusedSince.IsZero():
			refusedSince = time.Now()
		case timeout > 0 && time.Since(refusedSince) > timeout:
			return status.Annotate(err, "peer %s, for %v", s, timeout)
		}
		if !pause.Wait(ctx) {
			return stoppedWaiting(ctx, status.Annotate(err, "peer %s", s))
		}
	}
}

func (m *member) join(ctx context.Context, s *rpc.Session) error {
	body, err := joinMethod.Call(ctx, s, call.None{})
	if err != nil {
		return err
	}
	config, err := ParseHostConfig(body)
	if err == nil {
		m.client.noteIncarnation(s)
		m.joined.Store(&membership{s, config})
	}
	return err
}

// answer is the host's reply about a key, with its program fetched. One field is set.
type answer struct {
	program    memory.Buffer
	lease      remoteLease // a compile lease
	compileErr error
}

func (m *member) ask(ctx context.Context, s *rpc.Session, key string) (answer, error) {
	reply, err := beginMethod.CallOrUndo(ctx, s, key, func(s *rpc.Session, late beginReply) { remoteLease{s, late.lease}.release() })
	lease := remoteLease{s, reply.lease}
	switch {
	case err != nil || reply.err != nil:
		return answer{compileErr: reply.err}, err
	case reply.mustCompile:
		return answer{lease: lease}, nil
	}
	defer lease.release()
	program, err := m.client.lookup(ctx, Query{ByUID: true, UID: reply.uid, Target: Main})
	if code := status.CodeOf(err); code == status.NotFound || code == status.Aborted {
		err = errNoLease // the lease pinned the entry, so only the end of the pod can have removed it
	}
	return answer{program: program.Code()}, err
}

func (m *member) begin(ctx context.Context, key string) (memory.Buffer, compileLease, error) {
	var a answer
	err := m.withHost(ctx, func(s *rpc.Session) (err error) {
		a, err = m.ask(ctx, s, key)
		return err
	})
	switch {
	case err != nil:
		return memory.Buffer{}, nil, status.Annotate(err, "get the program of %s", Key{Prefix: key})
	case a.lease.session != nil:
		return memory.Buffer{}, &memberLease{m, key, a.lease}, nil
	}
	return a.program, nil, a.compileErr
}

func (m *member) stats() PodStats {
	copies := m.client.Stats()
	return PodStats{Role: "member", HostConfig: m.joined.Load().config, Copies: &copies}
}

func (m *member) close(context.Context) { m.client.Close() }

type memberLease struct {
	member *member
	key    string
	remote remoteLease
}

// complete asks for the key again if the host has given up on this process. The
// program is published if the member gets a new compile lease. Otherwise the outcome
// has the program that another process published.
func (l *memberLease) complete(ctx context.Context, program []byte) (outcome Outcome, err error) {
	m := l.member
	defer func() { l.remote.release() }()
	err = m.withHost(ctx, func(s *rpc.Session) error {
		for l.remote.session != s {
			a, err := m.ask(ctx, s, l.key)
			if err != nil {
				return err
			}
			if l.remote = a.lease; a.lease.session == nil && a.compileErr == nil {
				m.lateResults.Add(1)
				outcome.Program = a.program
				return nil
			}
		}
		lease := l.remote
		l.remote = remoteLease{}
		err := upload(ctx, lease, program)
		if outcome.Accepted = err == nil; outcome.Accepted {
			m.uploadedBytes.Add(len(program))
		}
		return err
	})
	return outcome, err
}

// upload sends program straight from the caller's memory, and ends the compile lease.
func upload(ctx context.Context, lease remoteLease, program []byte) error {
	s := lease.session
	reply, err := reserveMethod.CallOrUndo(ctx, s, lease.record(len(program)), func(s *rpc.Session, late leaseRecord) {
		remoteLease{s, late.lease}.release()
	})
	if err != nil {
		lease.release() // in case the call never left
		return err
	}
	room := remoteLease{s, reply.lease}
	if err = room.write(ctx, program); err == nil {
		_, err = commitMethod.Call(ctx, s, room.record(0))
	}
	if err != nil {
		room.release()
	}
	return err
}

func (l *memberLease) fail(ctx context.Context, compileErr error) error {
	_, err := failMethod.Call(ctx, l.remote.session, leaseRecord{lease: l.remote.id, err: compileErr})
	if err != nil {
		l.remote.release()
	}
	return err
}

func (l *memberLease) abandon() { l.remote.release() }
