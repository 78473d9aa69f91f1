package main

// #include "podlink/tensor.h"
import "C"

import (
	"slices"
	"unsafe"

	"podlink/engine/tensor"
)

//export goPodlinkTensorFromStrings
func goPodlinkTensorFromStrings(in *C.PodlinkString, shape *C.int64_t, rank C.int32_t, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		axes := slices.Clone(hostShape(shape, rank))
		output(out, "tensor")
		count, err := tensor.NumItems(tensor.String, axes)
		check(err)
		given := array(in, C.size_t(count), "strings")
		items := make([][]byte, count)
		for i, s := range given {
			items[i] = hostBytes(unsafe.Pointer(s.data), s.size, "a string's data")
		}
		t, err := tensor.FromStrings(axes, items)
		check(err)
		*out = exportTensor(t)
		return nil
	})
}

//export goPodlinkTensorStrings
func goPodlinkTensorStrings(in *C.PodlinkTensor, out *C.PodlinkString, count C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		dtype, shape := importDType(required(in, "tensor").dtype), hostShape(in.shape, in.rank)
		items, err := tensor.NumItems(dtype, shape)
		check(err)
		if C.size_t(items) != count {
			refuse("a tensor of shape %v has %d items, but count is %d", shape, items, count)
		}
		views, data := array(out, count, "strings")[:0], hostBytes(in.data, in.data_bytes, "the tensor's data")
		return tensor.EachString(dtype, shape, data, func(item []byte) {
			// An empty item may lie just past the data, so it points to the start.
			view := C.PodlinkString{data: (*C.char)(in.data), size: C.size_t(len(item))}
			if len(item) > 0 {
				view.data = (*C.char)(address(item))
			}
			views = append(views, view)
		})
	})
}
