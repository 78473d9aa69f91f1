package main

// #include "podlink/tensor.h"
import "C"

import (
	"slices"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// The export functions take over the caller's references, even if they refuse.
// The host gives them back by releasing the result's owner.

// exportTensor is exportInPlace for one tensor.
func exportTensor(t tensor.Tensor) C.PodlinkTensor {
	return *exportInPlace([]tensor.Batch{{Tensors: []tensor.Tensor{t}}}).batches.tensors
}

func exportBatch(b tensor.Batch) C.PodlinkBatch {
	return *exportBatchList([]tensor.Batch{b}).batches
}

// exportBatchList is for batches that the host receives, and so may write to.
func exportBatchList(batches []tensor.Batch) C.PodlinkBatchList {
	for i := range batches {
		for j := range batches[i].Tensors {
			if needsIsolation(batches[i].Tensors[j].Data) {
				return exportInPlace(isolate(batches))
			}
		}
	}
	return exportInPlace(batches)
}

func needsIsolation(data memory.Buffer) bool { return data.ReadOnly() || data.InSharedPool() }

// isolate replaces the memory that the host must not write to. It works on copies of
// the lists of tensors, since others may share them.
func isolate(batches []tensor.Batch) []tensor.Batch {
	batches = slices.Clone(batches)
	for i := range batches {
		batches[i].Tensors = slices.Clone(batches[i].Tensors)
		for j, t := range batches[i].Tensors {
			if needsIsolation(t.Data) {
				isolated, err := t.Data.Isolate()
				checkExport(err, batches)
				t.Release()
				batches[i].Tensors[j].Data = isolated
			}
		}
	}
	return batches
}

func checkExport(err error, batches []tensor.Batch) {
	if err != nil {
		releaseBatches(batches)
		check(err)
	}
}

func releaseBatches(batches []tensor.Batch) {
	for _, b := range batches {
		b.Release()
	}
}

// exportInPlace has one owner for all, so a host that keeps one batch keeps the
// memory of the rest, unless it gives that batch's tensors owners of their own.
func exportInPlace(batches []tensor.Batch) C.PodlinkBatchList {
	if len(batches) == 0 {
		return C.PodlinkBatchList{}
	}
	var tensorCount, axisCount, structureBytes int
	for i := range batches {
		b := &batches[i]
		tensorCount += len(b.Tensors)
		if !repeatsLayout(batches, i) {
			structureBytes += len(b.Structure)
			for j := range b.Tensors {
				axisCount += len(b.Tensors[j].Shape)
			}
		}
	}
	block, err := allocate(len(batches)*C.sizeof_PodlinkBatch+tensorCount*C.sizeof_PodlinkTensor+axisCount*C.sizeof_int64_t+structureBytes, nil)
	checkExport(err, batches)
	handle := ownBatches(batches, block)

	room := block.Bytes()
	clear(room)
	described := carve[C.PodlinkBatch](&room, len(batches))
	d := &describer{owner: handle, tensors: carve[C.PodlinkTensor](&room, tensorCount), axes: carve[int64](&room, axisCount)}
	d.text = room
	for i := range batches {
		if repeatsLayout(batches, i) {
			d.repeat(&described[i], &described[i-1], &batches[i])
		} else {
			d.describe(&described[i], &batches[i])
		}
	}
	return C.PodlinkBatchList{batches: &described[0], count: C.size_t(len(batches)), owner: handle}
}

func repeatsLayout(batches []tensor.Batch, i int) bool {
	return i > 0 && tensor.SameLayout(&batches[i], &batches[i-1])
}

// carve cuts n items off the front of room.
func carve[T any](room *[]byte, n int) []T {
	items := unsafe.Slice((*T)(address(*room)), n)
	*room = (*room)[n*int(unsafe.Sizeof(items[0])):]
	return items
}

// describer writes descriptions into room that lies outside the Go heap.
type describer struct {
	owner   C.PodlinkHandle
	tensors []C.PodlinkTensor
	axes    []int64
	text    []byte
}

func (d *describer) describe(out *C.PodlinkBatch, b *tensor.Batch) {
	out.count, out.owner = C.size_t(len(b.Tensors)), d.owner
	structure := d.text[:copy(d.text, b.Structure)]
	out.structure, out.structure_bytes, d.text = (*C.char)(address(structure)), C.size_t(len(structure)), d.text[len(structure):]
	for i := range b.Tensors {
		t, view := &b.Tensors[i], &d.tensors[i]
		view.data, view.data_bytes = address(t.Data.Bytes()), C.size_t(t.Data.Len())
		view.rank, view.dtype, view.owner = C.int32_t(len(t.Shape)), exportDType(t.DType), d.owner
		if len(t.Shape) > 0 {
			view.shape, d.axes = (*C.int64_t)(unsafe.Pointer(&d.axes[0])), d.axes[copy(d.axes, t.Shape):]
		}
	}
	d.attach(out)
}

func (d *describer) repeat(out, previous *C.PodlinkBatch, b *tensor.Batch) {
	*out = *previous
	out.repeats_layout = true
	copy(d.tensors, unsafe.Slice(previous.tensors, previous.count))
	for i := range b.Tensors {
		d.tensors[i].data = address(b.Tensors[i].Data.Bytes())
	}
	d.attach(out)
}

func (d *describer) attach(out *C.PodlinkBatch) {
	if out.count > 0 {
		out.tensors, d.tensors = &d.tensors[0], d.tensors[out.count:]
	}
}

// viewTensor describes t with no owner and at no cost, to show it to a callback.
// Its shape is Go memory, so pass it to the trampoline by value.
func viewTensor(t tensor.Tensor) C.PodlinkTensor {
	view := C.PodlinkTensor{
		data:       address(t.Data.Bytes()),
		data_bytes: C.size_t(t.Data.Len()),
		rank:       C.int32_t(len(t.Shape)),
		dtype:      exportDType(t.DType),
	}
	if len(t.Shape) > 0 {
		view.shape = (*C.int64_t)(unsafe.Pointer(&t.Shape[0]))
	}
	return view
}

func exportDType(dtype tensor.DType) C.PodlinkDType {
	return C.PodlinkDType{kind: C.uint8_t(dtype.Kind), bits: C.uint8_t(dtype.Bits)}
}
