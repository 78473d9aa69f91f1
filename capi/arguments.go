package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"podlink/engine/memory"
)

// The helpers in this file refuse a bad argument, and so work only inside guard
// or attempt. Call them before taking anything that would have to be given back.

// required refuses NULL.
func required[T any](p *T, name string) *T {
	if p == nil {
		refuse("%s is NULL", name)
	}
	return p
}

// output refuses NULL and zeroes *p. Go must not store a pointer over
// uninitialised memory, because the collector looks at the value it replaces.
func output[T any](p *T, name string) *T {
	clear(bytesOf(required(p, name)))
	return p
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

// text copies a string and refuses NULL. For one that may be NULL, use C.GoString.
func text(p *C.char, name string) string { return C.GoString(required(p, name)) }

// array views the host's n items in place. p may be NULL only if n is 0.
func array[T any](p *T, n C.size_t, name string) []T {
	if n == 0 {
		return nil
	}
	if limit := memory.MaxBytes / unsafe.Sizeof(*p); uintptr(n) > limit {
		refuse("%s has %d items, but the limit is %d", name, n, limit)
	}
	if uintptr(unsafe.Pointer(p))+uintptr(n)*unsafe.Sizeof(*p) < uintptr(unsafe.Pointer(p)) {
		refuse("%s runs past the end of the address space", name)
	}
	return unsafe.Slice(required(p, name), n)
}

// hostBytes is array for untyped memory.
func hostBytes(p unsafe.Pointer, n C.size_t, name string) []byte { return array((*byte)(p), n, name) }

// hostContext reads a host's `void *` as an integer. Hosts put small numbers in
// those, and Go ends the process if it finds one in a pointer on its stack.
func hostContext(field *unsafe.Pointer) C.uintptr_t { return *(*C.uintptr_t)(unsafe.Pointer(field)) }
