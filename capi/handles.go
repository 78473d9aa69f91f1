package main

// #include "bridge.h"
import "C"

import (
	"sync"
	"sync/atomic"

	"podlink/engine/status"
)

// A handle is a kind, a generation and a slot, from the top bit down.
const (
	slotBits  = 24
	kindShift = 56
	pageSlots = 1 << 12
	maxSlots  = 1 << slotBits
)

// handles is the table of one kind of object. Look-ups take no lock, so a call
// can still be using an object when it is released, and each kind must bear that.
type handles[T any] struct {
	kind  C.PodlinkHandle
	name  string
	end   func(T) error
	pages [maxSlots / pageSlots]atomic.Pointer[[pageSlots]atomic.Pointer[entry[T]]]

	mu         sync.Mutex
	generation uint32
	slots      uint32
	freeSlots  []uint32
}

type entry[T any] struct {
	handle C.PodlinkHandle
	value  T
}

// kindOfHandle is what PodlinkRelease needs of a table.
type kindOfHandle struct {
	name    string
	release func(C.PodlinkHandle) error
}

var kinds [1 << (64 - kindShift)]kindOfHandle

// newHandles declares a kind, at package level. PodlinkRelease calls end, which
// may be nil, once for each object.
func newHandles[T any](name string, end func(T) error) *handles[T] {
	t := &handles[T]{kind: 1, name: name, end: end}
	for kinds[t.kind].release != nil {
		t.kind++
	}
	kinds[t.kind] = kindOfHandle{name, t.release}
	return t
}

// add returns a new handle. If the table is full it ends value and refuses.
func (t *handles[T]) add(value T) C.PodlinkHandle {
	handle, ok := t.reserve()
	if !ok {
		if t.end != nil {
			_ = t.end(value) // the full table is the error to report
		}
		check(status.Errorf(status.ResourceExhausted, "all %d %s handles are in use; release some", maxSlots, t.name))
	}
	t.slot(handle).Store(&entry[T]{handle, value})
	return handle
}

func (t *handles[T]) reserve() (handle C.PodlinkHandle, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	slot := t.slots
	switch last := len(t.freeSlots) - 1; {
	case last >= 0:
		slot, t.freeSlots = t.freeSlots[last], t.freeSlots[:last]
	case slot == maxSlots:
		return 0, false
	default:
		if slot%pageSlots == 0 {
			t.pages[slot/pageSlots].Store(new([pageSlots]atomic.Pointer[entry[T]]))
		}
		t.slots++
	}
	t.generation++
	return t.kind<<kindShift | C.PodlinkHandle(t.generation)<<slotBits | C.PodlinkHandle(slot), true
}

// nextGeneration returns another handle of the same kind and slot.
func nextGeneration(handle C.PodlinkHandle) C.PodlinkHandle {
	const generation = 1<<kindShift - maxSlots
	return handle&^generation | (handle+maxSlots)&generation
}

// slot returns nil for a slot that was never made.
func (t *handles[T]) slot(handle C.PodlinkHandle) *atomic.Pointer[entry[T]] {
	if page := t.pages[handle%maxSlots/pageSlots].Load(); page != nil {
		return &page[handle%pageSlots]
	}
	return nil
}

func (t *handles[T]) find(handle C.PodlinkHandle) *entry[T] {
	if slot := t.slot(handle); slot != nil {
		if e := slot.Load(); e != nil && e.handle == handle {
			return e
		}
	}
	return nil
}

// get returns the object, or refuses.
func (t *handles[T]) get(handle C.PodlinkHandle) T {
	e := t.find(handle)
	if e == nil {
		t.refuse(handle)
	}
	return e.value
}

// take ends the handle and returns its object without ending that, or refuses.
func (t *handles[T]) take(handle C.PodlinkHandle) T {
	e := t.find(handle)
	if e == nil || !t.slot(handle).CompareAndSwap(e, nil) {
		t.refuse(handle)
	}
	t.mu.Lock()
	t.freeSlots = append(t.freeSlots, uint32(handle%maxSlots))
	t.mu.Unlock()
	return e.value
}

// release ends the handle and its object, or refuses.
func (t *handles[T]) release(handle C.PodlinkHandle) error {
	value := t.take(handle)
	if t.end == nil {
		return nil
	}
	return t.end(value)
}

func (t *handles[T]) refuse(handle C.PodlinkHandle) {
	switch kind := handle >> kindShift; {
	case kind == t.kind:
		refuse("the %s is closed: its handle %#x was released", t.name, handle)
	case kinds[kind].release != nil:
		refuse("handle %#x is of kind %q, but %q is needed", handle, kinds[kind].name, t.name)
	default:
		refuse("%#x is not a handle, but one of kind %q is needed", handle, t.name)
	}
}

//export goPodlinkRelease
func goPodlinkRelease(handle C.PodlinkHandle, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		if handle == 0 {
			return nil
		}
		release := kinds[handle>>kindShift].release
		if release == nil {
			refuse("%#x is not a handle", handle)
		}
		return release(handle)
	})
}
