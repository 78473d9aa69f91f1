package main

// #include "podlink/tensor.h"
import "C"

import (
	"slices"

	"podlink/engine/memory"
	"podlink/engine/status"
	"podlink/engine/tensor"
)

//export goPodlinkTensorAllocate
func goPodlinkTensorAllocate(dtype C.PodlinkDType, shape *C.int64_t, rank C.int32_t, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		axes := slices.Clone(hostShape(shape, rank))
		output(out, "tensor")
		t, err := tensor.Alloc(importDType(dtype), axes)
		check(err)
		*out = exportTensor(t)
		return nil
	})
}

//export goPodlinkTensorAllocateShared
func goPodlinkTensorAllocateShared(dtype C.PodlinkDType, shape *C.int64_t, rank C.int32_t, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		t := tensor.Tensor{DType: importDType(dtype), Shape: slices.Clone(hostShape(shape, rank))}
		output(out, "tensor")
		size, err := tensor.ByteSize(t.DType, t.Shape)
		check(err)
		t.Data, err = memory.AllocShared(size)
		check(err)
		if segment, _ := t.Data.Segment(); segment == nil && size > 0 {
			t.Release()
			return status.Errorf(status.Unavailable, "allocate %d shared bytes: the system refused a memfd of that size", size)
		}
		*out = exportTensor(t)
		return nil
	})
}

//export goPodlinkTensorHold
func goPodlinkTensorHold(in, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		t := importTensor(in, nil)
		defer t.Release()
		output(out, "held")
		*out = exportTensor(t.Retain())
		return nil
	})
}

//export goPodlinkBatchListHold
func goPodlinkBatchListHold(in, out *C.PodlinkBatchList, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		batches := importBatchList(in, nil)
		if out == nil {
			for _, b := range batches {
				b.Release()
			}
		}
		output(out, "held")
		*out = exportBatchList(batches)
		return nil
	})
}
