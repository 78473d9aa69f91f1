package kvcache

import (
	"context"
	"errors"

	"podlink/engine/fabric"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

const (
	// A chunk is what one call asks for. Large ones wake fewer threads for their
	// bytes, and small ones spread a short transfer over the lanes.
	minChunkBytes = 2 << 20
	maxChunkBytes = 8 << 20
	// window is the most calls that one transfer has in flight.
	window = 4

	extentBytes = 4 + 8 + 4 // on the wire
)

func (p *plan) chunkBytes() int { return min(max(p.bytes()/window, minChunkBytes), maxChunkBytes) }

// streamAll asks for every step, a few at a time.
func (r *reading) streamAll(ctx context.Context) error {
	outcomes := make(chan error, window)
	report := func(err error) { outcomes <- err }
	for asked, answered := 0, 0; answered < r.count; answered++ {
		for ; asked < min(answered+window, r.count); asked++ {
			r.ask(asked, report)
		}
		select {
		case err := <-outcomes:
			if err != nil {
				return err
			}
		case <-ctx.Done():
			return status.FromContext(ctx)
		}
	}
	return nil
}

// ask starts the call for one step. done must not block.
func (r *reading) ask(step int, done func(error)) {
	t := r.transfer
	room := scratches.Get().(*scratch)
	room.extents = r.extents(room.extents[:0], step)
	w := make(wire.Writer, 0, 12+extentBytes*len(room.extents))
	w.U64(r.grant.id)
	w.Count(len(room.extents))
	into := fabric.Scatter{Pieces: make([][]byte, len(room.extents)), Gate: &t.gate}
	for i, e := range room.extents {
		w.U32(uint32(r.from.layers.First + e.layer))
		w.U64(uint64(e.from))
		w.U32(uint32(e.size))
		into.Pieces[i] = r.destination(t.entry.cache, e)
	}
	scratches.Put(room)

	request := rpc.Request{Method: readMethod, Message: rpc.Message{Body: w}, Into: into}
	r.source.partner.session.Start(request, func(reply rpc.Message, err error) {
		reply.Release()
		switch {
		case errors.Is(err, fabric.ErrWithdrawn):
			done(errRevoked)
		case errors.Is(err, fabric.ErrFenced):
			done(errCacheClosed) // or the transfer has ended, and has its own reason
		default:
			done(recognizeRevoked(err))
		}
	})
}

func (s *Service) serveRead(from *rpc.Session, body []byte) (rpc.Message, error) {
	r := wire.NewReader(body)
	id, count := r.U64(), r.Count(extentBytes)
	if count > maxExtents {
		r.Failf("a read has %d extents, but the limit is %d", count, maxExtents)
	}
	if r.Err() != nil {
		return rpc.Message{}, r.Err()
	}
	s.mu.Lock()
	g, err := s.granted(id, from)
	s.mu.Unlock()
	if err != nil {
		return rpc.Message{}, err
	}

	cache, pieces, total := g.entry.cache, make([][]byte, count), 0
	for i := range pieces {
		tensor, offset, size := int(r.U32()), int(r.U64()), int(r.U32())
		total += size
		switch {
		case total > maxChunkBytes:
			return rpc.Message{}, status.Errorf(status.ResourceExhausted, "a read asks for more than the limit of %d bytes", maxChunkBytes)
		case tensor >= len(cache.tensors) || size == 0 || offset < 0 || offset > len(cache.Bytes(tensor))-size:
			return rpc.Message{}, status.Errorf(status.OutOfRange, "%d bytes at offset %d of tensor %d lie outside the cache", size, offset, tensor)
		case !g.covers(tensor, offset, size):
			return rpc.Message{}, status.Errorf(status.PermissionDenied, "%d bytes at offset %d of tensor %d were not offered", size, offset, tensor)
		}
		pieces[i] = cache.Bytes(tensor)[offset : offset+size]
	}
	return rpc.Message{Scatter: fabric.Scatter{Pieces: pieces, Gate: &g.gate}}, r.Finish()
}
