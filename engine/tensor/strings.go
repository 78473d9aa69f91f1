package tensor

import (
	"encoding/binary"

	"podlink/engine/memory"
	"podlink/engine/status"
)

// The data of a tensor of the type String begins with a table. For each item it has a uint64: the
// offset at which that item ends, counted from the end of the table. The items' bytes follow.

const endBytes = 8

// FromStrings returns a tensor of the type String with a copy of the items, which are in row-major order.
func FromStrings[S ~string | ~[]byte](shape []int64, items []S) (Tensor, error) {
	count, err := NumItems(String, shape)
	if err != nil {
		return Tensor{}, err
	}
	if count != len(items) {
		return Tensor{}, status.Errorf(status.InvalidArgument, "a string tensor of shape %v needs %d items, but has %d", shape, count, len(items))
	}
	size := count * endBytes
	for _, item := range items {
		if size += len(item); size > memory.MaxBytes {
			return Tensor{}, tooLarge(String, shape)
		}
	}
	data, err := memory.Alloc(size)
	if err != nil {
		return Tensor{}, err
	}
	table, text, end := data.Bytes(), data.Bytes()[count*endBytes:], 0
	for i, item := range items {
		end += copy(text[end:], item)
		binary.NativeEndian.PutUint64(table[i*endBytes:], uint64(end))
	}
	return Tensor{DType: String, Shape: shape, Data: data}, nil
}

// Strings returns the items of a tensor of the type String, in row-major order. They lie in its memory.
func (t Tensor) Strings() ([][]byte, error) {
	var items [][]byte
	if err := EachString(t.DType, t.Shape, t.Data.Bytes(), func(item []byte) { items = append(items, item) }); err != nil {
		return nil, err
	}
	return items, nil
}

// EachString calls visit with each item in the data of a string tensor, and checks the data as it goes.
func EachString(dtype DType, shape []int64, data []byte, visit func(item []byte)) error {
	if dtype != String {
		return status.Errorf(status.InvalidArgument, "the tensor's type is %v, not string", dtype)
	}
	count, err := NumItems(dtype, shape)
	if err != nil {
		return err
	}
	if len(data) < count*endBytes {
		return status.Errorf(status.InvalidArgument,
			"a string tensor of shape %v needs %d bytes for its table of ends, but has %d", shape, count*endBytes, len(data))
	}
	text, start := data[count*endBytes:], uint64(0)
	for i := range count {
		end := binary.NativeEndian.Uint64(data[i*endBytes:])
		if end < start || end > uint64(len(text)) {
			return status.Errorf(status.InvalidArgument,
				"item %d of a string tensor ends at %d, but must end from %d to %d", i, end, start, len(text))
		}
		visit(text[start:end:end])
		start = end
	}
	if start != uint64(len(text)) {
		return status.Errorf(status.InvalidArgument, "the items of a string tensor have %d bytes, but %d follow its table", start, len(text))
	}
	return nil
}

// HasStrings reports whether any component has the type String.
func (b Batch) HasStrings() bool {
	for i := range b.Tensors {
		if b.Tensors[i].DType == String {
			return true
		}
	}
	return false
}
