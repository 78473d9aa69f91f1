package datadist

import (
	"math"
	"math/bits"

	"podlink/engine/link"
	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// DataType is CANN's number for the type of a tensor's items.
type DataType int32

type itemType struct {
	kind tensor.Kind
	bits uint8
}

// itemTypes has quantised types as the integers that hold them.
var itemTypes = map[DataType]itemType{
	0: {tensor.Float, 32}, 1: {tensor.Float, 16}, 11: {tensor.Float, 64}, 27: {tensor.BFloat, 16},
	2: {tensor.Int, 8}, 6: {tensor.Int, 16}, 3: {tensor.Int, 32}, 9: {tensor.Int, 64},
	4: {tensor.Uint, 8}, 7: {tensor.Uint, 16}, 8: {tensor.Uint, 32}, 10: {tensor.Uint, 64},
	12: {tensor.Bool, 8},
	18: {tensor.Int, 8}, 19: {tensor.Int, 16}, 20: {tensor.Int, 32}, 21: {tensor.Uint, 8}, 22: {tensor.Uint, 16},
	25: {tensor.Opaque, 40},
	29: {tensor.Opaque, 4}, 30: {tensor.Opaque, 1}, 31: {tensor.Opaque, 2}, 32: {tensor.Opaque, 2},
}

// Layout describes each tensor of a cache.
type Layout struct {
	DataType DataType
	Shape    []int64
	Bytes    int
}

func newLayout(dataType DataType, shape []int64) (Layout, error) {
	item, known := itemTypes[dataType]
	if !known {
		return Layout{}, invalid("data type %d is unknown", dataType)
	}
	totalBits := uint64(item.bits)
	for _, n := range shape {
		overflow, product := bits.Mul64(totalBits, uint64(n))
		if n <= 0 || overflow != 0 || product > math.MaxInt64 {
			return Layout{}, invalid("shape %v has an axis below 1, or too many items to count", shape)
		}
		totalBits = product
	}
	size := (totalBits + 7) / 8
	if size > memory.MaxBytes {
		return Layout{}, fail(link.OutOfDeviceMemory, "a tensor of shape %v exceeds the limit of %d bytes", shape, memory.MaxBytes)
	}
	return Layout{dataType, shape, int(size)}, nil
}

// rows is the number of batch entries or blocks.
func (l Layout) rows() uint64 {
	if len(l.Shape) == 0 {
		return 1
	}
	return uint64(l.Shape[0])
}

// described returns the type and shape under which podlink knows the tensors. Those of
// a type that DLPack lacks are plain bytes.
func (l Layout) described() (tensor.DType, []int64) {
	item := itemTypes[l.DataType]
	if item.kind == tensor.Opaque {
		return tensor.Uint8, []int64{int64(l.Bytes)}
	}
	return tensor.DType{Kind: item.kind, Bits: item.bits}, l.Shape
}
