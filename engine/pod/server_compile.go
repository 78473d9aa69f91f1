package pod

import (
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// The calls in this file let a member of the pod compile into the host's cache.
// Its duty is a lease, so the end of its session passes the duty on, and what it
// sends after that finds no lease.

func (s *server) join(*rpc.Incoming) (rpc.Message, error) {
	if s.hostConfig == nil {
		return rpc.Message{}, status.Errorf(status.FailedPrecondition, "that server only answers look-ups; join a node that hosts a pod")
	}
	if s.open.Err() != nil {
		return rpc.Message{}, errNotServing
	}
	return rpc.Message{Body: s.hostConfig}, nil
}

func (s *server) begin(r *rpc.Incoming) (rpc.Message, error) {
	if _, err := s.join(r); err != nil {
		return rpc.Message{}, err
	}
	ctx, stop := until(r.Context(), s.open)
	defer stop()
	ref, compilation, err := s.cache.Begin(ctx, Key{Prefix: string(r.Body)})
	switch {
	case err != nil && ctx.Err() != nil:
		return rpc.Message{}, err
	case err != nil:
		return rpc.Message{Body: verdict{err: err}.encode()}, nil
	}
	v := verdict{mustCompile: compilation != nil}
	if ref != nil {
		v.uid = ref.UID()
	}
	v.lease, err = s.leases.add(r.Session, &lease{ref: ref, compilation: compilation})
	return rpc.Message{Body: v.encode()}, err
}

// takeDuty returns the lease of a compilation, which the caller must end.
func (s *server) takeDuty(r *rpc.Incoming) (*lease, leaseRecord, error) {
	record, err := parseLeaseRecord(r.Body)
	if err != nil {
		return nil, record, err
	}
	if l := s.leases.find(r.Session, record.lease); l != nil && l.compilation != nil && s.leases.take(r.Session, record.lease) == l {
		return l, record, nil
	}
	return nil, record, errNoLease
}

func (s *server) fail(r *rpc.Incoming) (rpc.Message, error) {
	duty, record, err := s.takeDuty(r)
	if err != nil {
		return rpc.Message{}, err
	}
	defer duty.end()
	if record.err != nil {
		duty.compilation.Fail(record.err)
	}
	return rpc.Message{}, nil
}

func (s *server) reserve(r *rpc.Incoming) (rpc.Message, error) {
	duty, record, err := s.takeDuty(r)
	if err != nil {
		return rpc.Message{}, err
	}
	if len(duty.arrived) > 0 {
		duty.end()
		return rpc.Message{}, status.Errorf(status.FailedPrecondition, "the compilation already has room for its program")
	}
	upload := &lease{compilation: duty.compilation}
	if err := s.makeRoom(r, upload, record.number); err != nil {
		upload.end()
		return rpc.Message{}, err
	}
	id, err := s.leases.add(r.Session, upload)
	return rpc.Message{Body: leaseRecord{lease: id}.encode()}, err
}

func (s *server) makeRoom(r *rpc.Incoming, upload *lease, size uint64) (err error) {
	if err = checkProgramSize(size); err != nil {
		return err
	}
	if size > pieceBytes {
		ctx, stop := until(r.Context(), s.open)
		defer stop()
		if upload.releaseQuota, err = s.quota.acquire(ctx, upload, int(size)); err != nil {
			return err
		}
	}
	if upload.data, err = allocProgram(int(size)); err != nil {
		upload.compilation.Fail(err) // every waiter's result would fare the same
		return err
	}
	upload.arrived = make([]atomic.Bool, pieceCount(int(size)))
	return nil
}

func checkProgramSize(size uint64) error {
	if size > MaxProgramBytes {
		return status.Errorf(status.ResourceExhausted, "the program has %d bytes, but a pod carries at most %d", size, MaxProgramBytes)
	}
	return nil
}

// uploadPiece returns where a piece goes, and the flag that says it is there.
func (s *server) uploadPiece(session *rpc.Session, body []byte) (fabric.Scatter, *atomic.Bool, error) {
	record, err := parseLeaseRecord(body)
	if err != nil {
		return fabric.Scatter{}, nil, err
	}
	l := s.leases.find(session, record.lease)
	if l == nil || l.compilation == nil {
		return fabric.Scatter{}, nil, errNoLease
	}
	scatter, err := l.piece(record.number)
	if err != nil {
		return fabric.Scatter{}, nil, err
	}
	return scatter, &l.arrived[record.number], nil
}

func (s *server) place(session *rpc.Session, body []byte) (fabric.Scatter, error) {
	scatter, arrived, err := s.uploadPiece(session, body)
	if err == nil {
		arrived.Store(false) // a piece that comes again may be cut short
	}
	return scatter, err
}

func (s *server) write(r *rpc.Incoming) (rpc.Message, error) {
	_, arrived, err := s.uploadPiece(r.Session, r.Body)
	if err == nil {
		arrived.Store(true)
	}
	return rpc.Message{}, err
}

func (s *server) commit(r *rpc.Incoming) (rpc.Message, error) {
	upload, _, err := s.takeDuty(r)
	if err != nil {
		return rpc.Message{}, err
	}
	defer upload.end()
	upload.gate.Close() // readers must never see a write
	for i := range upload.arrived {
		if !upload.arrived[i].Load() {
			return rpc.Message{}, status.Errorf(status.DataLoss, "piece %d of the program's %d has not arrived", i, len(upload.arrived))
		}
	}
	return rpc.Message{}, publish(upload.compilation, upload.data.Retain())
}

// publish takes over a pod's program, which is an entry with one core.
func publish(compilation *Compilation, code memory.Buffer) error {
	if err := compilation.Add(Main, Program{present: true, data: code, codeBytes: code.Len()}); err != nil {
		return err
	}
	ref, err := compilation.Complete()
	if err == nil {
		ref.Release()
	}
	return err
}
