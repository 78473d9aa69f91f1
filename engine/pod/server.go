package pod

import (
	"context"

	"podlink/engine/fabric"
	"podlink/engine/internal/call"
	"podlink/engine/internal/timers"
	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// DefaultMemoryQuota bounds the programs that a server is sending or
	// receiving at one time, which the cache's budget does not cover.
	DefaultMemoryQuota = 2 << 30
	// ShutdownGrace is how long peers get to finish reading when a pod ends.
	ShutdownGrace = timers.PodShutdown
)

// server answers peers from one cache.
type server struct {
	cache *Cache
	// hostConfig is nil if peers may only look programs up.
	hostConfig []byte
	quota      *quota
	leases     *leases
	// open ends when shutdown begins.
	open  context.Context
	close context.CancelCauseFunc
}

func newServer(cache *Cache, hostConfig []byte) *server {
	s := &server{cache: cache, hostConfig: hostConfig, quota: newQuota(DefaultMemoryQuota), leases: newLeases()}
	s.open, s.close = context.WithCancelCause(context.Background())
	return s
}

// shutdown lets peers finish reading, and reports whether they did before ctx ended.
func (s *server) shutdown(ctx context.Context) bool {
	s.close(errNotServing)
	s.leases.advance(draining)
	defer s.leases.advance(stopped)
	select {
	case <-s.leases.idle:
	case <-ctx.Done():
	}
	select {
	case <-s.leases.idle:
		return true
	default:
		return false
	}
}

func (s *server) get(in *rpc.Incoming, q Query) (d description, err error) {
	if err := q.check(); err != nil {
		return d, err
	}
	var ref *Ref
	if q.ByUID {
		ref, err = s.cache.LookupUID(q.UID, int(q.Core))
	} else {
		ref, err = s.cache.Lookup(q.ProtoKey)
	}
	if err != nil {
		return d, err
	}
	defer ref.Release()

	p := ref.Cores()[ref.core].program(q.Target)
	d = description{
		present: p.present, mayModifyVariables: p.MayModifyVariables,
		codeBytes: uint64(p.Code().Len()), metadataBytes: uint64(p.Metadata().Len()),
	}
	if !d.fits() {
		return d, status.Errorf(status.Internal,
			"it has %d bytes and %d of metadata, but at most %d of each can be fetched", d.codeBytes, d.metadataBytes, MaxProgramBytes)
	}
	// A large program gets a lease even where it can be lent, since the reply may
	// have to be sent again over a fabric that cannot lend.
	if p.data.Len() > pieceBytes {
		releaseQuota, err := s.quota.acquire(in.Context(), &p.data.Bytes()[0], p.data.Len())
		if err == nil {
			d.lease, err = s.leases.add(in.Session, &lease{data: p.data.Retain(), releaseQuota: releaseQuota})
		}
		if err != nil {
			return d, err
		}
	}
	d.buffers = []memory.Buffer{p.data.Retain()}
	return d, nil
}

func (s *server) read(in *rpc.Incoming, record leaseRecord) (fabric.Scatter, error) {
	l := s.leases.find(in.Session, record.lease)
	if l == nil || l.compilation != nil {
		return fabric.Scatter{}, errNoLease
	}
	return l.piece(record.number)
}

func (s *server) release(in *rpc.Incoming, record leaseRecord) (call.None, error) {
	s.leases.release(in.Session, record.lease)
	return call.None{}, nil
}
