package main

import (
	"runtime"
	"sync"

	"podlink/engine/memory"
)

// Tiny tensors and descriptions are cut from shared chunks, which takes neither
// a lock nor an allocation. The price is that one of them keeps its whole chunk.
const (
	maxSmallBytes = 512
	chunkBytes    = 4 << 10
)

// cutter is what sync.Pool keeps. Its chunk is a separate object, so that a cleanup
// can release the chunk once the pool has dropped the cutter.
type cutter struct {
	*chunk
}

// chunk takes the references for all its pieces at once, so that cutting one needs no
// atomic operation. spare counts those that no piece has.
type chunk struct {
	memory.Buffer
	used, spare int
}

func (c *chunk) release() { c.ReleaseMany(c.spare) }

var cutters = sync.Pool{New: func() any {
	c := &cutter{new(chunk)}
	runtime.AddCleanup(c, (*chunk).release, c.chunk)
	return c
}}

// allocate returns n bytes with arbitrary contents, from pool if that is not nil.
// A few bytes never come from the pool, since they are copied to a peer in any case.
func allocate(n int, pool *memory.Pool) (memory.Buffer, error) {
	switch {
	case n > 0 && n <= maxSmallBytes:
		return cut(n)
	case pool != nil:
		return pool.Alloc(n)
	default:
		return memory.Alloc(n)
	}
}

func cut(n int) (memory.Buffer, error) {
	const mostPieces = chunkBytes / memory.Alignment
	c := cutters.Get().(*cutter)
	if c.used+n > c.Len() {
		fresh, err := memory.Alloc(chunkBytes)
		if err != nil {
			return memory.Buffer{}, err
		}
		c.release()
		*c.chunk = chunk{Buffer: fresh.RetainMany(mostPieces), spare: 1 + mostPieces}
	}
	piece := c.Slice(c.used, n)
	c.used += (n + memory.Alignment - 1) &^ (memory.Alignment - 1)
	c.spare--
	cutters.Put(c)
	return piece, nil
}
