package kvcache

import "podlink/engine/status"

// plan is what a transfer copies. Its bytes are counted tensor by tensor, and in
// each tensor in the order of the lists.
type plan struct {
	from, to side
	// anyDepth lets the caches differ in their number of tensors.
	anyDepth bool
	// fit sets these.
	blockBytes, tensors int
}

func (p *plan) checkLengths() error {
	if len(p.from.blocks) != len(p.to.blocks) {
		return status.Errorf(status.InvalidArgument, "the source list has %d blocks, but the destination list has %d", len(p.from.blocks), len(p.to.blocks))
	}
	return nil
}

// fit checks the plan against both caches.
func (p *plan) fit(source, destination Layout) error {
	if err := checkSameBlocks(source, destination); err != nil {
		return err
	}
	if !p.anyDepth && source.Tensors != destination.Tensors {
		return status.Errorf(status.InvalidArgument, "the tensor count is %d in the source, but %d in the destination", source.Tensors, destination.Tensors)
	}
	if err := p.checkLengths(); err != nil {
		return err
	}
	if err := p.from.checkFits("source", source); err != nil {
		return err
	}
	if err := p.to.checkFits("destination", destination); err != nil {
		return err
	}
	p.blockBytes, p.tensors = source.BlockBytes(), p.from.layers.count(source)
	if to := p.to.layers.count(destination); to != p.tensors {
		return status.Errorf(status.InvalidArgument, "the layer count is %d in the source, but %d in the destination", p.tensors, to)
	}
	return nil
}

// bytes cannot overflow, since no block of the destination is written twice.
func (p *plan) bytes() int { return p.tensors * len(p.to.blocks) * p.blockBytes }

// extent is a run of bytes that is unbroken in both caches.
type extent struct {
	layer          int // counted from the first of the plan
	from, to, size int
}

// maxExtents is the most in one step. With a few pieces more, a step still takes
// one vectored system call.
const maxExtents = 1020

// steps cuts a plan into parts of one size, but for the last.
type steps struct {
	*plan
	size, count int
}

func (p *plan) steps(maxBytes int) steps {
	size := maxBytes
	if p.blockBytes <= maxBytes {
		size = min(maxBytes/p.blockBytes, maxExtents) * p.blockBytes
	}
	return steps{p, size, (p.bytes() + size - 1) / size}
}

// mostExtents bounds those of one step. A part of one block may reach into the next.
func (s steps) mostExtents() int {
	return (s.size+s.blockBytes-1)/s.blockBytes + min(s.size%s.blockBytes, 1)
}

// extents appends those of one step to a list, with adjacent blocks merged.
func (s steps) extents(list []extent, step int) []extent {
	start := step * s.size
	index, skip := start/s.blockBytes, start%s.blockBytes
	layer, at := index/len(s.to.blocks), index%len(s.to.blocks)
	for left := min(s.size, s.bytes()-start); left > 0; skip = 0 {
		next := extent{
			layer: layer, size: min(s.blockBytes-skip, left),
			from: int(s.from.blocks[at])*s.blockBytes + skip, to: int(s.to.blocks[at])*s.blockBytes + skip,
		}
		if last := len(list) - 1; last >= 0 && list[last].adjoins(next) {
			list[last].size += next.size
		} else {
			list = append(list, next)
		}
		left -= next.size
		if at++; at == len(s.to.blocks) {
			layer, at = layer+1, 0
		}
	}
	return list
}

func (e extent) adjoins(next extent) bool {
	return e.from+e.size == next.from && e.to+e.size == next.to && e.layer == next.layer
}

// destination returns the memory that an extent is written to.
func (p *plan) destination(cache *Cache, e extent) []byte {
	return cache.Bytes(p.to.layers.First + e.layer)[e.to : e.to+e.size]
}
