package main

// #include "podlink/tensor.h"
import "C"

import (
	"slices"

	"podlink/capi/internal/handle"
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
			return status.Errorf(status.Unavailable, "allocate %d shared bytes: the system refused a memfd of that size, or descriptors are running low", size)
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
		*out = exportInPlace(batches)
		return nil
	})
}

//export goPodlinkTensorIsReadOnly
func goPodlinkTensorIsReadOnly(in *C.PodlinkTensor, out *C.bool, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "read_only")
		if required(in, "tensor").owner != 0 {
			data, _ := share(in.owner, hostBytes(in.data, in.data_bytes, "the tensor's data"))
			defer data.Release()
			*out = C.bool(data.ReadOnly())
		}
		return nil
	})
}

//export goPodlinkTensorsSplitOwner
func goPodlinkTensorsSplitOwner(in *C.PodlinkTensor, count C.size_t, out *C.PodlinkHandle, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if count > maxSplitTensors {
			refuse("there are %d tensors, but the limit is %d", count, maxSplitTensors)
		}
		if tensors := array(in, count, "tensors"); len(tensors) > 0 {
			splitOwner(tensors, array(out, count, "owners"))
		}
		return nil
	})
}

// maxSplitTensors is the most that could each get an owner.
const maxSplitTensors = handle.MaxSlots

// splitOwner gives each block of memory among the tensors an owner.
func splitOwner(tensors []C.PodlinkTensor, out []C.PodlinkHandle) {
	made, done := map[memory.BlockID]C.PodlinkHandle{}, false
	defer func() {
		if !done {
			clear(out)
			for _, h := range made {
				releaseLent(h)
			}
		}
	}()
	whole := lockEntry(owners, tensors[0].owner)
	defer whole.Unlock()
	var last memory.BlockID
	for i := range tensors {
		if tensors[i].data_bytes == 0 {
			out[i], last = 0, memory.BlockID{}
			continue
		}
		switch data, ok := whole.Value.find(hostBytes(tensors[i].data, tensors[i].data_bytes, "a tensor's data")); {
		case !ok:
			refuse("tensor %d is not in the memory of the first one's owner %#x", i, tensors[0].owner)
		case data.Block() == last:
			out[i] = out[i-1]
		default:
			if last = data.Block(); made[last] == 0 {
				made[last] = own(data.Retain())
			}
			out[i] = made[last]
		}
	}
	done = true
}
