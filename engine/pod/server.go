package pod

import (
	"context"
	"time"

	"podlink/engine/memory"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

const (
	// DefaultMemoryQuota bounds the programs that a server is sending or
	// receiving at one time, which the cache's budget does not cover.
	DefaultMemoryQuota = 2 << 30
	// ShutdownGrace is how long peers get to finish reading when a pod ends.
	ShutdownGrace = 20 * time.Second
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

func (s *server) get(r *rpc.Incoming) (rpc.Message, error) {
	q, err := parseQuery(r.Body)
	if err != nil {
		return rpc.Message{}, err
	}
	var ref *Ref
	if q.ByUID {
		ref, err = s.cache.LookupUID(q.UID, int(q.Core))
	} else {
		ref, err = s.cache.Lookup(q.ProtoKey)
	}
	if err != nil {
		return rpc.Message{}, err
	}
	defer ref.Release()

	p := ref.Cores()[ref.core].program(q.Target)
	d := description{
		present: p.present, mayModifyVariables: p.MayModifyVariables,
		codeBytes: uint64(p.Code().Len()), metadataBytes: uint64(p.Metadata().Len()),
	}
	if !d.fits() {
		return rpc.Message{}, status.Errorf(status.Internal,
			"it has %d bytes and %d of metadata, but at most %d of each can be fetched", d.codeBytes, d.metadataBytes, MaxProgramBytes)
	}
	// A large one gets a lease even where it can be lent, since the reply may
	// have to be sent again over a fabric that cannot lend.
	large := p.data.Len() > pieceBytes
	if large {
		releaseQuota, err := s.quota.acquire(r.Context(), &p.data.Bytes()[0], p.data.Len())
		if err == nil {
			d.lease, err = s.leases.add(r.Session, &lease{data: p.data.Retain(), releaseQuota: releaseQuota})
		}
		if err != nil {
			return rpc.Message{}, err
		}
	}
	return rpc.Message{Body: d.encode(), Buffers: []memory.Buffer{p.data.Retain()}, LendOnly: large}, nil
}

func (s *server) read(r *rpc.Incoming) (rpc.Message, error) {
	record, err := parseLeaseRecord(r.Body)
	if err != nil {
		return rpc.Message{}, err
	}
	l := s.leases.find(r.Session, record.lease)
	if l == nil || l.compilation != nil {
		return rpc.Message{}, errNoLease
	}
	scatter, err := l.piece(record.number)
	return rpc.Message{Scatter: scatter}, err
}

func (s *server) release(r *rpc.Incoming) (rpc.Message, error) {
	record, err := parseLeaseRecord(r.Body)
	if err == nil {
		s.leases.release(r.Session, record.lease)
	}
	return rpc.Message{}, err
}
