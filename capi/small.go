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

// cutter holds a reference to the chunk that it is cutting up.
type cutter struct {
	chunk *memory.Buffer // apart, so that it can be released once the cutter is collected
	used  int
}

var cutters = sync.Pool{New: func() any {
	c := &cutter{chunk: new(memory.Buffer)}
	runtime.AddCleanup(c, (*memory.Buffer).Release, c.chunk)
	return c
}}

// allocate returns n bytes with arbitrary contents, from pool unless that is nil
// or they are too few for it to matter where they lie.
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
	c := cutters.Get().(*cutter)
	if c.used+n > c.chunk.Len() {
		fresh, err := memory.Alloc(chunkBytes)
		if err != nil {
			return memory.Buffer{}, err
		}
		c.chunk.Release()
		*c.chunk, c.used = fresh, 0
	}
	piece := c.chunk.Slice(c.used, n).Retain()
	c.used += (n + memory.Alignment - 1) &^ (memory.Alignment - 1)
	cutters.Put(c)
	return piece, nil
}
