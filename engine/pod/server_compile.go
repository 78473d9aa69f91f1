package pod

import (
	"sync/atomic"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/internal/syncx"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

// The calls in this file let a member of the pod compile into the host's cache. The
// member needs a compile lease for that. If its session ends, the lease passes to a
// waiter, and whatever the member sends afterwards is refused.

func (s *server) checkTakesMembers() error {
	if s.hostConfig == nil {
		return status.Errorf(status.FailedPrecondition, "that server only answers look-ups; join a node that hosts a pod")
	}
	if s.open.Err() != nil {
		return errNotServing
	}
	return nil
}

func (s *server) join(*rpc.Incoming, call.None) ([]byte, error) {
	return s.hostConfig, s.checkTakesMembers()
}

func (s *server) begin(in *rpc.Incoming, key string) (reply beginReply, err error) {
	if err := s.checkTakesMembers(); err != nil {
		return reply, err
	}
	ctx, stop := syncx.Join(in.Context(), s.open)
	defer stop()
	ref, compilation, err := s.cache.Begin(ctx, Key{Prefix: key})
	switch {
	case err != nil && ctx.Err() != nil:
		return reply, err
	case err != nil:
		return beginReply{err: err}, nil
	case ref != nil:
		reply.uid = ref.UID()
	}
	reply.mustCompile = compilation != nil
	reply.lease, err = s.leases.add(in.Session, &lease{ref: ref, compilation: compilation})
	return reply, err
}

// takeCompileLease removes a lease that has a compilation. The caller must end it.
func (s *server) takeCompileLease(from *rpc.Session, id uint64) (*lease, error) {
	if l := s.leases.find(from, id); l != nil && l.compilation != nil && s.leases.take(from, id) == l {
		return l, nil
	}
	return nil, errNoLease
}

func (s *server) fail(in *rpc.Incoming, record leaseRecord) (call.None, error) {
	l, err := s.takeCompileLease(in.Session, record.lease)
	if err != nil {
		return call.None{}, err
	}
	defer l.end()
	if record.err != nil {
		l.compilation.Fail(record.err)
	}
	return call.None{}, nil
}

func (s *server) reserve(in *rpc.Incoming, record leaseRecord) (reply leaseRecord, err error) {
	l, err := s.takeCompileLease(in.Session, record.lease)
	if err != nil {
		return reply, err
	}
	if len(l.arrived) > 0 {
		l.end()
		return reply, status.Errorf(status.FailedPrecondition, "the compilation already has room for its program")
	}
	upload := &lease{compilation: l.compilation}
	if err := s.makeRoom(in, upload, record.number); err != nil {
		upload.end()
		return reply, err
	}
	reply.lease, err = s.leases.add(in.Session, upload)
	return reply, err
}

func (s *server) makeRoom(in *rpc.Incoming, upload *lease, size uint64) (err error) {
	if err = checkProgramSize(size); err != nil {
		return err
	}
	if size > pieceBytes {
		ctx, stop := syncx.Join(in.Context(), s.open)
		defer stop()
		if upload.releaseQuota, err = s.quota.acquire(ctx, upload, int(size)); err != nil {
			return err
		}
	}
	if upload.data, err = allocProgram(int(size)); err != nil {
		upload.compilation.Fail(err) // a waiter's program would not fit either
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
func (s *server) uploadPiece(session *rpc.Session, record leaseRecord) (fabric.Scatter, *atomic.Bool, error) {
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

func (s *server) place(session *rpc.Session, record leaseRecord) (fabric.Scatter, error) {
	scatter, arrived, err := s.uploadPiece(session, record)
	if err == nil {
		arrived.Store(false) // a piece that comes again may be cut short
	}
	return scatter, err
}

func (s *server) write(in *rpc.Incoming, request writeRequest) (call.None, error) {
	_, arrived, err := s.uploadPiece(in.Session, request.leaseRecord)
	if err == nil {
		arrived.Store(true)
	}
	return call.None{}, err
}

func (s *server) commit(in *rpc.Incoming, record leaseRecord) (call.None, error) {
	upload, err := s.takeCompileLease(in.Session, record.lease)
	if err != nil {
		return call.None{}, err
	}
	defer upload.end()
	upload.gate.Close() // readers must never see a write
	for i := range upload.arrived {
		if !upload.arrived[i].Load() {
			return call.None{}, status.Errorf(status.DataLoss, "piece %d of the program's %d has not arrived", i, len(upload.arrived))
		}
	}
	return call.None{}, publish(upload.compilation, upload.data.Retain())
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
