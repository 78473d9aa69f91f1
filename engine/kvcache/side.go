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

func (l Layers) includes(other Layers) bool {
	return l.all() || !other.all() && l.First <= other.First && other.End <= l.End
}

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
	slice   []Slice
}

func checkListLength(blocks []int64) error {
	if len(blocks) > MaxListBlocks {
		return status.Errorf(status.ResourceExhausted, "a list has %d blocks, but the limit is %d", len(blocks), MaxListBlocks)
	}
	return nil
}

// newSide copies a list into narrow, which is as long. role says whose it is.
func newSide(role string, blocks []int64, layers Layers, narrow []int32) (side, error) {
	highest := narrowAll(narrow, blocks)
	if highest >= MaxBlocks {
		at := slices.Index(blocks, int64(highest))
		return side{}, status.Errorf(status.OutOfRange, "%s block %d, at position %d, is not from 0 to %d", role, blocks[at], at, MaxBlocks-1)
	}
	return side{blocks: narrow, highest: int32(highest), layers: layers}, nil
}

// narrowAll returns the highest number, as unsigned. Four at a time, the
// comparisons do not wait for one another.
func narrowAll(to []int32, from []int64) (highest uint64) {
	for ; len(from) >= 4 && len(to) >= 4; from, to = from[4:], to[4:] {
		a, b, c, d := uint64(from[0]), uint64(from[1]), uint64(from[2]), uint64(from[3])
		to[0], to[1], to[2], to[3] = int32(a), int32(b), int32(c), int32(d)
		highest = max(highest, max(max(a, b), max(c, d)))
	}
	for i, block := range from {
		to[i], highest = int32(block), max(highest, uint64(block))
	}
	return highest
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

func (s side) writeBlocks(w *wire.Writer) {
	w.Count(len(s.blocks))
	*w = slices.Grow(*w, 4*len(s.blocks))
	for _, block := range s.blocks {
		w.U32(uint32(block))
	}
}

func (s *side) readBlocks(r *wire.Reader) {
	n := r.Count(4)
	if n > MaxListBlocks {
		r.Failf("a list has %d blocks, but the limit is %d", n, MaxListBlocks)
		return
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
}
