package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	_ "embed"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"
)

// A struct that leads with struct_size grows between versions, so the host's may
// be shorter or longer than ours. These helpers take the address of the caller's
// pointer, and point it at a copy of full length if the host's is shorter. Like
// those in arguments.go, they work only inside guard or attempt.

const (
	// maxStructBytes tells an uninitialised struct_size from a later version's.
	maxStructBytes = 4096
	sizeFieldBytes = unsafe.Sizeof(C.size_t(0))
)

//go:embed abi.txt
var releasedInterface string

// sizedInput checks *p and returns it. Fields that the host lacks read as zero.
// A struct from a later version passes if it sets no field that this one lacks.
func sizedInput[T any](p **T, name string) *T {
	host, ours := sizedBytes(*p, name), int(unsafe.Sizeof(**p))
	if len(host) < ours {
		*p = new(T)
		copy(bytesOf(*p), host)
	} else if slices.ContainsFunc(host[ours:], func(b byte) bool { return b != 0 }) {
		refuse("%s sets fields that podlink %s does not have", name, C.PODLINK_VERSION)
	}
	return *p
}

// optionsInput is sizedInput where NULL stands for the defaults.
func optionsInput[T any](p *T, name string) *T {
	if p == nil {
		return new(T)
	}
	return sizedInput(&p, name)
}

// sizedOutput checks and zeroes *p. The host gets the fields that it has once
// deliver has run: defer sizedOutput(&out, "result")().
func sizedOutput[T any](p **T, name string) (deliver func()) {
	host := sizedBytes(*p, name)[sizeFieldBytes:]
	clear(host)
	if sizeFieldBytes+uintptr(len(host)) >= unsafe.Sizeof(**p) {
		return deliverNothing
	}
	full := new(T)
	*p = full
	return func() { copy(host, bytesOf(full)[sizeFieldBytes:]) }
}

func deliverNothing() {}

// sizedBytes returns the host's whole struct.
func sizedBytes[T any](p *T, name string) []byte {
	size := uintptr(*(*C.size_t)(unsafe.Pointer(required(p, name))))
	if size > maxStructBytes || size < unsafe.Sizeof(*p) && size < leastSize(reflect.TypeFor[T]()) {
		refuse("%s has struct_size %d, but the struct has %d bytes; start from PODLINK_INIT", name, size, unsafe.Sizeof(*p))
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), size)
}

// leastSizes gives each struct's size in its first release.
var leastSizes = sync.OnceValue(func() map[string]uintptr {
	sizes := map[string]uintptr{}
	for line := range strings.Lines(releasedInterface) {
		if fact, ok := strings.CutPrefix(strings.TrimSpace(line), "least "); ok {
			name, digits, _ := strings.Cut(fact, ": ")
			if size, err := strconv.Atoi(digits); err == nil {
				sizes["_Ctype_struct_"+name] = uintptr(size)
			}
		}
	}
	return sizes
})

// leastSize is the present size for a struct that has not been released.
func leastSize(t reflect.Type) uintptr { return cmp.Or(leastSizes()[t.Name()], t.Size()) }
