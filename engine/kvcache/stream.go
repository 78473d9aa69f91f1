package kvcache

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"podlink/engine/fabric"
	"podlink/engine/rpc"
	"podlink/engine/status"
	"podlink/engine/wire"
)

const (
	// A chunk is the steps that one call asks for. Large ones wake fewer threads for
	// their bytes, and small ones at the end let the lanes finish together.
	streamStepBytes = 1 << 20
	maxChunkBytes   = 8 << 20
	maxChunkExtents = 2048
	// window is the most calls that one transfer has in flight.
	window = 4

	extentBytes = 4 + 8 + 4 // on the wire
)

var le = binary.LittleEndian

// streaming asks for a reading's chunks. Each answer asks for the next, on the
// goroutine that brought it, because waking another would slow the copies down.
type streaming struct {
	*reading
	ctx     context.Context
	outcome chan error

	mu              sync.Mutex
	asked, inFlight int // steps, and calls
	over            bool
}

// streamAll does not look at the plan once it has returned.
func (r *reading) streamAll(ctx context.Context) error {
	s := &streaming{reading: r, ctx: ctx, outcome: make(chan error, 1), inFlight: window}
	for range window {
		s.answered(nil)
	}
	defer s.end(nil)
	select {
	case err := <-s.outcome:
		return err
	case <-ctx.Done():
		return status.FromContext(ctx)
	}
}

func (s *streaming) answered(err error) {
	if err != nil {
		s.end(err)
		return
	}
	switch next, more, complete := s.nextChunk(); {
	case more:
		s.ask(s.ctx, next, s.answered)
	case complete:
		s.end(nil)
	}
}

// nextChunk gives the place of an answered call to the next, if there is one.
func (s *streaming) nextChunk() (next chunk, more, complete bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.over || s.asked == s.count {
		s.inFlight--
		return next, false, s.inFlight == 0
	}
	first := s.asked
	s.asked += max(1, min((s.count-first)/window, maxChunkBytes/s.size, maxChunkExtents/s.mostExtents()))
	return s.chunk(first, s.asked), true, false
}

func (s *streaming) end(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.over {
		s.over = true
		s.outcome <- err
	}
}

// chunk is a call that is ready to be made.
type chunk struct {
	body wire.Writer
	into *fabric.Pieces
}

// chunk describes the steps from first up to end.
func (r *reading) chunk(first, end int) chunk {
	room := scratches.Get().(*scratch)
	defer scratches.Put(room)
	room.extents = room.extents[:0]
	for step := first; step < end; step++ {
		room.extents = r.extents(room.extents, step)
	}
	c := chunk{make(wire.Writer, 0, 12+extentBytes*len(room.extents)), fabric.NewPieces()}
	c.body.U64(r.grant.id)
	c.body.Count(len(room.extents))
	for _, e := range room.extents {
		c.body.U32(uint32(r.from.layers.First + e.layer))
		c.body.U64(uint64(e.from))
		c.body.U32(uint32(e.size))
		c.into.List = append(c.into.List, r.destination(r.transfer.entry.cache, e))
	}
	return c
}

// ask makes the call, and calls it off when ctx ends. done must not block.
func (r *reading) ask(ctx context.Context, c chunk, done func(error)) {
	request := rpc.Request{
		Method: readMethod, Message: rpc.Message{Body: c.body},
		Into: fabric.Scatter{Pieces: c.into.List, Gate: &r.transfer.gate}, Wanted: ctx,
	}
	r.source.partner.session.Start(request, func(reply rpc.Message, err error) {
		reply.Release()
		switch {
		case err == nil:
			c.into.Free() // after a failure, the connection's reader may still be at it
			done(nil)
		case ctx.Err() != nil:
			done(status.FromContext(ctx))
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
	if count > maxChunkExtents {
		r.Failf("a read has %d extents, but the limit is %d", count, maxChunkExtents)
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

	cache, pieces, total := g.entry.cache, fabric.NewPieces(), 0
	for extent := range slices.Chunk(r.Raw(count*extentBytes), extentBytes) {
		tensor, offset, size := int(le.Uint32(extent)), int(le.Uint64(extent[4:])), int(le.Uint32(extent[12:]))
		total += size
		switch {
		case total > maxChunkBytes:
			return rpc.Message{}, status.Errorf(status.ResourceExhausted, "a read asks for more than the limit of %d bytes", maxChunkBytes)
		case tensor >= len(cache.tensors) || size == 0 || offset < 0 || offset > len(cache.Bytes(tensor))-size:
			return rpc.Message{}, status.Errorf(status.OutOfRange, "%d bytes at offset %d of tensor %d lie outside the cache", size, offset, tensor)
		case !g.covers(tensor, offset, size):
			return rpc.Message{}, status.Errorf(status.PermissionDenied, "%d bytes at offset %d of tensor %d were not offered", size, offset, tensor)
		}
		pieces.List = append(pieces.List, cache.Bytes(tensor)[offset:offset+size])
	}
	return rpc.Message{Scatter: fabric.Scatter{Pieces: pieces.List, Gate: &g.gate}, Pieces: pieces}, r.Finish()
}
