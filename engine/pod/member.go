package pod

import (
	"context"
	"sync/atomic"
	"time"

	"podlink/engine/memory"
	"podlink/engine/metrics"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// DefaultCopyBytes is the usual budget for a member's copies of programs.
const DefaultCopyBytes = 1 << 30

// Join makes the node a member of the pod that is hosted at an address. It keeps
// copyBytes of programs, to save fetching them again. patience is how long it
// waits for the host, now and whenever that is lost; see NewClient.
func (s *Service) Join(ctx context.Context, address string, copyBytes int64, patience time.Duration) (_ *Pod, err error) {
	defer func() { err = status.Annotate(err, "join the pod at %q", address) }()
	client, err := s.NewClient(address, copyBytes, patience)
	if err != nil {
		return nil, err
	}
	m := &member{
		client:        client,
		uploadedBytes: s.hub.Metrics().Counter("pod_uploaded_bytes_total"),
		lateResults:   s.hub.Metrics().Counter("pod_late_results_total"),
	}
	ctx, stop := until(ctx, client.open)
	defer stop()
	if err := m.withHost(ctx, func(*rpc.Session) error { return nil }); err != nil {
		client.Close()
		return nil, err
	}
	return s.newPod(m)
}

// member asks the host about every key, and keeps its copies by uid. So a copy
// can save a transfer, but can never differ from what the host has now.
type member struct {
	client                     *Client
	joined                     atomic.Pointer[membership]
	uploadedBytes, lateResults *metrics.Counter
}

type membership struct {
	session *rpc.Session
	config  HostConfig
}

// withHost runs attempt until it ends for another reason than the loss of the
// host, or the host has been away for longer than the client's patience.
func (m *member) withHost(ctx context.Context, attempt func(*rpc.Session) error) error {
	var refusedSince time.Time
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
		switch patience := m.client.patience; {
		case err == nil || ctx.Err() != nil:
			return err
		case s.Err() != nil:
			refusedSince = time.Time{}
		case status.CodeOf(err) != status.Unavailable:
			return err
		case refusedSince.IsZero():
			refusedSince = time.Now()
		case patience > 0 && time.Since(refusedSince) > patience:
			return status.Annotate(err, "peer %s, for %v", s, patience)
		}
		if !pause(ctx) {
			cause := status.FromContext(ctx)
			return status.Errorf(status.CodeOf(cause), "%w; peer %s: %w", cause, s, err)
		}
	}
}

func (m *member) join(ctx context.Context, s *rpc.Session) error {
	body, err := call(ctx, s, rpc.Request{Method: methodJoin})
	if err != nil {
		return err
	}
	config, err := ParseHostConfig(body)
	if err == nil {
		m.client.noteLife(s)
		m.joined.Store(&membership{s, config})
	}
	return err
}

// answer is a verdict whose program has been fetched. One field is set.
type answer struct {
	program    memory.Buffer
	duty       remoteLease
	compileErr error
}

func (m *member) ask(ctx context.Context, s *rpc.Session, key string) (answer, error) {
	body, err := call(ctx, s, rpc.Request{
		Method: methodBegin, Message: rpc.Message{Body: []byte(key)},
		Late: releaseLate(s, func(body []byte) uint64 {
			v, _ := parseVerdict(body)
			return v.lease
		}),
	})
	if err != nil {
		return answer{}, err
	}
	v, err := parseVerdict(body)
	lease := remoteLease{s, v.lease}
	switch {
	case err != nil || v.err != nil:
		return answer{compileErr: v.err}, err
	case v.mustCompile:
		return answer{duty: lease}, nil
	}
	defer lease.release()
	program, err := m.client.lookup(ctx, Query{ByUID: true, UID: v.uid, Target: Main})
	if code := status.CodeOf(err); code == status.NotFound || code == status.Aborted {
		err = errNoLease // the lease pinned it, so the pod has ended since
	}
	return answer{program: program.Code()}, err
}

func (m *member) begin(ctx context.Context, key string) (memory.Buffer, duty, error) {
	var a answer
	err := m.withHost(ctx, func(s *rpc.Session) (err error) {
		a, err = m.ask(ctx, s, key)
		return err
	})
	switch {
	case err != nil:
		return memory.Buffer{}, nil, status.Annotate(err, "get the program of %s", Key{Prefix: key})
	case a.duty.session != nil:
		return memory.Buffer{}, &memberDuty{m, key, a.duty}, nil
	}
	return a.program, nil, a.compileErr
}

func (m *member) stats() PodStats {
	copies := m.client.Stats()
	return PodStats{Role: "member", HostConfig: m.joined.Load().config, Copies: &copies}
}

func (m *member) close(context.Context) { m.client.Close() }

type memberDuty struct {
	member *member
	key    string
	lease  remoteLease
}

// complete asks for the key again if the host has given up on this process. The
// work is not lost: it is published if the duty comes back here, and otherwise
// gives way to the program that the others have.
func (d *memberDuty) complete(ctx context.Context, program []byte) (outcome Outcome, err error) {
	m := d.member
	defer func() { d.lease.release() }()
	err = m.withHost(ctx, func(s *rpc.Session) error {
		for d.lease.session != s {
			a, err := m.ask(ctx, s, d.key)
			if err != nil {
				return err
			}
			if d.lease = a.duty; a.duty.session == nil && a.compileErr == nil {
				m.lateResults.Add(1)
				outcome.Program = a.program
				return nil
			}
		}
		lease := d.lease
		d.lease = remoteLease{}
		err := upload(ctx, lease, program)
		if outcome.Accepted = err == nil; outcome.Accepted {
			m.uploadedBytes.Add(len(program))
		}
		return err
	})
	return outcome, err
}

// upload sends program straight from the caller's memory, and ends the duty.
func upload(ctx context.Context, duty remoteLease, program []byte) error {
	s := duty.session
	reserve := duty.request(methodReserve, len(program), nil)
	reserve.Late = releaseLate(s, func(body []byte) uint64 {
		record, _ := parseLeaseRecord(body)
		return record.lease
	})
	body, err := call(ctx, s, reserve)
	if err != nil {
		duty.release() // in case the call never left
		return err
	}
	record, err := parseLeaseRecord(body)
	room := remoteLease{s, record.lease}
	if err == nil {
		err = room.movePieces(ctx, methodWrite, program)
	}
	if err == nil {
		_, err = call(ctx, s, room.request(methodCommit, 0, nil))
	}
	if err != nil {
		room.release()
	}
	return err
}

func (d *memberDuty) fail(ctx context.Context, compileErr error) error {
	_, err := call(ctx, d.lease.session, d.lease.request(methodFail, 0, compileErr))
	if err != nil {
		d.lease.release()
	}
	return err
}

func (d *memberDuty) abandon() { d.lease.release() }
