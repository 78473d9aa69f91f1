package kvcache

import (
	"math"
	"slices"

	"podlink/engine/status"
	"podlink/engine/tensor"
)

// SliceKind says what a Slice selects.
type SliceKind int32

// The kinds of slice, as in NumPy.
const (
	// SliceRange is start:stop:step.
	SliceRange SliceKind = iota
	// SliceIndex takes the one index Start, and drops the axis.
	SliceIndex
	// SliceEllipsis stands for as many whole axes as the others leave.
	SliceEllipsis
)

// Slice selects along one axis of a block, by NumPy's rules: a negative number counts from the
// end, and a range stops at the ends of the axis. A Step of 0 stands for 1.
type Slice struct {
	Start, Stop, Step int64
	Kind              SliceKind
}

// WholeAxis is ":".
var WholeAxis = Slice{Stop: math.MaxInt64}

// maxSlices has room for an ellipsis.
const maxSlices = tensor.MaxRank

// pick is the indexes that a slice selects. There is at least one.
type pick struct{ first, count, step int }

func (s Slice) pick(n int64) (_ pick, found bool) {
	if s.Kind == SliceIndex {
		return pick{int((s.Start%n + n) % n), 1, 1}, -n <= s.Start && s.Start < n
	}
	step, least, most := min(max(s.Step, -n), n), int64(0), n
	if step == 0 {
		step = 1
	} else if step < 0 {
		least, most = -1, n-1
	}
	clamp := func(index int64) int64 {
		if index < 0 {
			index += n
		}
		return min(max(index, least), most)
	}
	start, length := clamp(s.Start), clamp(s.Stop)-clamp(s.Start)
	if step < 0 {
		length = -length
	}
	return pick{int(start), int(length-1)/abs(int(step)) + 1, int(step)}, length > 0
}

func (p pick) has(index int) bool {
	at := (index - p.first) / p.step
	return 0 <= at && at < p.count && p.first+at*p.step == index
}

func (p pick) meets(other pick) bool {
	if abs(p.step) == 1 && abs(other.step) == 1 {
		return p.has(other.first) || p.has(other.first+(other.count-1)*other.step) || other.has(p.first)
	}
	for i := range p.count {
		if other.has(p.first + i*p.step) {
			return true
		}
	}
	return false
}

// view is what a transfer takes of each block of a cache.
type view struct {
	placement
	// shape and strides are those of the slice, and picks has one for each axis of a whole block.
	shape   []int64
	strides []int
	picks   []pick
}

// newView slices the blocks of a cache. role says whose it is.
func newView(role string, layout Layout, given []Slice) (v view, err error) {
	shape, strides := layout.Shape[1:], layout.strides()
	if given, err = spellOut(role, given, shape); err != nil {
		return v, err
	}
	v.offset, _ = layout.Span()
	v.blockStride, strides = strides[0], strides[1:]
	for axis, s := range given {
		p, found := s.pick(shape[axis])
		if !found {
			return v, status.Errorf(status.OutOfRange, "the slice of the %s selects nothing on axis %d of the block shape %v", role, axis, shape)
		}
		v.offset, v.picks = v.offset+p.first*strides[axis], append(v.picks, p)
		if s.Kind == SliceRange {
			v.shape, v.strides = append(v.shape, int64(p.count)), append(v.strides, p.step*strides[axis])
		}
	}
	return v, nil
}

// spellOut returns a range or an index for each axis.
func spellOut(role string, given []Slice, shape []int64) ([]Slice, error) {
	before, after := given, []Slice(nil)
	if at := slices.IndexFunc(given, func(s Slice) bool { return s.Kind == SliceEllipsis }); at >= 0 {
		before, after = given[:at], given[at+1:]
	}
	missing := len(shape) - len(before) - len(after)
	if missing < 0 {
		return nil, status.Errorf(status.InvalidArgument,
			"the slice of the %s has %d axes, but the block shape is %v; a slice starts after the axis of the blocks", role, len(before)+len(after), shape)
	}
	all := slices.Concat(before, slices.Repeat([]Slice{WholeAxis}, missing), after)
	if slices.ContainsFunc(all, func(s Slice) bool { return s.Kind != SliceRange && s.Kind != SliceIndex }) {
		return nil, status.Errorf(status.InvalidArgument, "the slice of the %s may have only ranges, indexes and one ellipsis", role)
	}
	return all, nil
}
