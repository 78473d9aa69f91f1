package main

// #include "podlink/tensor.h"
import "C"

import (
	"slices"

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
