package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"
	"runtime"
	"sync"
	"unsafe"

	"podlink/engine/memory"
	"podlink/engine/tensor"
)

// owner holds the memory behind what the host was given. One is made and released
// for every element, so an owner keeps its slot in the table for good, and each
// use of it is only a new generation of its handle.
type owner struct {
	mu      sync.Mutex
	handle  C.PodlinkHandle // the latest
	ticket  *ticket         // nil while the owner is not in use
	buffers []memory.Buffer
	// firstFork is the first whose child can have inherited the buffers.
	firstFork uint64
	next      int // where share looks first, since hosts pass tensors back in order
}

// ticket is the right to an idle owner's next use. Nothing but spareTickets
// refers to it then, so the collector can tell when the pool has dropped it.
type ticket struct {
	owner *owner
	room  []memory.Buffer
}

// maxSpareBuffers bounds the room that a ticket keeps.
const maxSpareBuffers = 4096

var (
	owners       = newHandles[*owner]("owner of memory", nil)
	spareTickets sync.Pool
	// forgotten lists the idle owners whose tickets were dropped.
	forgotten struct {
		sync.Mutex
		owners []*owner
	}
)

func init() { kinds[owners.kind].release = releaseOwner }

// own makes a handle that takes over one reference to each buffer.
func own(buffers ...memory.Buffer) C.PodlinkHandle {
	t := takeTicket()
	return t.use(append(t.room, buffers...))
}

// ownBatches is own for the tensors of batches, and their description.
func ownBatches(batches []tensor.Batch, description memory.Buffer) C.PodlinkHandle {
	t := takeTicket()
	buffers := t.room
	for i := range batches {
		for j := range batches[i].Tensors {
			buffers = append(buffers, batches[i].Tensors[j].Data)
		}
	}
	return t.use(append(buffers, description))
}

func takeTicket() *ticket {
	if t, ok := spareTickets.Get().(*ticket); ok {
		return t
	}
	return new(ticket)
}

// use gives the buffers to the ticket's owner, or releases them and refuses.
func (t *ticket) use(buffers []memory.Buffer) C.PodlinkHandle {
	if t.owner == nil {
		if err := attempt(t.findOwner); err != nil {
			memory.ReleaseAll(buffers)
			panic(refusal{err})
		}
	}
	o := t.owner
	o.mu.Lock()
	handle := nextGeneration(o.handle)
	o.handle, o.ticket, o.buffers, o.next, o.firstFork = handle, t, buffers, 0, forksEnded()
	o.mu.Unlock()
	return handle
}

func (t *ticket) findOwner() error {
	forgotten.Lock()
	defer forgotten.Unlock()
	if last := len(forgotten.owners) - 1; last >= 0 {
		t.owner, forgotten.owners = forgotten.owners[last], forgotten.owners[:last]
	} else {
		t.owner = new(owner)
		t.owner.mu.Lock() // a stray handle can find it as soon as it is in the table
		defer t.owner.mu.Unlock()
		t.owner.handle = owners.add(t.owner)
	}
	runtime.AddCleanup(t, func(o *owner) {
		forgotten.Lock()
		defer forgotten.Unlock()
		forgotten.owners = append(forgotten.owners, o)
	}, t.owner)
	return nil
}

// lockOwner returns the owner with its lock held, or refuses.
func lockOwner(handle C.PodlinkHandle) *owner {
	if slot := owners.slot(handle); slot != nil && slot.Load() != nil {
		o := slot.Load().value
		o.mu.Lock()
		if o.handle == handle && o.ticket != nil {
			return o
		}
		o.mu.Unlock()
	}
	owners.refuse(handle)
	return nil
}

func releaseOwner(handle C.PodlinkHandle) error {
	o := lockOwner(handle)
	t, buffers, firstFork := o.ticket, o.buffers, o.firstFork
	o.ticket, o.buffers = nil, nil
	o.mu.Unlock()
	keepForChildren(buffers, firstFork)
	memory.ReleaseAll(buffers)
	clear(buffers)
	if t.room = buffers[:0]; cap(buffers) > maxSpareBuffers {
		t.room = nil
	}
	spareTickets.Put(t)
	return nil
}

// share returns a new reference to data, if that lies in the owner's memory.
func share(handle C.PodlinkHandle, data []byte) (shared memory.Buffer, ok bool) {
	o := lockOwner(handle)
	shared, ok = o.find(data)
	shared.Retain()
	o.mu.Unlock()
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
