package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"
	"sync"
	"unsafe"

	"podlink/engine/memory"
)

// owner holds the memory behind what the host was given.
type owner struct {
	mu      sync.Mutex // orders share and release
	buffers []memory.Buffer
	next    int              // where share looks first, since hosts pass tensors back in order
	few     [2]memory.Buffer // backs buffers for a tensor and its description
	entry   entry[*owner]
}

var owners = newHandles("owner of memory", (*owner).release)

func newOwner(capacity int) *owner {
	o := new(owner)
	o.buffers = o.few[:0]
	if capacity > len(o.few) {
		o.buffers = make([]memory.Buffer, 0, capacity)
	}
	return o
}

// handle gives the owner its handle, once it holds all its buffers.
func (o *owner) handle() C.PodlinkHandle { return owners.addIn(&o.entry, o) }

func (o *owner) release() error {
	o.mu.Lock()
	buffers := o.buffers
	o.buffers = nil
	o.mu.Unlock()
	memory.ReleaseAll(buffers)
	return nil
}

// share returns a new reference to data, if that lies in the owner's memory.
func (o *owner) share(data []byte) (memory.Buffer, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for i := range o.buffers {
		at := o.next + i
		if at >= len(o.buffers) {
			at -= len(o.buffers)
		}
		b := &o.buffers[at]
		if offset := uintptr(address(data)) - uintptr(address(b.Bytes())); len(data) <= b.Len() && offset <= uintptr(b.Len()-len(data)) {
			o.next = at + 1
			return b.Slice(int(offset), len(data)).Retain(), true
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

// own makes a handle that takes over one reference to each buffer.
func own(buffers ...memory.Buffer) C.PodlinkHandle {
	o := newOwner(len(buffers))
	o.buffers = append(o.buffers, buffers...)
	return o.handle()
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
