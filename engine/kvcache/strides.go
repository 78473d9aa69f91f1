package kvcache

import (
	"cmp"
	"slices"

	"podlink/engine/memory"
	"podlink/engine/status"
)

func abs(n int) int { return max(n, -n) }

// strides returns the bytes from one index to the next on each axis, or 0 where it has only one.
func (l Layout) strides() []int {
	strides, dense := make([]int, len(l.Shape)), l.DType.ItemBytes()
	for axis, n := range slices.Backward(l.Shape) {
		switch {
		case n == 1:
		case l.Strides == nil:
			strides[axis] = dense
		default:
			strides[axis] = int(l.Strides[axis])
		}
		dense *= int(n)
	}
	return strides
}

// Span says where a tensor's memory lies: its first item is origin bytes above its lowest byte,
// and its highest byte ends size bytes above that lowest one.
func (l Layout) Span() (origin, size int) {
	if l.Strides == nil {
		return 0, l.TensorBytes()
	}
	size = l.DType.ItemBytes()
	for axis, stride := range l.strides() {
		reach := int(l.Shape[axis]-1) * stride
		origin, size = origin+max(-reach, 0), size+abs(reach)
	}
	return origin, size
}

func (l Layout) spanBytes() int {
	_, size := l.Span()
	return size
}

// WithStrides returns the layout with those strides, or says why a cache cannot have them.
// Strides that make the tensors dense are left out.
func (l Layout) WithStrides(strides []int64) (Layout, error) {
	dense := Layout{Tensors: l.Tensors, DType: l.DType, Shape: slices.Clone(l.Shape)}
	l = dense
	l.Strides = slices.Clone(strides)
	if err := l.check(); err != nil {
		return l, err
	}
	if slices.Equal(l.strides(), dense.strides()) {
		return dense, nil
	}
	return l, nil
}

// checkStrides needs a valid shape.
func (l Layout) checkStrides() error {
	if len(l.Strides) != len(l.Shape) {
		return status.Errorf(status.InvalidArgument, "shape %v has %d axes, but there are %d strides", l.Shape, len(l.Shape), len(l.Strides))
	}
	room := memory.MaxBytes - l.DType.ItemBytes()
	for axis, stride := range l.strides() {
		steps := max(int(l.Shape[axis]-1), 1)
		if stride > room/steps || stride < -room/steps {
			return status.Errorf(status.ResourceExhausted, "with shape %v and strides of %v bytes a tensor spans more than the limit of %d bytes", l.Shape, l.Strides, memory.MaxBytes)
		}
		room -= steps * abs(stride)
	}
	if f := l.footprint(); slices.ContainsFunc(f.levels, func(v level) bool { return v.stride < v.innerBytes }) {
		return status.Errorf(status.InvalidArgument,
			"with shape %v and strides of %v bytes one axis runs into another, as in a broadcast view; each item needs memory of its own", l.Shape, l.Strides)
	}
	return nil
}

// footprint says which bytes of its span a tensor has. They are unbroken pieces of one size,
// each within a block, which repeat along the levels.
type footprint struct {
	pieceBytes int
	levels     []level // the widest first
}

// level is an axis as it lies in memory.
type level struct {
	count, stride int
	// innerBytes is the span of one index.
	innerBytes       int
	blocks, reversed bool
}

func (l Layout) footprint() footprint {
	var levels []level
	for axis, stride := range l.strides() {
		if n := int(l.Shape[axis]); n > 1 {
			levels = append(levels, level{count: n, stride: abs(stride), blocks: axis == 0, reversed: stride < 0})
		}
	}
	slices.SortFunc(levels, func(a, b level) int { return cmp.Compare(a.stride, b.stride) })
	f := footprint{pieceBytes: l.DType.ItemBytes()}
	span := f.pieceBytes
	for _, v := range levels {
		v.innerBytes, span = span, span+(v.count-1)*v.stride
		if f.levels == nil && !v.blocks && v.stride == f.pieceBytes {
			f.pieceBytes = span
		} else {
			f.levels = append(f.levels, v)
		}
	}
	slices.Reverse(f.levels)
	return f
}

// locate finds the block that a byte of the span belongs to, and how much of its piece is left
// from there. That is 0 for a byte between the pieces.
func (f *footprint) locate(offset int) (block, left int) {
	for i := range f.levels {
		v := &f.levels[i]
		index := offset / v.stride
		if offset -= index * v.stride; index >= v.count {
			return 0, 0
		}
		if v.blocks {
			if block = index; v.reversed {
				block = v.count - 1 - index
			}
		}
	}
	return block, max(f.pieceBytes-offset, 0)
}

// meets reports whether two tensors whose spans start that far apart share a byte.
func (f footprint) meets(distance int) bool {
	if len(f.levels) == 0 {
		return distance < f.pieceBytes
	}
	v, inner := f.levels[0], footprint{f.pieceBytes, f.levels[1:]}
	shift, below := distance/v.stride, distance%v.stride
	above := v.stride - below
	return shift < v.count && below < v.innerBytes && inner.meets(below) ||
		shift+1 < v.count && above < v.innerBytes && inner.meets(above)
}

// checkApart refuses tensors, with spans at those addresses, that share a byte. They may interleave.
func checkApart[A uintptr | memory.DeviceAddress](addresses []A, layout Layout) error {
	order := make([]int, len(addresses))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(addresses[a], addresses[b]) })
	distance := func(i, j int) A { return addresses[order[j]] - addresses[order[i]] }
	// Among evenly spaced tensors, the first meets every distance.
	firsts := 1
	for i := 2; i < len(order); i++ {
		if distance(i-1, i) != distance(0, 1) {
			firsts = len(order)
		}
	}
	f, span := layout.footprint(), A(layout.spanBytes())
	for i := range firsts {
		for j := i + 1; j < len(order) && distance(i, j) < span; j++ {
			if f.meets(int(distance(i, j))) {
				return status.Errorf(status.InvalidArgument, "tensors %d and %d share memory", order[i], order[j])
			}
		}
	}
	return nil
}
