package main

/*
#include "bridge.h"
#include "podlink/tensor.h"

static inline void callRelease(PodlinkReleaseFn release, uintptr_t context) { CALL_HOST(release((void *)context)); }
*/
import "C"

import (
	"slices"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// The import functions return references that the caller owns, or refuse having
// given back all that was lent. The header promises a release even if the call
// fails, so import before checking other arguments, and defer Release.
//
// Copies come from pool, or from private memory if it is nil.

func importTensor(in *C.PodlinkTensor, pool *memory.Pool) (t tensor.Tensor) {
	importTensorTo(&t, in, pool)
	return t
}

// importTensorTo leaves *out alone if it refuses. A Tensor is too large for
// registers, so hot paths fill one in place.
func importTensorTo(out *tensor.Tensor, in *C.PodlinkTensor, pool *memory.Pool) {
	imported := false
	defer func() {
		if !imported {
			giveBack(in)
		}
	}()
	takeTensor(out, required(in, "tensor"), nil, pool)
	imported = true
}

func importBatch(in *C.PodlinkBatch, pool *memory.Pool) tensor.Batch {
	var out [1]tensor.Batch
	takeBatches(out[:], unsafe.Slice(required(in, "batch"), 1), pool, &tensorRoom{})
	return out[0]
}

func importBatchList(in *C.PodlinkBatchList, pool *memory.Pool) []tensor.Batch {
	batches := array(required(in, "list").batches, in.count, "batches")
	if len(batches) > maxListBatches {
		refuse("the list has %d batches, but the limit is %d", len(batches), maxListBatches)
	}
	out := make([]tensor.Batch, len(batches))
	takeBatches(out, batches, pool, &tensorRoom{spare: min(len(batches), maxSpareTensors)})
	return out
}

const maxListBatches = 1 << 20

func importDType(in C.PodlinkDType) tensor.DType {
	return tensor.DType{Kind: tensor.Kind(in.kind), Bits: uint8(in.bits)}
}

// hostShape views the host's shape in place.
func hostShape(shape *C.int64_t, rank C.int32_t) []int64 {
	if rank < 0 || rank > tensor.MaxRank {
		refuse("a tensor has rank %d, but the range is 0 to %d", rank, tensor.MaxRank)
	}
	return array((*int64)(unsafe.Pointer(shape)), C.size_t(rank), "shape")
}

// hostStructure checks a batch's size, and views its structure in place.
func hostStructure(in *C.PodlinkBatch) []byte {
	if in.count > tensor.MaxBatchTensors || in.structure_bytes > tensor.MaxStructureBytes {
		refuse("a batch has %d tensors and %d bytes of structure, but the limits are %d and %d",
			in.count, in.structure_bytes, tensor.MaxBatchTensors, tensor.MaxStructureBytes)
	}
	return hostBytes(unsafe.Pointer(in.structure), in.structure_bytes, "structure")
}

// giveBack ends a loan that the library will not use.
func giveBack(in *C.PodlinkTensor) {
	if in != nil && in.release != nil {
		C.callRelease(in.release, hostContext(&in.release_context))
	}
}

// releaseOf returns a function that ends the tensor's loan, if it is one.
func releaseOf(in *C.PodlinkTensor) func() {
	release, context := in.release, hostContext(&in.release_context)
	if release == nil {
		return func() {}
	}
	return func() { C.callRelease(release, context) }
}

// takeTensor takes nothing if it refuses. To save an allocation, the tensor shares
// likelyShape if its own shape is equal.
func takeTensor(out *tensor.Tensor, in *C.PodlinkTensor, likelyShape []int64, pool *memory.Pool) {
	dtype, shape := importDType(in.dtype), likelyShape
	if given := hostShape(in.shape, in.rank); !slices.Equal(given, likelyShape) {
		shape = slices.Clone(given)
	}
	checkDataBytes(in, dtype, shape)
	out.Data = takeData(in, hostBytes(in.data, in.data_bytes, "the tensor's data"), pool)
	out.DType, out.Shape = dtype, shape
}

func checkDataBytes(in *C.PodlinkTensor, dtype tensor.DType, shape []int64) {
	if dtype == tensor.String {
		check(tensor.Check(dtype, shape, hostBytes(in.data, in.data_bytes, "the tensor's data")))
		return
	}
	size, err := tensor.ByteSize(dtype, shape)
	check(err)
	if C.size_t(size) != in.data_bytes {
		refuse("a %v tensor of shape %v needs %d bytes, but data_bytes is %d", dtype, shape, size, in.data_bytes)
	}
}

func takeData(in *C.PodlinkTensor, data []byte, pool *memory.Pool) memory.Buffer {
	switch {
	case in.owner != 0 && in.release != nil:
		refuse("a tensor has both an owner and a release function")
	case in.release != nil:
		return memory.Wrap(data, releaseOf(in))
	case in.owner != 0:
		shared, ok := share(in.owner, data)
		if !ok && len(data) > 0 {
			refuse("a tensor's %d bytes at %p are not in the memory of its owner %#x", len(data), in.data, in.owner)
		}
		return shared
	}
	copied, err := allocate(len(data), pool)
	check(err)
	if len(data) <= maxSmallBytes {
		copy(copied.Bytes(), data)
	} else {
		memory.Copy(copied.Bytes(), data)
	}
	return copied
}

// tensorRoom lets the lists of many batches share an allocation.
type tensorRoom struct {
	spare int // how many tensors to allocate at least
	free  []tensor.Tensor
}

const maxSpareTensors = 64

// take returns an empty list with room for n.
func (r *tensorRoom) take(n int) (tensors []tensor.Tensor) {
	if n > len(r.free) {
		r.free = make([]tensor.Tensor, max(n, r.spare))
	}
	tensors, r.free = r.free[:0:n], r.free[n:]
	return tensors
}

func takeBatches(out []tensor.Batch, in []C.PodlinkBatch, pool *memory.Pool, room *tensorRoom) {
	imported := false
	defer func() {
		if !imported {
			undoBatches(out, in)
		}
	}()
	var previous tensor.Batch
	for i := range in {
		out[i].Structure = previous.Structure
		if structure := hostStructure(&in[i]); string(structure) != previous.Structure {
			out[i].Structure = string(structure)
		}
		tensors := array(in[i].tensors, in[i].count, "tensors")
		out[i].Tensors = room.take(len(tensors))
		for j := range tensors {
			var likelyShape []int64
			if j < len(previous.Tensors) {
				likelyShape = previous.Tensors[j].Shape
			}
			takeTensor(&out[i].Tensors[:j+1][j], &tensors[j], likelyShape, pool)
			out[i].Tensors = out[i].Tensors[:j+1]
		}
		previous = out[i]
	}
	imported = true
}

// undoBatches releases the tensors that were taken, and gives back the rest.
func undoBatches(out []tensor.Batch, in []C.PodlinkBatch) {
	for i := range in {
		out[i].Release()
		if in[i].tensors == nil || in[i].count > tensor.MaxBatchTensors {
			continue
		}
		tensors := unsafe.Slice(in[i].tensors, in[i].count)
		for j := len(out[i].Tensors); j < len(tensors); j++ {
			giveBack(&tensors[j])
		}
	}
}
