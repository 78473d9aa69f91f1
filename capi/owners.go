package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"
	"unsafe"

	"podlink/capi/internal/handle"
	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// owner keeps the memory behind what the host was given. One is made and released
// for every element, so the room of its list is kept for its entry's next use.
type owner struct {
	buffers []memory.Buffer
	// firstFork is the first fork whose child can have inherited the buffers.
	firstFork uint64
	next      int // where find looks first, since hosts pass tensors back in order
}

// maxSpareBuffers bounds the room that an idle owner keeps.
const maxSpareBuffers = 4096

var owners = handle.NewTable("owner of memory", func(e *handle.Entry[owner]) {
	e.Unlock() // releasing a buffer may call the host
	o := &e.Value
	keepForChildren(o.buffers, o.firstFork)
	memory.ReleaseAll(o.buffers)
	clear(o.buffers)
	if o.buffers = o.buffers[:0]; cap(o.buffers) > maxSpareBuffers {
		o.buffers = nil
	}
	e.Recycle()
})

// own makes a handle that takes over one reference to each buffer, even if it refuses.
func own(buffers ...memory.Buffer) C.PodlinkHandle { return ownBatches(nil, buffers...) }

// ownBatches is own for the tensors of batches as well.
func ownBatches(batches []tensor.Batch, buffers ...memory.Buffer) C.PodlinkHandle {
	e, err := owners.Reserve()
	if err != nil {
		memory.ReleaseAll(buffers)
		checkExport(err, batches)
	}
	all := e.Value.buffers
	for i := range batches {
		for j := range batches[i].Tensors {
			all = append(all, batches[i].Tensors[j].Data)
		}
	}
	e.Value = owner{buffers: append(all, buffers...), firstFork: forksEnded()}
	return C.PodlinkHandle(e.Publish())
}

// share returns a new reference to data, if that lies in the owner's memory.
func share(h C.PodlinkHandle, data []byte) (shared memory.Buffer, ok bool) {
	e := lockEntry(owners, h)
	shared, ok = e.Value.find(data)
	shared.Retain()
	e.Unlock()
	return shared, ok
}

// find needs the lock, and adds no reference.
func (o *owner) find(data []byte) (memory.Buffer, bool) {
	for range o.buffers {
		if o.next == len(o.buffers) {
			o.next = 0
		}
		b := &o.buffers[o.next]
		o.next++
		if offset := uintptr(address(data)) - uintptr(address(b.Bytes())); len(data) <= b.Len() && offset <= uintptr(b.Len()-len(data)) {
			return b.Slice(int(offset), len(data)), true
		}
	}
	return memory.Buffer{}, false
}

// address is nil for no bytes, whose slice may point anywhere.
func address(data []byte) unsafe.Pointer {
	if len(data) == 0 {
		return nil
	}
	return unsafe.Pointer(&data[0])
}

// exportBuffer gives the host the buffer's reference, without a copy.
func exportBuffer(b memory.Buffer) C.PodlinkBytes {
	return C.PodlinkBytes{data: (*C.char)(address(b.Bytes())), size: C.size_t(b.Len()), owner: own(b)}
}

// exportText gives the host a copy of text, followed by NUL.
func exportText[T string | []byte](text T) C.PodlinkBytes {
	b, err := memory.Alloc(len(text) + 1)
	check(err)
	b.Bytes()[copy(b.Bytes(), text)] = 0
	exported := exportBuffer(b)
	exported.size--
	return exported
}

// exportJSON gives the host value as JSON text.
func exportJSON(value any) C.PodlinkBytes {
	encoded, err := json.Marshal(value)
	check(err)
	return exportText(encoded)
}
