package kvcache

import (
	"math"
	"slices"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

const (
	// MaxTensors is the most tensors in a cache.
	MaxTensors = 1 << 16
	// MaxBlocks is the most blocks in a cache.
	MaxBlocks = math.MaxInt32
	// TensorAlignment is where the tensors of an allocated cache start.
	TensorAlignment = 512
)

// Layout describes a cache: tensors of one type and shape, whose first axis
// counts blocks. Its lists are never changed.
type Layout struct {
	Tensors int
	DType   tensor.DType
	Shape   []int64
	// Strides has the bytes from one index to the next on each axis, and is nil for dense tensors.
	Strides []int64
}

// LayoutOf returns the layout of a cache of such tensors, or says why they cannot make one.
// It does not look at their data.
func LayoutOf(tensors []tensor.Tensor) (Layout, error) {
	l := Layout{Tensors: len(tensors), DType: tensor.Uint8}
	if len(tensors) > 0 {
		l.DType, l.Shape = tensors[0].DType, tensors[0].Shape
	}
	if err := l.check(); err != nil {
		return l, err
	}
	for i, t := range tensors {
		switch {
		case t.DType != l.DType:
			return l, status.Errorf(status.InvalidArgument, "tensor %d has dtype %v, but tensor 0 has %v", i, t.DType, l.DType)
		case !slices.Equal(t.Shape, l.Shape):
			return l, status.Errorf(status.InvalidArgument, "tensor %d has shape %v, but tensor 0 has %v", i, t.Shape, l.Shape)
		}
	}
	return l, nil
}

func (l Layout) check() error {
	size, err := tensor.ByteSize(l.DType, l.Shape)
	switch {
	case err != nil:
		return err
	case l.Tensors < 1 || l.Tensors > MaxTensors:
		return status.Errorf(status.InvalidArgument, "a cache has 1 to %d tensors, not %d", MaxTensors, l.Tensors)
	case len(l.Shape) == 0 || size == 0:
		return status.Errorf(status.InvalidArgument, "shape %v holds no block; its first axis counts blocks, and no axis may be 0", l.Shape)
	case l.Shape[0] > MaxBlocks:
		return status.Errorf(status.InvalidArgument, "shape %v has %d blocks, but the limit is %d", l.Shape, l.Shape[0], MaxBlocks)
	case l.stride() > memory.MaxBytes/l.Tensors:
		return status.Errorf(status.ResourceExhausted, "%d tensors of %d bytes exceed the limit of %d bytes", l.Tensors, size, memory.MaxBytes)
	case l.Strides != nil:
		return l.checkStrides()
	}
	return nil
}

// Blocks returns the number of blocks.
func (l Layout) Blocks() int { return int(l.Shape[0]) }

// BlockBytes returns the size of a block in one tensor.
func (l Layout) BlockBytes() int {
	size := l.DType.ItemBytes()
	for _, n := range l.Shape[1:] {
		size *= int(n)
	}
	return size
}

// TensorBytes returns the size of one tensor's items.
func (l Layout) TensorBytes() int { return l.Blocks() * l.BlockBytes() }

// stride is the distance between the tensors of an allocated cache.
func (l Layout) stride() int {
	return (l.TensorBytes() + TensorAlignment - 1) / TensorAlignment * TensorAlignment
}

// cut returns the tensors in an allocated cache's memory.
func (l Layout) cut(whole memory.Buffer) []memory.Buffer {
	tensors := make([]memory.Buffer, l.Tensors)
	for i := range tensors {
		tensors[i] = whole.Slice(i*l.stride(), l.TensorBytes())
	}
	return tensors
}
