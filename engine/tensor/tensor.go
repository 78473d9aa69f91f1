// Package tensor describes dense, row-major arrays in counted buffers.
package tensor

import (
	"podlink/engine/memory"
	"podlink/engine/status"
)

// MaxRank is the most axes that a tensor may have, as in NumPy.
const MaxRank = 64

// Tensor is a view of counted memory; see memory.Buffer for the counting rules.
// Shape is never changed, so tensors may share one. The zero Tensor stands for
// no tensor at all.
type Tensor struct {
	DType DType
	Shape []int64
	Data  memory.Buffer
}

// ByteSize checks a type and shape and returns the size of such a tensor. It refuses String,
// and so does all that needs items of one size.
func ByteSize(dtype DType, shape []int64) (int, error) {
	if dtype == String {
		return 0, status.Errorf(status.InvalidArgument, "this needs items of one size, which a string tensor does not have")
	}
	return leastBytes(dtype, shape)
}

// NumItems checks a type and shape and returns the number of items in such a tensor.
func NumItems(dtype DType, shape []int64) (int, error) {
	size, err := leastBytes(dtype, shape)
	if err != nil {
		return 0, err
	}
	return size / dtype.ItemBytes(), nil
}

// leastBytes is the size of a tensor, or for strings that of its table.
func leastBytes(dtype DType, shape []int64) (int, error) {
	if !dtype.Valid() {
		return 0, status.Errorf(status.InvalidArgument, "%v is not a supported data type", dtype)
	}
	if len(shape) > MaxRank {
		return 0, status.Errorf(status.InvalidArgument, "a tensor has %d axes, but the limit is %d", len(shape), MaxRank)
	}
	size, empty := int64(dtype.ItemBytes()), false
	for _, n := range shape {
		switch {
		case n < 0:
			return 0, status.Errorf(status.InvalidArgument, "shape %v has a negative axis", shape)
		case n == 0:
			empty = true
		case n > memory.MaxBytes/size:
			return 0, tooLarge(dtype, shape)
		default:
			size *= n
		}
	}
	if empty {
		return 0, nil
	}
	return int(size), nil
}

func tooLarge(dtype DType, shape []int64) error {
	return status.Errorf(status.InvalidArgument, "a %v tensor of shape %v exceeds the limit of %d bytes", dtype, shape, memory.MaxBytes)
}

// Check returns an error unless data fits the type and shape.
func Check(dtype DType, shape []int64, data []byte) error {
	if dtype == String {
		return EachString(dtype, shape, data, func([]byte) {})
	}
	size, err := leastBytes(dtype, shape)
	if err == nil && size != len(data) {
		return status.Errorf(status.InvalidArgument, "a %v tensor of shape %v needs %d bytes, but has %d", dtype, shape, size, len(data))
	}
	return err
}

// New checks that data fits the type and shape. The tensor shares data's reference.
func New(dtype DType, shape []int64, data memory.Buffer) (Tensor, error) {
	if err := Check(dtype, shape, data.Bytes()); err != nil {
		return Tensor{}, err
	}
	return Tensor{DType: dtype, Shape: shape, Data: data}, nil
}

// Alloc returns a tensor in private memory with arbitrary contents.
func Alloc(dtype DType, shape []int64) (Tensor, error) {
	size, err := ByteSize(dtype, shape)
	if err != nil {
		return Tensor{}, err
	}
	data, err := memory.Alloc(size)
	if err != nil {
		return Tensor{}, err
	}
	return Tensor{DType: dtype, Shape: shape, Data: data}, nil
}

// IsZero reports whether t stands for no tensor.
func (t Tensor) IsZero() bool { return t.DType == DType{} }

// Retain adds a reference to the tensor's memory and returns t.
func (t Tensor) Retain() Tensor {
	t.Data.Retain()
	return t
}

// Release drops a reference to the tensor's memory.
func (t Tensor) Release() { t.Data.Release() }
