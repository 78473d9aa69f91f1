package kvcache

import (
	"encoding/binary"
	"slices"

	"podlink/engine/status"
	"podlink/engine/wire"
)

// MaxListBlocks is the most blocks in one transfer or hold.
const MaxListBlocks = 1 << 20

// Layers is the tensors of a cache from First up to, but not including, End. The
// zero value is all of them.
type Layers struct{ First, End int }

func (l Layers) all() bool { return l == Layers{} }

func (l Layers) contains(tensor int) bool { return l.all() || l.First <= tensor && tensor < l.End }

func (l Layers) count(layout Layout) int {
	if l.all() {
		return layout.Tensors
	}
	return l.End - l.First
}

// side is the blocks at one end of a transfer.
type side struct {
	blocks []int32
	// highest is the largest block number, or 0 if there is none.
	highest int32
	layers  Layers
}

// newSide copies a list. role is "source" or "destination".
func newSide(role string, blocks []int64, layers Layers) (side, error) {
	if len(blocks) > MaxListBlocks {
		return side{}, status.Errorf(status.ResourceExhausted, "the %s has %d blocks, but the limit for one list is %d", role, len(blocks), MaxListBlocks)
	}
	narrow := make([]int32, len(blocks))
	var highest uint64
	for i, block := range blocks {
		narrow[i], highest = int32(block), max(highest, uint64(block))
	}
	if highest >= MaxBlocks {
		at := slices.Index(blocks, int64(highest))
		return side{}, status.Errorf(status.OutOfRange, "%s block %d, at position %d, is not from 0 to %d", role, blocks[at], at, MaxBlocks-1)
	}
	return side{narrow, int32(highest), layers}, nil
}

func (s side) checkFits(role string, layout Layout) error {
	if l := s.layers; !l.all() && (l.First < 0 || l.First >= l.End || l.End > layout.Tensors) {
		return status.Errorf(status.OutOfRange, "the layers from %d up to %d are not a range of the %s's %d tensors", l.First, l.End, role, layout.Tensors)
	}
	if int(s.highest) >= layout.Blocks() {
		return status.Errorf(status.OutOfRange, "%s block %d, at position %d, is out of range: the cache has %d blocks",
			role, s.highest, slices.Index(s.blocks, s.highest), layout.Blocks())
	}
	return nil
}

func (s side) checkNoRepeats() error {
	block, found := s.findRepeat()
	if !found {
		return nil
	}
	first := slices.Index(s.blocks, block)
	second := first + 1 + slices.Index(s.blocks[first+1:], block)
	return status.Errorf(status.InvalidArgument, "destination block %d is repeated, at positions %d and %d", block, first, second)
}

func (s side) findRepeat() (block int32, found bool) {
	words := int(s.highest)/64 + 1
	if len(s.blocks) < 2 {
		return 0, false
	}
	// A bitmap is the faster way, unless it would dwarf the list.
	if words > 8*len(s.blocks) {
		sorted := slices.Clone(s.blocks)
		slices.Sort(sorted)
		for i, block := range sorted[1:] {
			if block == sorted[i] {
				return block, true
			}
		}
		return 0, false
	}
	seen := make([]uint64, words)
	for _, block := range s.blocks {
		word, bit := &seen[uint32(block)/64], uint64(1)<<(uint32(block)%64)
		if *word&bit != 0 {
			return block, true
		}
		*word |= bit
	}
	return 0, false
}

func (s side) write(w *wire.Writer) {
	w.U32(uint32(s.layers.First))
	w.U32(uint32(s.layers.End))
	w.Count(len(s.blocks))
	*w = slices.Grow(*w, 4*len(s.blocks))
	for _, block := range s.blocks {
		w.U32(uint32(block))
	}
}

func readSide(r *wire.Reader) side {
	s := side{layers: Layers{int(r.U32()), int(r.U32())}}
	n := r.Count(4)
	if n > MaxListBlocks {
		r.Failf("a list has %d blocks, but the limit is %d", n, MaxListBlocks)
		return side{}
	}
	raw, highest := r.Raw(4*n), uint32(0)
	s.blocks = make([]int32, n)
	for i := range s.blocks {
		block := binary.LittleEndian.Uint32(raw[4*i:])
		s.blocks[i], highest = int32(block), max(highest, block)
	}
	if highest >= MaxBlocks {
		r.Failf("a list names block %d", highest)
	}
	s.highest = int32(highest)
	return s
}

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
