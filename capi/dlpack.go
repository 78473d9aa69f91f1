package main

/*
#include "bridge.h"
#include "dlpack_abi.h"
#include "podlink/tensor.h"

static inline void callDeleter(struct DLManagedTensorVersioned *managed) {
	if (managed->deleter) CALL_HOST(managed->deleter(managed));
}
*/
import "C"

import (
	"slices"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/tensor"
)

type managedTensor = C.struct_DLManagedTensorVersioned

// rowMajorStrides fills strides, in items, for a dense tensor of that shape.
func rowMajorStrides(strides, shape []int64) {
	stride := int64(1)
	for i, n := range slices.Backward(shape) {
		strides[i] = stride
		stride *= max(n, 1)
	}
}

func checkRowMajor(shape, strides []int64) {
	dense := make([]int64, len(shape))
	rowMajorStrides(dense, shape)
	for i := range shape {
		if shape[i] > 1 && strides[i] != dense[i] {
			refuse("a DLPack tensor of shape %v has strides %v, but dense rows have %v; make it contiguous first", shape, strides, dense)
		}
	}
}

func importDLPack(in *managedTensor) tensor.Tensor {
	switch {
	case in.major != C.DLPACK_MAJOR:
		refuse("the tensor has DLPack version %d, but podlink reads version %d", in.major, C.DLPACK_MAJOR)
	case in.device_type != C.DLPACK_CPU && in.device_type != C.DLPACK_CUDA_HOST && in.device_type != C.DLPACK_ROCM_HOST:
		refuse("the tensor is on a device (DLPack type %d, number %d); copy it to host memory first", in.device_type, in.device_id)
	case in.lanes != 1:
		refuse("the tensor's type has %d lanes, but only 1 is supported", in.lanes)
	}
	t := tensor.Tensor{DType: importDType(C.PodlinkDType{kind: in.kind, bits: in.bits}), Shape: slices.Clone(hostShape(in.shape, in.rank))}
	size, err := tensor.ByteSize(t.DType, t.Shape)
	check(err)
	var data []byte
	if size > 0 {
		if in.strides != nil {
			checkRowMajor(t.Shape, hostShape(in.strides, in.rank))
		}
		if in.byte_offset > memory.MaxBytes {
			refuse("the tensor's byte_offset is %d, but the limit is %d", in.byte_offset, memory.MaxBytes)
		}
		data = hostBytes(in.data, in.byte_offset+C.size_t(size), "the tensor's data")[in.byte_offset:]
	}
	wrap := memory.Wrap
	if in.flags&C.DLPACK_READ_ONLY != 0 {
		wrap = memory.WrapReadOnly
	}
	t.Data = wrap(data, func() { C.callDeleter(in) })
	return t
}

func exportDLPack(t tensor.Tensor) *managedTensor {
	if t.DType == tensor.String {
		refuse("DLPack has no type for a string tensor")
	}
	rank := len(t.Shape)
	block, err := memory.Alloc(int(unsafe.Sizeof(managedTensor{})) + 2*rank*C.sizeof_int64_t)
	check(err)
	room := block.Bytes()
	clear(room)
	out, shape, strides := &carve[managedTensor](&room, 1)[0], carve[int64](&room, rank), carve[int64](&room, rank)
	copy(shape, t.Shape)
	rowMajorStrides(strides, shape)
	*out = managedTensor{
		major: C.DLPACK_MAJOR, minor: C.DLPACK_MINOR,
		manager_context: own(t.Data.Retain(), block),
		deleter:         (*[0]byte)(C.podlink_delete_dlpack),
		data:            address(t.Data.Bytes()),
		device_type:     C.DLPACK_CPU,
		rank:            C.int32_t(rank),
		kind:            C.uint8_t(t.DType.Kind), bits: C.uint8_t(t.DType.Bits), lanes: 1,
		shape:   (*C.int64_t)(unsafe.Pointer(unsafe.SliceData(shape))),
		strides: (*C.int64_t)(unsafe.Pointer(unsafe.SliceData(strides))),
	}
	if t.Data.ReadOnly() {
		out.flags = C.DLPACK_READ_ONLY
	}
	return out
}

//export goPodlinkTensorFromDLPack
func goPodlinkTensorFromDLPack(in *C.struct_DLManagedTensorVersioned, out *C.PodlinkTensor, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "tensor")
		t := importDLPack(required(in, "managed"))
		// If the export fails, this reference stays, and so the deleter is not called.
		*out = exportTensor(t.Retain())
		t.Release()
		return nil
	})
}

//export goPodlinkTensorToDLPack
func goPodlinkTensorToDLPack(in *C.PodlinkTensor, out **C.struct_DLManagedTensorVersioned, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		t := importTensor(in, nil)
		defer t.Release()
		output(out, "managed")
		*out = exportDLPack(t)
		return nil
	})
}
